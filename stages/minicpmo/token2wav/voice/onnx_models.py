"""The two ONNX files that describe a voice's clip."""

import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from omni_runtime.engine.loading.weights import StateDict
from omni_runtime.errors import reading
from omni_runtime.stage import ConfigError

from ..networks.layers import Reader
from .speech_tokenizer import SpeechTokenizer
from .voice_prompt import Identify, Tokenizer

logger = logging.getLogger(__name__)

_BY_INITIALIZER = {
    "onnx::Conv_2216": "encoder.conv1.weight",
    "onnx::Conv_2217": "encoder.conv1.bias",
    "onnx::Conv_2218": "encoder.conv2.weight",
    "onnx::Conv_2219": "encoder.conv2.bias",
    "onnx::MatMul_2536": "quantizer._codebook.project_down.weight",
    "quantizer.project_in.bias": "quantizer._codebook.project_down.bias",
}
_BLOCK_NODE = re.compile(r"/blocks\.(\d+)/(?:mlp/)?(.+)/(MatMul|Add|LayerNormalization)")
_NODE_PARAMETERS = {"MatMul": ["weight"], "Add": ["bias"], "LayerNormalization": ["weight", "bias"]}


def load_speech_tokenizer(path: Path, device: torch.device) -> Tokenizer:
    """The makers read the graph's weights into their own network, and so do we where we can."""
    try:
        tensors = _named_weights(path)
        num_blocks = sum(name.endswith("mlp.0.weight") for name in tensors)
        weights = StateDict(tensors, path)
        width = weights.shape_of("encoder.blocks.0.attn_ln.weight")[0]
        return SpeechTokenizer(Reader(weights, device), width, num_blocks)
    except ConfigError as error:
        graph = _open(path)
        logger.warning("%s, so its graph is run as it is, on the CPU", error)
        return lambda mel: graph(mel[None].numpy(), np.array([mel.shape[1]], np.int32)).tolist()


def load_speaker_encoder(path: Path) -> Identify:
    graph = _open(path)
    return lambda filterbank: graph(filterbank[None])


def _open(path: Path) -> Callable[..., Any]:
    """The graph as a function of a batch of one."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # It runs once a voice, beside live replies.
    with reading(path):
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0][0]


def _named_weights(path: Path) -> dict[str, torch.Tensor]:
    with reading(path):
        graph = onnx.load(path, load_external_data=False).graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    places = {name: source for source, name in _BY_INITIALIZER.items() if source in stored}
    places |= {f"encoder.{name}": name for name in stored if name.endswith("fsmn_block.weight")}
    for node in graph.node:
        if match := _BLOCK_NODE.fullmatch(node.name):
            layer = f"encoder.blocks.{match[1]}.{match[2].replace('/', '.')}"
            names = (f"{layer}.{parameter}" for parameter in _NODE_PARAMETERS[match[3]])
            sources = (source for source in node.input if source in stored)
            places |= zip(names, sources, strict=False)
    arrays = ((name, onnx.numpy_helper.to_array(stored[source])) for name, source in places.items())
    # A MatMul's weight is [in, out].
    return {name: torch.from_numpy((x.T if x.ndim == 2 else x).copy()) for name, x in arrays}
