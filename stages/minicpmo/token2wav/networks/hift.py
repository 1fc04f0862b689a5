"""HiFT, the vocoder: a mel and a harmonic source made from its pitch, to samples."""

import math
from functools import partial

import torch
import torch.nn.functional as F

from omni_runtime.stage import SAMPLE_RATE

from .layers import Layer, Reader
from .solver import MELS

FRAME_SAMPLES = 480
HARMONICS = 9

_FFT_SIZE, _FFT_HOP, _SPECTRUM = 16, 4, 18
_VOICED_ABOVE_HZ = 10
# By stage: the upsampling's kernel, stride and padding; the source's; its block's kernel.
_STAGES = (((16, 8, 4), (30, 15, 7), 7), ((11, 5, 3), (6, 3, 1), 7), ((7, 3, 2), (1, 1, 0), 11))
_BLOCK_KERNELS, _DILATIONS = (3, 7, 11), (1, 3, 5)


def _conv(read: Reader, outputs: int, inputs: int, kernel: int, dilation: int = 1) -> Layer:
    weight, bias = read.normed(outputs, inputs, kernel), read.tensor("bias", outputs)
    padding = dilation * (kernel // 2)
    return partial(F.conv1d, weight=weight, bias=bias, padding=padding, dilation=dilation)


def _snake(read: Reader, width: int) -> Layer:
    alpha = read.tensor("alpha", width)[:, None]
    inverse = 1 / (alpha + 1e-9)
    return lambda x: torch.addcmul(x, (x * alpha).sin_().square_(), inverse)


class _ResidualBlock:
    def __init__(self, read: Reader, width: int, kernel: int) -> None:
        self._branches = [
            (
                _snake(read.at(f"activations1.{index}"), width),
                _conv(read.at(f"convs1.{index}"), width, width, kernel, dilation),
                _snake(read.at(f"activations2.{index}"), width),
                _conv(read.at(f"convs2.{index}"), width, width, kernel),
            )
            for index, dilation in enumerate(_DILATIONS)
        ]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        for first_snake, first_conv, second_snake, second_conv in self._branches:
            x = second_conv(second_snake(first_conv(first_snake(x)))).add_(x)
        return x


class _Stage:
    def __init__(self, read: Reader, index: int, width: int) -> None:
        (kernel, stride, padding), source, source_kernel = _STAGES[index]
        up = read.at(f"ups.{index}")
        up_weights = up.normed(2 * width, width, kernel), up.tensor("bias", width)
        self.upsample = lambda x: F.conv_transpose1d(x, *up_weights, stride, padding)
        down_weights = read.weight_and_bias(f"source_downs.{index}", width, _SPECTRUM, source[0])
        self.downsample = lambda x: F.conv1d(x, *down_weights, source[1], source[2])
        source_block = read.at(f"source_resblocks.{index}")
        self.source_block = _ResidualBlock(source_block, width, source_kernel)
        self.blocks = [
            _ResidualBlock(read.at(f"resblocks.{number}"), width, block_kernel)
            for number, block_kernel in enumerate(_BLOCK_KERNELS, index * len(_BLOCK_KERNELS))
        ]


class HiFT:
    """Mels are `[requests, 80, frames]`. It is not causal, so a batch must not be padded."""

    def __init__(self, read: Reader, width: int = 512, pitch_width: int = 512) -> None:
        self._pitch_convs = [
            _conv(read.at(f"f0_predictor.condnet.{2 * index}"), pitch_width, inputs, 3)
            for index, inputs in enumerate([MELS, *[pitch_width] * 4])
        ]
        self._pitch_head = read.weight_and_bias("f0_predictor.classifier", 1, pitch_width)
        self._mix = read.weight_and_bias("m_source.l_linear", 1, HARMONICS)
        self._first = _conv(read.at("conv_pre"), width, MELS, 7)
        self._stages = [_Stage(read, index, width >> index + 1) for index in range(len(_STAGES))]
        self._last = _conv(read.at("conv_post"), _SPECTRUM, width >> len(_STAGES), 7)
        self._window = torch.hann_window(_FFT_SIZE, device=read.device)

    def pitch(self, mel: torch.Tensor) -> torch.Tensor:
        """`[requests, frames]`, in Hz."""
        for conv in self._pitch_convs:
            mel = F.elu(conv(mel))
        return F.linear(mel.transpose(1, 2), *self._pitch_head)[..., 0].abs()

    def source(self, pitch: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        """`noise` is `[requests, samples, harmonics]`. Returns `[requests, samples]`."""
        multiples = torch.arange(1, HARMONICS + 1, device=pitch.device)[:, None]
        cycles = (pitch[:, None] * multiples / SAMPLE_RATE % 1).cumsum(2)
        by_frame = cycles * 2 * math.pi * FRAME_SAMPLES
        phase = F.interpolate(by_frame, scale_factor=FRAME_SAMPLES, mode="linear")
        voiced = (pitch > _VOICED_ABOVE_HZ).repeat_interleave(FRAME_SAMPLES, 1)[..., None]
        waves = torch.where(voiced, 0.1 * phase.sin().transpose(1, 2) + 0.003 * noise, noise / 30)
        return F.linear(waves, *self._mix)[..., 0].tanh()

    def decode(self, mel: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(source, _FFT_SIZE, _FFT_HOP, window=self._window, return_complex=True)
        spectrum = torch.cat([spectrum.real, spectrum.imag], 1)
        x = self._first(mel)
        for stage in self._stages:
            x = stage.upsample(F.leaky_relu(x, 0.1))
            if stage is self._stages[-1]:
                x = F.pad(x, (1, 0), "reflect")
            x += stage.source_block(stage.downsample(spectrum))
            x = torch.stack([block(x) for block in stage.blocks]).mean(0)
        log_magnitude, phase = self._last(F.leaky_relu(x, 0.01)).chunk(2, 1)
        spectrum = torch.polar(log_magnitude.exp().clamp(max=100), phase.sin())
        return torch.istft(spectrum, _FFT_SIZE, _FFT_HOP, window=self._window).clamp(-0.99, 0.99)
