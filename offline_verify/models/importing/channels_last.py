"""TensorFlow's layers, which keep the channels last, written as ONNX. Both of its file formats use these."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray

from lapproof.errors import InputError
from lapproof.offline_verify.models.onnx_graph import GraphBuilder, reads, upstream

Weights = NDArray[Any]
Pair = Sequence[int]  # down, and then across

ACTIVATIONS = {
    "elu": "Elu",
    "exponential": "Exp",
    "hard_swish": "HardSwish",
    "log_softmax": "LogSoftmax",
    "relu": "Relu",
    "selu": "Selu",
    "sigmoid": "Sigmoid",
    "softmax": "Softmax",
    "softplus": "Softplus",
    "softsign": "Softsign",
    "tanh": "Tanh",
}
_END = 2**31 - 1


class ChannelsLastGraph(GraphBuilder):
    """A graph whose maps are (batch, height, width, channels).

    ONNX convolves with the channels first. A map keeps that form from one convolution to the next, and is
    transposed back only for a layer that needs it.
    """

    def __init__(self, element: int, shape: Sequence[int | str]) -> None:
        super().__init__("input", element, shape)
        self._planes: dict[str, str] = {}  # for a map, the same with its channels first
        self._labels: dict[str, str] = {}  # the user's names for values

    def label(self, value: str, name: str) -> None:
        """Let the value be known by the user's name, as for --layer, unless it has one already."""
        self._labels.setdefault(self._planes.get(value, value), name)

    def each(self, operator: str, value: str, *numbers: ArrayLike, **attributes: Any) -> str:
        """An operator on every entry. Each of `numbers` is one number, or one for each channel."""
        if value not in self._planes or any(np.ndim(operand) > 1 for operand in numbers):
            return self.add(operator, value, *map(self.constant, numbers), **attributes)
        operands = (np.reshape(operand, (-1, 1, 1)) if np.ndim(operand) else operand for operand in numbers)
        return self._on_planes(operator, value, *map(self.constant, operands), **attributes)

    def combine(self, operator: str, first: str, second: str) -> str:
        """An operator on the entries of two values."""
        if first in self._planes and second in self._planes:
            return self._on_planes(operator, first, self._planes[second])
        return self.add(operator, first, second)

    def activate(self, value: str, name: str) -> str:
        """An activation that has no settings, by its name in Keras."""
        if name == "linear":
            return value
        if name == "relu6":
            return self.each("Clip", value, 0, 6)
        if name in ("silu", "swish"):
            return self.combine("Mul", value, self.each("Sigmoid", value))
        if name == "gelu":
            step = self.each("Add", self.each("Erf", self.each("Div", value, math.sqrt(2))), 1)
            return self.combine("Mul", value, self.each("Div", step, 2))
        if name not in ACTIVATIONS:
            raise NotImplementedError(f"the activation {name!r:.60}")
        return (self.add if name.endswith("softmax") else self.each)(ACTIVATIONS[name], value)

    def dense(self, value: str, kernel: Weights, bias: Weights | None) -> str:
        """`value @ kernel + bias`, on the last axis."""
        product = self.add("MatMul", value, self.constant(kernel))
        return product if bias is None else self.each("Add", product, bias)

    def conv(
        self,
        value: str,
        kernel: Weights,
        bias: Weights | None,
        strides: Pair,
        same: bool,
        dilations: Pair = (1, 1),
        groups: int = 1,
    ) -> str:
        """A convolution by a kernel of (outputs, inputs of a group, height, width)."""
        weights = [self.constant(array) for array in (kernel, bias) if array is not None]
        window = _window(kernel.shape[2:], strides, same, dilations)
        return self._on_planes("Conv", value, *weights, dilations=list(dilations), group=groups, **window)

    def pool(self, operator: str, value: str, size: Pair, strides: Pair, same: bool) -> str:
        return self._on_planes(operator, value, **_window(size, strides, same, (1, 1)))

    def global_pool(self, operator: str, value: str, keep_axes: bool) -> str:
        pooled = self._on_planes(operator, value)
        return pooled if keep_axes else self.add("Flatten", self._planes[pooled])

    def resize(self, value: str, shape: Sequence[int], coordinates: str) -> str:
        """Bilinear resizing to (height, width)."""
        how = {"mode": "linear", "coordinate_transformation_mode": coordinates}
        batch_and_channels = self.add("Shape", self._first(value), end=2)
        whole = self.add("Concat", batch_and_channels, self.integers(shape), axis=0)
        return self._on_planes("Resize", value, "", "", whole, **how)

    def pad(self, value: str, widths: ArrayLike) -> str:
        """Zeros before and after each axis. `widths` is (axes, 2)."""
        return self.add("Pad", value, self.integers(np.transpose(widths).ravel().tolist()))

    def reshape(self, value: str, shape: Sequence[int]) -> str:
        return self.add("Reshape", value, self.integers(shape))

    def crop(self, value: str, margins: Sequence[Pair]) -> str:
        """The map without so many rows, and then columns, at each end."""
        return self.sliced(value, [slice(None), *(slice(start, -end or None) for start, end in margins)])

    def sliced(self, value: str, cuts: Sequence[slice]) -> str:
        """`value[cuts]`."""
        steps = [cut.step or 1 for cut in cuts]
        starts = [
            (0 if step > 0 else -1) if c.start is None else c.start
            for c, step in zip(cuts, steps, strict=True)
        ]
        ends = [
            _END * np.sign(step) if c.stop is None else c.stop for c, step in zip(cuts, steps, strict=True)
        ]
        return self.add("Slice", value, *map(self.integers, (starts, ends, range(len(cuts)), steps)))

    def finish(self, outputs: Mapping[str, str]) -> onnx.ModelProto:
        """The network. `outputs` maps the user's name for each to its value, which is flattened."""
        ends = {self.add("Flatten", value): name for name, value in outputs.items()}
        model = onnx.load_from_string(self.serialise(dict.fromkeys(ends, ("batch", "values"))))
        graph = model.graph
        nodes = [onnx.NodeProto.FromString(n.SerializeToString()) for n in upstream(graph.node, ends, ())]
        used = {"input", *ends, *(name for node in nodes for name in reads(node))}
        names: dict[str, str] = {}
        for value, name in (ends | self._labels).items():
            while name in used and value in ends:
                name += "_"
            if name not in used and value in used and value != "input":
                names[value] = name
                used.add(name)
        for node in nodes:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
            node.name = ""
        for entry in (*graph.output, *graph.initializer):
            entry.name = names.get(entry.name, entry.name)
        for output in graph.output:
            output.type.tensor_type.ClearField("shape")
        del graph.node[:]
        graph.node.extend(nodes)
        return model

    def _first(self, value: str) -> str:
        return self._planes.get(value) or self.add("Transpose", value, perm=[0, 3, 1, 2])

    def _on_planes(self, operator: str, value: str, *operands: str, **attributes: Any) -> str:
        planes = self.add(operator, self._first(value), *operands, **attributes)
        result = self.add("Transpose", planes, perm=[0, 2, 3, 1])
        self._planes[result] = planes
        return result


def _window(size: Pair, strides: Pair, same: bool, dilations: Pair) -> dict[str, Any]:
    """The attributes of a sliding window. TensorFlow's "same" puts any odd pixel of padding at the end."""
    attributes = {"kernel_shape": list(size), "strides": list(strides)}
    if not same:
        return attributes
    if max(strides) > 1:  # then the padding depends on the map's size
        return attributes | {"auto_pad": "SAME_UPPER"}
    totals = [(side - 1) * dilation for side, dilation in zip(size, dilations, strict=True)]
    return attributes | {"pads": [total // 2 for total in totals] + [total - total // 2 for total in totals]}


@contextmanager
def converting(part: str, remedy: str) -> Iterator[None]:
    """Turn a `NotImplementedError` into a refusal that names this part of the network."""
    try:
        yield
    except NotImplementedError as error:
        raise InputError(f"its {part} has {error}, which 'import' does not convert. {remedy}") from None
