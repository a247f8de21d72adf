"""Static int8 quantisation of a ResNet backbone, in ONNX's QDQ form, with weights scaled per channel.

A model is calibrated on one computer and driven on another, so the result must not depend on the kernels:

- Weights have 7 bits. An x86 without VNNI adds pairs of products in 16 bits, where 8 would saturate.
- Every scale is a power of two, and no sum can reach 2**24. So float32 is exact too, in any order.

onnxruntime's own quantiser offers the first and not the second.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper

from lapproof.offline_verify.models.onnx_graph import GraphBuilder
from lapproof.vehicle.inference.providers import INT8_GRAPH
from lapproof.vehicle.inference.sessions import open_session
from lapproof.vehicle.model.preprocessing import Image

Array = NDArray[np.float64]

MAX_WEIGHT = 63  # and so at most 64 once rounded
MAX_ACTIVATION = 255
MAX_SUM = 2**23  # half of what float32 holds exactly, which leaves room for rounding the weights
SIGNED_ZERO = 128  # the zero point of a map that no ReLU has cut
MIN_SCALE = 2.0**-30  # for a channel or a map that is all zeros
_TRUNK = ("Add", "Conv", "Identity", "MaxPool", "Relu")


class _Kernel(NamedTuple):
    """A convolution in integers, with a scale for each output channel."""

    weight: Array
    bias: Array  # in units of that scale times the input's
    scale: Array


def quantise(backbone: bytes, frames: Image) -> bytes:
    """A graph from `resnet` with its stem and stages in int8, in ranges that hold these frames' activations.

    What is pooled from the stages stays in float32.
    """
    model = onnx.load_from_string(backbone)
    _, _, scaling, stem, relu, *nodes = model.graph.node  # as `start_backbone` and `add_stages` write them
    constants = {c.name: numpy_helper.to_array(c).astype(np.float64) for c in model.graph.initializer}
    start = relu.output[0]
    trunk = _trunk(nodes, start, constants)
    cut = {node.input[0] for node in nodes if node.op_type == "Relu"}
    ranges = _ranges(model, [name for name in trunk if name not in cut], frames)

    graph = GraphBuilder("frame", onnx.TensorProto.UINT8, (1, *frames.shape[1:]))
    scales = {start: float(_power_of_two(ranges[start] / MAX_ACTIVATION))}
    folded = _fold_scaling(*(constants[name] for node in (scaling, stem) for name in node.input[1:]))
    _add_stem(graph, frames.shape[1:3], *folded, scales[start], name=start)
    for node in nodes:
        name, (source, *others) = node.output[0], node.input
        if name in trunk and node.op_type == "Conv":
            kernel = _kernel(constants[others[0]], constants[others[1]], scales[source])
            others = _add_kernel(graph, name, kernel, scales[source])
        else:
            others = [graph.constant(constants[each]) if each in constants else each for each in others]
        attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
        if name not in ranges or node.op_type == "Identity":
            graph.add(node.op_type, source, *others, name=name, **attributes)
            scales[name] = scales.get(source, np.nan)
            continue
        zero = SIGNED_ZERO if node.op_type == "Conv" else 0
        scales[name] = float(_power_of_two(ranges[name] / (MAX_ACTIVATION - zero)))
        parameters = _parameters(graph, scales[name], zero)
        exact = graph.add(node.op_type, source, *others, name=f"{name}_exact", **attributes)
        rounded = graph.add("QuantizeLinear", exact, *parameters, name=f"{name}_uint8")
        graph.add("DequantizeLinear", rounded, *parameters, name=name)
    shapes = {end.name: [d.dim_value for d in end.type.tensor_type.shape.dim] for end in model.graph.output}
    return graph.serialise(shapes, name=INT8_GRAPH)


def _trunk(nodes: Sequence[onnx.NodeProto], start: str, constants: Mapping[str, Array]) -> list[str]:
    """The maps of the stem and the stages."""
    names = [start]
    for node in nodes:
        if node.op_type in _TRUNK and all(name in names or name in constants for name in node.input):
            names.append(node.output[0])
    return names


def _ranges(model: onnx.ModelProto, names: Sequence[str], frames: Image) -> dict[str, float]:
    """The largest magnitude in each of these maps, on any frame."""
    opened = onnx.ModelProto()
    opened.CopyFrom(model)
    opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = open_session(opened.SerializeToString())
    peaks = [[np.abs(map_).max() for map_ in session.run(names, {"frame": frame[None]})] for frame in frames]
    return dict(zip(names, np.max(peaks, axis=0).tolist(), strict=True))


def _fold_scaling(mixing: Array, shift: Array, weight: Array, bias: Array) -> tuple[_Kernel, int]:
    """The stem for a frame's own bytes less a grey level, and that level, which pads the frame."""
    mixing = mixing[..., 0, 0]
    grey = round(float(-shift.sum() / mixing.sum()))
    bias = bias + weight.sum(axis=(2, 3)) @ (shift + grey * mixing.sum(axis=1))
    return _kernel(np.einsum("ochw,ci->oihw", weight, mixing), bias, 1.0), grey


