"""Runs HiFT on a stream of mels, and blends each call into the one before."""

from collections import defaultdict
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from .networks.hift import FRAME_SAMPLES, HiFT
from .noise import Noise

OVERLAP_FRAMES = 8
_OVERLAP = OVERLAP_FRAMES * FRAME_SAMPLES


@dataclass(frozen=True)
class _Tail:
    mel: torch.Tensor
    source: torch.Tensor
    samples: torch.Tensor


@dataclass
class VocoderState:
    noise: Noise
    tail: _Tail | None = None


@dataclass(frozen=True)
class VocoderCall:
    state: VocoderState
    mel: torch.Tensor
    last: bool

    @property
    def with_overlap(self) -> torch.Tensor:
        return torch.cat([self.state.tail.mel, self.mel]) if self.state.tail else self.mel


@torch.inference_mode()
def vocode(hift: HiFT, calls: list[VocoderCall]) -> list[torch.Tensor]:
    """Each call's samples. Those of equal length share a batch."""
    by_length = defaultdict(list)
    for index, call in enumerate(calls):
        by_length[len(call.with_overlap)].append(index)
    results: dict[int, torch.Tensor] = {}
    for indices in by_length.values():
        results |= zip(indices, _vocode_batch(hift, [calls[i] for i in indices]), strict=True)
    return [results[index] for index in range(len(calls))]


def _vocode_batch(hift: HiFT, calls: list[VocoderCall]) -> list[torch.Tensor]:
    mels = torch.stack([call.with_overlap.T for call in calls])
    noise = [call.state.noise.for_source(mels.shape[2] * FRAME_SAMPLES) for call in calls]
    sources = hift.source(hift.pitch(mels), torch.stack(noise))
    for call, source in zip(calls, sources, strict=True):
        if call.state.tail:
            source[:_OVERLAP] = call.state.tail.source
    fade_in, fade_out = torch.hamming_window(2 * _OVERLAP, False, device=mels.device).chunk(2)
    sounds, results = hift.decode(mels, sources), []
    for call, mel, source, samples in zip(calls, mels, sources, sounds, strict=True):
        before = call.state.tail
        if before:
            samples[:_OVERLAP] = samples[:_OVERLAP] * fade_in + before.samples * fade_out
        if not call.last:
            last_frames = mel.T[-OVERLAP_FRAMES:]
            call.state.tail = _Tail(last_frames, source[-_OVERLAP:], samples[-_OVERLAP:])
            samples = F.pad(samples[:-_OVERLAP], (0 if before else _OVERLAP, 0))
        results.append(samples)
    return results
