"""Rewrites the decoder's graph into an equal one that ONNX Runtime runs faster on a CPU.

Its blocked-layout kernels serve only 2-D convolutions, and every other operation on the way
forces a change of layout and back. So the signal becomes an image one row high, and transposed
convolutions and activations become ordinary convolutions.
"""

import numpy as np
import onnx
from onnx import numpy_helper

from .graph import GraphWriter, attribute

_KNOWN_OPS = {"Conv", "ConvTranspose", "LeakyRelu", "Add", "Div", "Tanh", "Unsqueeze", "Constant"}


def with_fast_convolutions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Changes `model` in place. A graph with other operations is left as it is."""
    graph = model.graph
    if any(node.op_type not in _KNOWN_OPS for node in graph.node):
        return model
    rewriter = _Rewriter(graph)
    for node in graph.node:
        rewriter.rewrite(node)
    rewriter.finish()
    used = {name for node in graph.node for name in node.input}
    kept = [tensor for tensor in graph.initializer if tensor.name in used]
    del graph.initializer[:], graph.value_info[:]
    graph.initializer.extend(kept)
    graph.output[0].type.tensor_type.ClearField("shape")
    return model


class _Rewriter(GraphWriter):
    def __init__(self, graph: onnx.GraphProto) -> None:
        super().__init__(graph)
        self.weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self._channels: dict[str, int] = {}
        self._input = graph.input[0].name
        self._image = self.add("Unsqueeze", [self._input, np.array([2])])

    def rewrite(self, node: onnx.NodeProto) -> None:
        if node.op_type == "Constant":
            self.weights[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
            self.nodes.append(node)
            return
        source = self._image if node.input[0] == self._input else node.input[0]
        output = node.output[0]
        self._channels[output] = self._channels.get(source, 0)
        if node.op_type == "Conv":
            weight, (left, right) = self.weights[node.input[1]], attribute(node, "pads") or (0, 0)
            dilations = [1, *(attribute(node, "dilations") or [1])]
            inputs = [source, weight[:, :, None], *node.input[2:]]
            self.add("Conv", inputs, output, pads=[0, left, 0, right], dilations=dilations)
            self._channels[output] = len(weight)
        elif node.op_type == "ConvTranspose":
            self._upsample(node, source)
        elif node.op_type == "LeakyRelu":
            # The runtime fuses an activation into the convolution before it.
            alpha = next((entry.f for entry in node.attribute if entry.name == "alpha"), 0.01)
            self.add("LeakyRelu", [self._scale(source, 1.0)], output, alpha=alpha)
        elif node.op_type == "Div":
            self._scale(source, 1 / float(self.weights[node.input[1]]), output)
        else:
            self.nodes.append(node)

    def _scale(self, source: str, factor: float, output: str = "") -> str:
        channels = self._channels[source]
        weight = np.full((channels, 1, 1, 1), factor, np.float32)
        return self.add("Conv", [source, weight], output, group=channels)

    def _upsample(self, node: onnx.NodeProto, source: str) -> None:
        """One short filter for each of a frame's `stride` output positions, then interleaved."""
        weight, bias = self.weights[node.input[1]], self.weights[node.input[2]]
        inputs, outputs, length = weight.shape
        stride, pad = attribute(node, "strides")[0], attribute(node, "pads")[0]
        reach = -(-pad // stride)
        filters = np.zeros((stride, outputs, inputs, 1, 2 * reach + 1), np.float32)
        for phase in range(stride):
            for offset in range(-reach, reach + 1):
                if 0 <= (tap := phase + pad - offset * stride) < length:
                    filters[phase, :, :, 0, offset + reach] = weight[:, :, tap].T
        stacked = filters.reshape(stride * outputs, inputs, 1, -1)
        biases = np.tile(bias, stride)
        phases = self.add("Conv", [source, stacked, biases], pads=[0, reach, 0, reach])
        split = self.add("Reshape", [phases, np.array([1, stride, outputs, -1])])
        in_time_order = self.add("Transpose", [split], perm=[0, 2, 3, 1])
        joined = self.add("Reshape", [in_time_order, np.array([1, outputs, 1, -1])])
        self._channels[joined] = self._channels[node.output[0]] = outputs
        self._scale(joined, 1.0, node.output[0])
