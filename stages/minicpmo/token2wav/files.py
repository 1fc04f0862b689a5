"""Token2Wav's files. None of them can run code: tags are ignored, and pickles hold only tensors."""

from pathlib import Path
from typing import Any, Literal

import torch
import yaml
from pydantic import PositiveFloat, PositiveInt

from omni_runtime.engine.loading.weights import StateDict
from omni_runtime.stage import ConfigError

from ..config import Keys

_NAMES = ("flow.yaml", "flow.pt", "hift.pt", "speech_tokenizer_v2_25hz.onnx", "campplus.onnx")
ALL = [f"assets/token2wav/{name}" for name in _NAMES]
FLOW_CONFIG, FLOW, HIFT, SPEECH_TOKENIZER, SPEAKER_ENCODER = ALL


class EncoderConfig(Keys):
    output_size: PositiveInt = 512
    attention_heads: PositiveInt = 8
    linear_units: PositiveInt = 2048
    num_blocks: PositiveInt = 6
    num_up_blocks: PositiveInt = 4
    pre_lookahead_len: Literal[3] = 3
    up_stride: Literal[2] = 2


class DiTConfig(Keys):
    hidden_size: PositiveInt = 512
    depth: PositiveInt = 16
    num_heads: PositiveInt = 8
    head_dim: PositiveInt = 64
    mlp_ratio: PositiveFloat = 4.0


class SolverConfig(Keys):
    inference_cfg_rate: float = 0.7
    estimator: DiTConfig = DiTConfig()


class FlowConfig(Keys):
    input_size: PositiveInt = 512
    output_size: Literal[80] = 80
    spk_embed_dim: PositiveInt = 192
    vocab_size: PositiveInt = 6561
    encoder: EncoderConfig = EncoderConfig()
    decoder: SolverConfig = SolverConfig()


class _TagIgnoringLoader(yaml.SafeLoader):
    def as_plain_data(self, _tag: str, node: yaml.Node) -> Any:
        return self.construct_mapping(node) if isinstance(node, yaml.MappingNode) else None


_TagIgnoringLoader.add_multi_constructor("!", _TagIgnoringLoader.as_plain_data)


def read_flow_config(path: Path) -> FlowConfig:
    """Only dummy weights get this far without the file."""
    if not path.exists():
        return FlowConfig()
    try:
        content = yaml.load(path.read_bytes(), _TagIgnoringLoader)
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"{path}: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict) or "flow" not in content:
        raise ConfigError(f"{path} has no key 'flow'")
    return FlowConfig.checked(content["flow"], path)


def read_state_dict(path: Path, device: torch.device) -> StateDict:
    try:
        tensors = torch.load(path, map_location=device, weights_only=True)
        return StateDict({k.removeprefix("generator."): v for k, v in tensors.items()}, path)
    except Exception as error:  # Unpickling raises many unrelated types.
        # Torch's own text goes on to advise turning `weights_only` off.
        cause = str(error).partition(". ")[0]
        raise ConfigError(f"cannot read {path} as plain tensors: {cause}") from error
