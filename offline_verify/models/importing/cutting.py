"""Cutting the user's graph into a backbone and a head. Their own nodes and weights are copied unchanged."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from lapproof.offline_verify.models.importing.filters import WIDTHS, add_filters
from lapproof.offline_verify.models.importing.layers import EarlyLayer
from lapproof.offline_verify.models.importing.original import LUMA, Original
from lapproof.offline_verify.models.importing.readout import UNBOUNDED, Readout
from lapproof.offline_verify.models.importing.steps import Resize, add_steps
from lapproof.offline_verify.models.importing.trace import OLDEST_IR, PREFIX, Trace
from lapproof.offline_verify.models.onnx_graph import GraphBuilder, opset_of, reads
from lapproof.offline_verify.models.training.head import Dense, add_dense

CLIP_TAKES_INPUTS = 11  # the opset from which its limits are inputs, not attributes
# The newest that every supported onnxruntime loads. The onnx package writes its own, whatever the opset.
NEWEST_IR = 10
# OpenCV's YUV, from blue, green and red: luma, and scaled differences of blue and of red from it.
_YUV = np.array([LUMA, 0.492 * (np.eye(3)[0] - LUMA), 0.877 * (np.eye(3)[2] - LUMA)]), (0, 128, 128)
_MOVERS = ("Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def cut_backbone(
    original: Original, net: Trace, flatten: str, early: Sequence[EarlyLayer], filters: bool
) -> bytes:
    """The graph from a uint8 frame to `flatten` and the early layers, with the fixed filters if asked."""
    preprocessing = original.preprocessing
    graph = GraphBuilder("frame", TensorProto.UINT8, (1, preprocessing.height, preprocessing.width, 3))
    _prepare_pixels(graph, original, net)
    nodes = net.between((), [flatten])
    graph.include(nodes, net.constants_of(nodes))
    graph.add("Reshape", _as_float(graph, net, flatten), graph.integers([1, -1]), name="features")
    outputs = {"features": (1, net.size(flatten))}
    if early or filters:
        parts = [_add_early_layer(graph, net, layer) for layer in early]
        size = sum(layer.size(net) for layer in early)
        if filters:
            parts += add_filters(graph, preprocessing)
            size += sum(WIDTHS)
        outputs[graph.add("Concat", *parts, axis=1, name="early")] = (1, size)
    return _serialise(graph, original, outputs)


def cut_head(
    original: Original,
    net: Trace,
    flatten: str,
    readout: Readout,
    v_range: tuple[float, float] = UNBOUNDED,
    probe: Dense | None = None,
    throttle: Readout | None = None,
) -> bytes:
    """The graph from `flatten` to v, with the probe and the throttle beside it.

    `v_range` is a range that v cannot leave. A Clip to it changes nothing, and tells the verifier so.
    """
    graph = GraphBuilder("features", TensorProto.FLOAT, (1, net.size(flatten)))
    value = "features"
    if net.elements[flatten] != TensorProto.FLOAT:
        value = graph.add("Cast", value, to=net.elements[flatten])
    graph.add("Reshape", value, graph.integers(net.shapes[flatten]), name=flatten)
    nodes = net.between([flatten], [_source(net, each) for each in (readout, throttle) if each])
    graph.include(nodes, net.constants_of(nodes))
    outputs = {"v": (1, 1)}
    if math.isfinite(v_range[1] - v_range[0]):
        _clip(graph, original, _read_out(graph, net, readout), v_range, "v")
    else:
        _read_out(graph, net, readout, "v", scores="bins")
    if probe:
        add_dense(graph, "features", probe, "probe", "probe")
        outputs["probe"] = (1, 1)
    if readout.index is None:  # the verifier's properties are about these
        outputs["bins"] = (1, net.size(PREFIX + readout.name))
    if throttle:
        outputs[_read_out(graph, net, throttle, "throttle")] = (1, 1)
    return _serialise(graph, original, outputs)


def _source(net: Trace, readout: Readout) -> str:
    """The tensor to read. Bins are chosen before their Softmax, which keeps their order."""
    output = name = PREFIX + readout.name
    producers = {node.output[0]: node for node in net.nodes}
    while readout.index is None and name in producers:
        node = producers[name]
        if node.op_type == "Softmax" and max(net.shapes[name]) == net.size(name) == net.shapes[name][-1]:
            axes = [attribute.i for attribute in node.attribute]
            return str(node.input[0]) if axes in ([], [-1], [len(net.shapes[name]) - 1]) else output
        if node.op_type not in ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
            break
        name = node.input[0]
    return output


def _read_out(
    graph: GraphBuilder, net: Trace, readout: Readout, name: str | None = None, scores: str | None = None
) -> str:
    """Add what `Readout.of` does. `scores` is a name for those of the bins."""
    row = _as_float(graph, net, _source(net, readout)), graph.integers([1, -1])
    if readout.index is None:
        likeliest = graph.add("ArgMax", graph.add("Reshape", *row, name=scores), axis=1)
        value = graph.add("Cast", likeliest, to=TensorProto.FLOAT)
    else:
        value = graph.add("Gather", graph.add("Reshape", *row), graph.integers([readout.index]), axis=1)
    value = graph.add("Sub", value, graph.constant(readout.left))
    return graph.add("Div", value, graph.constant(readout.right - readout.left), name=name)


def _clip(
    graph: GraphBuilder, original: Original, value: str, ends: tuple[float, float], name: str | None = None
) -> str:
    if opset_of(original.model) >= CLIP_TAKES_INPUTS:
        return graph.add("Clip", value, *map(graph.constant, ends), name=name)
    return graph.add("Clip", value, name=name, min=ends[0], max=ends[1])


def _prepare_pixels(graph: GraphBuilder, original: Original, net: Trace) -> None:
    """Add what `Original.prepare` does, in operators that mean the same in every opset."""
    preprocessing = original.preprocessing
    channels = original.channels
    value = graph.add("Transpose", graph.add("Cast", "frame", to=TensorProto.FLOAT), perm=[0, 3, 1, 2])
    value = add_steps(graph, value, original.steps, (preprocessing.width, preprocessing.height))
    if any(isinstance(step, Resize) and step.interpolation == "cubic" for step in original.steps):
        value = _clip(graph, original, value, (0.0, 255.0))
    if original.grey:
        value = graph.convolve(value, np.tile(LUMA, channels).reshape(-1, 3, 1, 1), [0] * channels, stride=1)
    elif preprocessing.channel_order == "yuv":
        value = graph.convolve(value, _YUV[0][..., None, None], _YUV[1], stride=1)
        value = _clip(graph, original, value, (0.0, 255.0))
    elif preprocessing.channel_order == "rgb":
        value = graph.add("Gather", value, graph.integers([2, 1, 0]), axis=1)
    if original.element != TensorProto.UINT8:
        value = graph.add("Div", value, graph.constant(255))
        for operator, numbers, neutral in (("Sub", preprocessing.mean, 0), ("Div", preprocessing.std, 1)):
            if set(numbers) != {neutral}:
                value = graph.add(operator, value, graph.constant(np.reshape(numbers[:channels], (-1, 1, 1))))
    if not original.channels_first:
        value = graph.add("Transpose", value, perm=[0, 2, 3, 1])
    element = original.element
    fractional = not original.grey and (original.steps or preprocessing.channel_order == "yuv")
    if element == TensorProto.UINT8 and fractional:
        value = graph.add("Add", value, graph.constant(0.5))  # a cast rounds down
    if element == TensorProto.UINT8 and _is_only_cast(net, net.input):
        element = TensorProto.FLOAT  # TensorRT has no uint8 inside a graph, and would split it there
        if original.grey or fractional:
            value = graph.add("Floor", value)
    graph.add("Cast", value, to=element, name=net.input)


def _is_only_cast(net: Trace, name: str) -> bool:
    """Whether that tensor is at most rearranged before it is cast, so that its own type does not matter."""
    return all(
        node.op_type == "Cast" or (node.op_type in _MOVERS and _is_only_cast(net, node.output[0]))
        for node in net.nodes
        if name in reads(node)
    )


def _add_early_layer(graph: GraphBuilder, net: Trace, layer: EarlyLayer) -> str:
    value, axis = _as_float(graph, net, layer.tensor), layer.channel_axis
    if axis is None:
        return graph.add("Reshape", value, graph.integers([1, -1]))
    if axis != 1:
        value = graph.add("Transpose", value, perm=[0, axis, *sorted({1, 2, 3} - {axis})])
    return graph.channel_means(value, f"means of {layer.tensor}")


def _as_float(graph: GraphBuilder, net: Trace, name: str) -> str:
    return name if net.elements[name] == TensorProto.FLOAT else graph.add("Cast", name, to=TensorProto.FLOAT)


def _serialise(graph: GraphBuilder, original: Original, outputs: dict[str, tuple[int, int]]) -> bytes:
    ir_version = min(max(original.model.ir_version, OLDEST_IR), NEWEST_IR)
    return graph.serialise(outputs, original.model.opset_import, ir_version)