def _add_stem(
    graph: GraphBuilder, size: Sequence[int], kernel: _Kernel, grey: int, scale: float, name: str
) -> None:
    """Add the 7 x 7 convolution of stride 2, and its ReLU.

    onnxruntime's fast convolution takes channels in fours. So four pixels side by side are read as one of 12
    channels, which gives two outputs side by side. The sums are the same, and nothing is copied.
    """
    (height, width), channels = size, len(kernel.weight)
    # Each of the two outputs sees 7 of the 12 pixels in three groups of four.
    both = np.concatenate([np.pad(kernel.weight, [(0, 0)] * 3 + [(left, 5 - left)]) for left in (1, 3)])
    weight = both.reshape(-1, 3, 7, 3, 4).transpose(0, 4, 1, 2, 3).reshape(-1, 12, 7, 3)
    doubled = _Kernel(weight, np.tile(kernel.bias, 2), np.tile(kernel.scale, 2))

    def planes(pixels: str, *shape: int) -> str:
        reshaped = graph.add("Reshape", pixels, graph.integers([1, *shape]))
        return graph.add("Transpose", reshaped, name=f"{reshaped}_planes", perm=[0, 3, 1, 2])

    value = planes("frame", height, width // 4, 12)
    value = graph.add("DequantizeLinear", value, *_parameters(graph, 1.0, grey))
    operands = _add_kernel(graph, "stem", doubled, 1.0)
    value = graph.add("Conv", value, *operands, name="stem", strides=[2, 1], pads=[3, 1, 3, 1])
    parameters = _parameters(graph, scale, 0)
    value = graph.add("QuantizeLinear", graph.add("Relu", value, name="stem_relu"), *parameters)
    value = graph.add("Transpose", value, name="stem_pixels", perm=[0, 2, 3, 1])
    graph.add("DequantizeLinear", planes(value, height // 2, width // 2, channels), *parameters, name=name)


def _kernel(weight: Array, bias: Array, input_scale: float) -> _Kernel:
    sizes = np.abs(weight).reshape(len(weight), -1)
    largest_sum = MAX_ACTIVATION * sizes.sum(axis=1) + np.abs(bias) / input_scale
    scale = _power_of_two(np.maximum(sizes.max(axis=1) / MAX_WEIGHT, largest_sum / MAX_SUM))
    return _Kernel(_diffused(weight / scale[:, None, None, None]), np.rint(bias / scale / input_scale), scale)


def _add_kernel(graph: GraphBuilder, name: str, kernel: _Kernel, input_scale: float) -> list[str]:
    """Store a convolution's integers. Returns the names of its weight and its bias."""
    names = []
    for part, values, scale, element in (
        ("weight", kernel.weight, kernel.scale, np.int8),
        ("bias", kernel.bias, kernel.scale * input_scale, np.int32),
    ):
        integers, zeros = (graph.constant(each, element=element) for each in (values, np.zeros_like(scale)))
        operands = integers, graph.constant(scale), zeros
        names.append(graph.add("DequantizeLinear", *operands, name=f"{name}_{part}", axis=0))
    return names


def _diffused(values: Array) -> Array:
    """Each channel's values rounded by error diffusion, so that an edge filter still sums to nothing.

    That halves the error of rounding each to the nearest.
    """
    sums = np.rint(values.reshape(len(values), -1).cumsum(axis=1))
    return np.reshape(np.diff(sums, prepend=0), values.shape)


def _parameters(graph: GraphBuilder, scale: float, zero: int) -> tuple[str, str]:
    """The scale and the zero point of a map in uint8."""
    return graph.constant(scale), graph.constant(zero, element=np.uint8)


def _power_of_two(least: ArrayLike) -> Array:
    return np.asarray(np.exp2(np.ceil(np.log2(np.maximum(least, MIN_SCALE)))))
