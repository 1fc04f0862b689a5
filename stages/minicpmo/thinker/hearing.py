"""The audio encoder: 16 kHz samples in, ten rows a second out."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from transformers import WhisperConfig
from transformers.models.whisper.modeling_whisper import WhisperEncoderLayer

from ..config import AudioConfig

SAMPLE_RATE = 16_000
SEGMENT_SAMPLES = 30 * SAMPLE_RATE
HOP = 160
_FRAMES_PER_SECOND = 50


def segments(samples: np.ndarray) -> list[np.ndarray]:
    return np.split(samples, range(SEGMENT_SAMPLES, len(samples), SEGMENT_SAMPLES))


def count_mel_frames(num_samples: int) -> int:
    return -(-num_samples // HOP)


def count_rows(num_samples: int, pool_step: int) -> int:
    """For one segment."""
    return (count_mel_frames(num_samples) + 1) // 2 // pool_step


class AudioTower(nn.Module):
    """Whisper's encoder without its padding. A frame sees nothing after its own chunk."""

    def __init__(self, config: AudioConfig, chunk_seconds: float) -> None:
        super().__init__()
        width = config.d_model
        self._chunk_frames = int(chunk_seconds * _FRAMES_PER_SECOND)
        self.conv1 = nn.Conv1d(config.num_mel_bins, width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, stride=2, padding=1)
        self.embed_positions = nn.Embedding(config.max_source_positions, width)
        whisper = WhisperConfig(**config.model_dump(), attn_implementation="sdpa")
        layers = [WhisperEncoderLayer(whisper) for _ in range(config.encoder_layers)]
        self.layers = nn.ModuleList(layers)
        self.layer_norm = nn.LayerNorm(width)

    def forward(self, mel: torch.Tensor) -> torch.Tensor:
        """`[mel bins, frames]` to `[frames / 2, width]`."""
        hidden = F.gelu(self.conv2(F.gelu(self.conv1(mel)))).T
        frames, mask = len(hidden), None
        if self._chunk_frames > 0:
            chunks = torch.arange(frames, device=mel.device) // self._chunk_frames
            mask = (chunks <= chunks[:, None])[None, None]
        hidden = (hidden + self.embed_positions.weight[:frames])[None]
        for layer in self.layers:
            hidden = layer(hidden, mask)
        return self.layer_norm(hidden)[0]
