"""Static int8 quantisation of a ResNet backbone, in ONNX's QDQ form, with weights scaled per channel.

A model is calibrated on one computer and driven on another, so the result must not depend on the kernels:

- Weights have 7 bits. An x86 without VNNI adds pairs of products in 16 bits, where 8 would saturate.
- Every scale is a power of two, and no sum can reach 2**24. So float32 is exact too, in any order.

onnxruntime's own quantiser offers the first and not the second.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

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


def quantise(backbone: bytes, frames: Image) -> bytes:
    """A graph from `resnet` with its stem and stages in int8, in ranges that hold these frames' activations.

    What is pooled from the stages stays in float32.
    """
    model = onnx.load_from_string(backbone)
    _, _, scaling, *nodes = model.graph.node  # as `start_backbone` writes them
    constants = {c.name: numpy_helper.to_array(c).astype(np.float64) for c in model.graph.initializer}
    trunk = _trunk(nodes, scaling.output[0], constants)
    into_relu = {node.input[0] for node in nodes if node.op_type == "Relu"}
    ranges = _ranges(model, [name for name in trunk if name not in into_relu], frames)

    graph = GraphBuilder("frame", onnx.TensorProto.UINT8, (1, *frames.shape[1:]))
    grey = _fold_scaling(constants, scaling, nodes[0])
    # onnxruntime's direct convolution takes channels in fours, and is twice as fast as its other one.
    padded = graph.add("Pad", "frame", graph.integers([0] * 7 + [1]), name="four_channels")
    planes = graph.add("Transpose", padded, name="planes", perm=[0, 3, 1, 2])
    graph.add("DequantizeLinear", planes, *_parameters(graph, 1.0, grey), name=scaling.output[0])
    scales = {scaling.output[0]: 1.0}
    for node in nodes:
        name, inputs = node.output[0], list(node.input)
        if name in trunk and node.op_type == "Conv":
            inputs[1:] = _kernel(graph, name, *(constants[each] for each in inputs[1:]), scales[inputs[0]])
        else:
            inputs = [graph.constant(constants[each]) if each in constants else each for each in inputs]
        attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
        if name not in ranges or node.op_type == "Identity":
            graph.add(node.op_type, *inputs, name=name, **attributes)
            scales[name] = scales.get(inputs[0], np.nan)
            continue
        zero = SIGNED_ZERO if node.op_type == "Conv" else 0
        scales[name] = float(_power_of_two(ranges[name] / (MAX_ACTIVATION - zero)))
        parameters = _parameters(graph, scales[name], zero)
        exact = graph.add(node.op_type, *inputs, name=f"{name}_exact", **attributes)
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
    return names[1:]


def _ranges(model: onnx.ModelProto, names: Sequence[str], frames: Image) -> dict[str, float]:
    """The largest magnitude in each of these maps, on any frame."""
    opened = onnx.ModelProto()
    opened.CopyFrom(model)
    opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = open_session(opened.SerializeToString())
    peaks = [[np.abs(map_).max() for map_ in session.run(names, {"frame": frame[None]})] for frame in frames]
    return dict(zip(names, np.max(peaks, axis=0).tolist(), strict=True))


def _fold_scaling(constants: dict[str, Array], scaling: onnx.NodeProto, stem: onnx.NodeProto) -> int:
    """Make the stem take a frame's own bytes less a grey level, and a fourth channel that it ignores.

    Returns that level, which takes the mean colour's place around the frame.
    """
    (mixing, shift), (weight, bias) = ([constants[n] for n in node.input[1:]] for node in (scaling, stem))
    mixing = mixing[..., 0, 0]
    grey = round(-shift.sum() / mixing.sum())
    constants[stem.input[1]] = np.einsum("ochw,ci->oihw", weight, np.pad(mixing, ((0, 0), (0, 1))))
    constants[stem.input[2]] = bias + weight.sum(axis=(2, 3)) @ (shift + grey * mixing.sum(axis=1))
    return int(grey)


def _kernel(graph: GraphBuilder, name: str, weight: Array, bias: Array, input_scale: float) -> list[str]:
    """A convolution's weight and bias, stored as integers."""
    sizes = np.abs(weight).reshape(len(weight), -1)
    largest_sum = MAX_ACTIVATION * sizes.sum(axis=1) + np.abs(bias) / input_scale
    scale = _power_of_two(np.maximum(sizes.max(axis=1) / MAX_WEIGHT, largest_sum / MAX_SUM))
    stored = []
    for part, values, step, element in (
        ("weight", weight, scale, np.int8),
        ("bias", bias, scale * input_scale, np.int32),
    ):
        integers = graph.constant(_diffused((values.T / step).T), element=element)
        parameters = graph.constant(step), graph.constant(np.zeros_like(step), element=element)
        stored.append(graph.add("DequantizeLinear", integers, *parameters, name=f"{name}_{part}", axis=0))
    return stored


def _diffused(values: Array) -> Array:
    """Each channel's values rounded by error diffusion, so that an edge filter still sums to nothing.

    That halves the error of rounding each to the nearest.
    """
    sums = np.rint(values.reshape(len(values), -1).cumsum(axis=1))
    return np.diff(sums, prepend=0).reshape(values.shape)


def _parameters(graph: GraphBuilder, scale: float, zero: int) -> tuple[str, str]:
    """The scale and the zero point of a map in uint8."""
    return graph.constant(scale), graph.constant(zero, element=np.uint8)


def _power_of_two(least: ArrayLike) -> Array:
    return np.asarray(np.exp2(np.ceil(np.log2(np.maximum(least, MIN_SCALE)))))
