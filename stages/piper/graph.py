"""Cuts a voice's ONNX graph in two, at the input of its HiFi-GAN decoder."""

import math
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from omni_runtime.stage import ConfigError

# In the graph's order: the size of the second follows from the first.
_NOISES = ("duration_noise", "latent_noise")


class VoiceGraph:
    """Its parts are found by their place, as exports by torch before 1.13 only number the nodes."""

    def __init__(self, path: Path) -> None:
        try:
            self._model = onnx.load(path, load_external_data=False)
        except DecodeError as error:
            raise ConfigError(f"{path} is not an ONNX file") from error
        graph = self._model.graph
        start, shapes = _decoder_start(graph), {t.name: t.dims for t in graph.initializer}
        if start is None or start.input[1] not in shapes:
            raise ConfigError(f"{path} is not a Piper voice: it has no HiFi-GAN decoder")
        if sum(node.op_type == "RandomNormalLike" for node in graph.node) != len(_NOISES):
            raise ConfigError(f"{path} is not a Piper voice: it does not draw noise twice")
        self._latent, self.channels = start.input[0], shapes[start.input[1]][1]
        self.has_speakers = any(value.name == "sid" for value in graph.input)
        graph.value_info.append(
            helper.make_tensor_value_info(
                self._latent, TensorProto.FLOAT, [1, self.channels, "frames"]
            )
        )

    def talker(self) -> onnx.ModelProto:
        """Phoneme ids to latent frames. `duration_noise` and `latent_noise` are new inputs."""
        inputs = [value.name for value in self._model.graph.input]
        model = onnx.utils.Extractor(self._model).extract_model(inputs, [self._latent])
        nodes, noises = [], iter(_NOISES)
        for node in model.graph.node:
            if node.op_type == "RandomNormalLike":
                nodes += _noise_from_input(model.graph, node, next(noises))
            else:
                nodes.append(node)
        replace_nodes(model.graph, nodes)
        return model

    def vocoder(self) -> onnx.ModelProto:
        """Latent frames, the first input, to samples."""
        inputs = [self._latent, "sid"] if self.has_speakers else [self._latent]
        return onnx.utils.Extractor(self._model).extract_model(
            inputs, [self._model.graph.output[0].name]
        )

    def decoder_geometry(self) -> tuple[int, int]:
        """Samples per frame, and how many frames to each side a sample depends on."""
        known: dict[str, tuple[int, float]] = {self._latent: (1, 0.0)}
        for node in self._model.graph.node:
            if not (sources := [known[name] for name in node.input if name in known]):
                continue
            rate, reach = max(sources)
            if node.op_type == "Conv":
                reach += max(attribute(node, "pads"), default=0) / rate
            elif node.op_type == "ConvTranspose":
                stride = attribute(node, "strides")[0]
                reach += math.ceil(max(attribute(node, "pads"), default=0) / stride) / rate
                rate *= stride
            known[node.output[0]] = rate, reach
        rate, reach = known[self._model.graph.output[0].name]
        return rate, math.ceil(reach)


def _decoder_start(graph: onnx.GraphProto) -> onnx.NodeProto | None:
    """The last convolution before the first upsampling."""
    makers = {name: node for node in graph.node for name in node.output}
    node = next((node for node in graph.node if node.op_type == "ConvTranspose"), None)
    while node is not None and node.op_type != "Conv":
        node = makers.get(node.input[0]) if node.input else None
    return node


def _noise_from_input(
    graph: onnx.GraphProto, node: onnx.NodeProto, name: str
) -> list[onnx.NodeProto]:
    """Take columns from an input, wrapping round: their number is not known before the run."""
    graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, None, None]))
    zero, one, two = (f"{name}/{number}" for number in range(3))
    graph.initializer.extend(
        numpy_helper.from_array(np.array(number, np.int64), f"{name}/{number}")
        for number in range(3)
    )
    steps = [
        ("Shape", [node.input[0]], "wanted_shape"),
        ("Gather", [f"{name}/wanted_shape", two], "wanted"),
        ("Shape", [name], "given_shape"),
        ("Gather", [f"{name}/given_shape", two], "given"),
        ("Range", [zero, f"{name}/wanted", one], "columns"),
        ("Mod", [f"{name}/columns", f"{name}/given"], "wrapped"),
    ]
    nodes = [helper.make_node(op, inputs, [f"{name}/{output}"]) for op, inputs, output in steps]
    return [*nodes, helper.make_node("Gather", [name, f"{name}/wrapped"], node.output, axis=2)]


def replace_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    copy = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copy.node)


def attribute(node: onnx.NodeProto, name: str) -> list[int]:
    return next((list(entry.ints) for entry in node.attribute if entry.name == name), [])


def open_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    """One thread per run. Spare cores take other runs, which wastes less than splitting one."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
