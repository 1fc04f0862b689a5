"""Loads Token2Wav's networks."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from omni_runtime.engine.loading.weights import RandomWeights, Weights
from omni_runtime.stage import ConfigError

from ..parts import DIRECTION
from . import files
from .networks.flow import Flow
from .networks.hift import HiFT
from .networks.layers import Reader
from .voice.onnx_models import load_speaker_encoder, load_speech_tokenizer
from .voice.speech_tokenizer import SpeechTokenizer
from .voice.voice_prompt import VoiceAnalyser

_FIRST_HIFT_LAYERS = ("conv_pre", "f0_predictor.condnet.0")


@dataclass(frozen=True)
class Networks:
    analyser: VoiceAnalyser
    flow: Flow
    hift: HiFT
    weight_bytes: int


def load_networks(folder: Path, num_steps: int, device: torch.device) -> Networks:
    for name in files.ALL:
        if not (folder / name).is_file():
            raise ConfigError(f"the checkpoint in {folder} has no {name}")

    # The ONNX file goes first, as parsing it takes twice its size.
    tokenizer = partial(load_speech_tokenizer, folder / files.SPEECH_TOKENIZER, device)
    identify = load_speaker_encoder(folder / files.SPEAKER_ENCODER)
    analyser = VoiceAnalyser(tokenizer, identify, device)
    config = files.read_flow_config(folder / files.FLOW_CONFIG)
    weights = files.read_state_dict(folder / files.FLOW, device)
    flow = Flow(Reader(weights, device), config, num_steps)
    weights = files.read_state_dict(folder / files.HIFT, device)
    # No file states HiFT's widths.
    widths = [weights.shape_of(f"{layer}.{DIRECTION}")[0] for layer in _FIRST_HIFT_LAYERS]
    size = sum((folder / name).stat().st_size for name in files.ALL)
    return Networks(analyser, flow, HiFT(Reader(weights, device), *widths), size)


def dummy_networks(
    folder: Path, num_steps: int, device: torch.device, weights: Weights | None = None
) -> Networks:
    """The speaker encoder exists only as a graph, so a clip's own filterbank stands in for it."""
    read = Reader(weights or RandomWeights(), device)
    config = files.read_flow_config(folder / files.FLOW_CONFIG)
    identify = partial(np.resize, new_shape=config.spk_embed_dim)
    analyser = VoiceAnalyser(partial(SpeechTokenizer, read), identify, device)
    return Networks(analyser, Flow(read, config, num_steps), HiFT(read), read.weights.bytes_read)
