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
from lapproof.offline_verify.models.importing.trace import OLDEST_IR, PREFIX, Trace
from lapproof.offline_verify.models.onnx_graph import GraphBuilder, opset_of, reads
from lapproof.offline_verify.models.training.head import Dense, add_dense

CLIP_TAKES_INPUTS = 11  # the opset from which its limits are inputs, not attributes
# The newest that every supported onnxruntime loads. The onnx package writes its own, whatever the opset.
NEWEST_IR = 10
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
) -> bytes:
    """The graph from `flatten` to v, with the probe beside it.

    `v_range` is a range that v cannot leave. A Clip to it changes nothing, and tells the verifier so.
    """
    graph = GraphBuilder("features", TensorProto.FLOAT, (1, net.size(flatten)))
    value = "features"
    if net.elements[flatten] != TensorProto.FLOAT:
        value = graph.add("Cast", value, to=net.elements[flatten])
    graph.add("Reshape", value, graph.integers(net.shapes[flatten]), name=flatten)
    nodes = net.between([flatten], [PREFIX + readout.name])
    graph.include(nodes, net.constants_of(nodes))
    value = graph.add("Reshape", _as_float(graph, net, PREFIX + readout.name), graph.integers([1, -1]))
    if readout.index is None:
        value = graph.add("Cast", graph.add("ArgMax", value, axis=1), to=TensorProto.FLOAT)
    else:
        value = graph.add("Gather", value, graph.integers([readout.index]), axis=1)
    value = graph.add("Sub", value, graph.constant(readout.left))
    bounded = math.isfinite(v_range[1] - v_range[0])
    value = graph.add(
        "Div", value, graph.constant(readout.right - readout.left), name=None if bounded else "v"
    )
    if bounded and opset_of(original.model) >= CLIP_TAKES_INPUTS:
        graph.add("Clip", value, *map(graph.constant, v_range), name="v")
    elif bounded:
        graph.add("Clip", value, name="v", min=v_range[0], max=v_range[1])
    if probe:
        add_dense(graph, "features", probe, "probe", "probe")
    return _serialise(graph, original, {"v": (1, 1)} | ({"probe": (1, 1)} if probe else {}))


def _prepare_pixels(graph: GraphBuilder, original: Original, net: Trace) -> None:
    """Add what `Original.prepare` does, in operators that mean the same in every opset."""
    preprocessing = original.preprocessing
    channels = 1 if original.grey else 3
    value = graph.add("Transpose", graph.add("Cast", "frame", to=TensorProto.FLOAT), perm=[0, 3, 1, 2])
    if original.grey:
        value = graph.convolve(value, np.reshape(LUMA, (1, 3, 1, 1)), [0], stride=1)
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
    if element == TensorProto.UINT8 and _is_only_cast(net, net.input):
        element = TensorProto.FLOAT  # TensorRT has no uint8 inside a graph, and would split it there
        if original.grey:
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
