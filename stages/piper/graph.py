"""Cuts a voice's ONNX graph in two, at the input of its HiFi-GAN decoder."""

import math
from typing import Any

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from omni_runtime.stage import ConfigError

from .voices import VoiceFiles

# In the graph's order: the size of the second follows from the first.
_NOISES = ("duration_noise", "latent_noise")


class GraphWriter:
    """Collects the nodes that are to replace a graph's own."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.nodes: list[onnx.NodeProto] = []

    def add(self, op: str, inputs: list[Any], output: str = "", **options: Any) -> str:
        """An input is a tensor's name or an array. Returns the output's name."""
        output, names = output or f"added/{len(self.nodes)}", list(inputs)
        for index, value in enumerate(inputs):
            if not isinstance(value, str):
                names[index] = f"{output}/{index}"
                self.graph.initializer.append(numpy_helper.from_array(value, names[index]))
        self.nodes.append(helper.make_node(op, names, [output], **options))
        return output

    def finish(self) -> None:
        copy = onnx.GraphProto(node=self.nodes)
        del self.graph.node[:]
        self.graph.node.extend(copy.node)


class VoiceGraph:
    """Its parts are found by their place, as exports by torch before 1.13 only number the nodes."""

    def __init__(self, files: VoiceFiles) -> None:
        path = files.graph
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
        graph.value_info.append(_floats(self._latent, [1, self.channels, "frames"]))
        if any(value.name == "sid" for value in graph.input):  # It has several speakers.
            speaker = np.array([files.config.get("default_speaker_id", 0)], np.int64)
            graph.initializer.append(numpy_helper.from_array(speaker, "sid"))

    def talker(self) -> onnx.ModelProto:
        """Phoneme ids to latent frames, and to each id's number of them if the graph shows it.

        `duration_noise` and `latent_noise` are new inputs.
        """
        inputs = [value.name for value in self._model.graph.input if value.name != "sid"]
        model = onnx.utils.Extractor(self._model).extract_model(inputs, [self._latent])
        writer, noises = GraphWriter(model.graph), iter(_NOISES)
        for node in model.graph.node:
            if node.op_type == "RandomNormalLike":
                _noise_from_input(writer, node, next(noises))
            else:
                writer.nodes.append(node)
        writer.finish()
        # Durations are the one thing that is rounded up.
        if len(rounded := [node for node in model.graph.node if node.op_type == "Ceil"]) == 1:
            model.graph.output.append(_floats(rounded[0].output[0], [None, None, None]))
        return model

    def vocoder(self) -> onnx.ModelProto:
        """Latent frames to samples."""
        samples = self._model.graph.output[0].name
        return onnx.utils.Extractor(self._model).extract_model([self._latent], [samples])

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


def _noise_from_input(writer: GraphWriter, node: onnx.NodeProto, name: str) -> None:
    """Take columns from an input, wrapping round: their number is not known before the run."""
    writer.graph.input.append(_floats(name, [1, None, None]))
    shapes = (writer.add("Shape", [tensor]) for tensor in (node.input[0], name))
    wanted, given = (writer.add("Gather", [shape, np.array(2)]) for shape in shapes)
    columns = writer.add("Range", [np.array(0), wanted, np.array(1)])
    writer.add("Gather", [name, writer.add("Mod", [columns, given])], node.output[0], axis=2)


def _floats(name: str, shape: list[int | str | None]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def attribute(node: onnx.NodeProto, name: str) -> list[int]:
    return next((list(entry.ints) for entry in node.attribute if entry.name == name), [])


def open_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    """One thread per run. Spare cores take other runs, which wastes less than splitting one."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers)
