"""The three spectrograms that are taken of a voice's clip."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from transformers import WhisperFeatureExtractor
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from omni_runtime.media import Audio
from omni_runtime.stage import SAMPLE_RATE

from ..networks.hift import FRAME_SAMPLES
from ..networks.solver import MELS

ANALYSIS_RATE = 16_000
TOKENIZER_MELS = 128

_ZERO_CROSSINGS, _ROLL_OFF = 6, 0.99
_RESAMPLING_BLOCK = 8192


def resampled(clip: Audio, rate: int) -> np.ndarray:
    """As torchaudio does by default. A sharper filter would give other prompt codes."""
    if rate == clip.sample_rate:
        return clip.samples
    cutoff = _ROLL_OFF * min(1, rate / clip.sample_rate)
    reach = math.ceil(_ZERO_CROSSINGS / cutoff)
    padded = np.pad(clip.samples, (reach, reach + 1))
    centres = np.arange(-(-len(clip.samples) * rate // clip.sample_rate)) * clip.sample_rate / rate
    blocks = []
    for start in range(0, len(centres), _RESAMPLING_BLOCK):
        centre = centres[start : start + _RESAMPLING_BLOCK, None]
        taps = centre.astype(int) + np.arange(-reach, reach + 1)
        offsets = np.clip((taps - centre) * cutoff, -_ZERO_CROSSINGS, _ZERO_CROSSINGS)
        window = np.cos(offsets * np.pi / (2 * _ZERO_CROSSINGS)) ** 2
        blocks.append((padded[taps + reach] * cutoff * np.sinc(offsets) * window).sum(1))
    return np.concatenate(blocks).astype(np.float32)


def tokenizer_mel(samples: np.ndarray) -> torch.Tensor:
    """Whisper's log-mel of 16 kHz samples, unpadded: `[128, frames]`."""
    features = WhisperFeatureExtractor(feature_size=TOKENIZER_MELS)(
        samples, sampling_rate=ANALYSIS_RATE, padding="longest", return_tensors="pt"
    )
    return features["input_features"][0]


def speaker_filterbank(samples: np.ndarray) -> np.ndarray:
    """Kaldi's log filterbank of 16 kHz samples, less its mean: `[frames, 80]`."""
    filters = mel_filter_bank(
        257, MELS, 20, 8000, ANALYSIS_RATE, mel_scale="kaldi", triangularize_in_mel_space=True
    )
    bank = spectrogram(
        samples,
        window_function(400, "povey", periodic=False),
        frame_length=400,
        hop_length=160,
        fft_length=512,
        power=2.0,
        center=False,
        preemphasis=0.97,
        remove_dc_offset=True,
        mel_filters=filters,
        mel_floor=2**-23,
        log_mel="log",
    ).T
    return bank - bank.mean(0)


def prompt_mel(samples: np.ndarray, frames: int) -> torch.Tensor:
    """The vocoder's own kind of mel, of 24 kHz samples: `[frames, 80]`."""
    size = 4 * FRAME_SAMPLES
    padded = F.pad(torch.tensor(samples)[None], [(size - FRAME_SAMPLES) // 2] * 2, "reflect")[0]
    window, hop = torch.hann_window(size), FRAME_SAMPLES
    spectrum = torch.stft(padded, size, hop, window=window, center=False, return_complex=True)
    filters = mel_filter_bank(size // 2 + 1, MELS, 0, 8000, SAMPLE_RATE, "slaney", "slaney")
    mel = (spectrum.abs().square() + 1e-9).sqrt().T @ torch.tensor(filters).float()
    return mel.clamp(min=1e-5).log()[torch.arange(frames).clamp(max=len(mel) - 1)]
