"""ONNX operators in torch. Each takes the node's attributes, then its inputs, with None for one left out."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

Attributes = Mapping[str, Any]  # the node's own, and "opset"
Operator = Callable[..., Any]

_INTEGERS = (TensorProto.INT32, TensorProto.INT64)


def _plain(function: Callable[..., Tensor]) -> Operator:
    return lambda given, *inputs: function(*inputs)


def _listed(given: Attributes, name: str, tensor: Tensor | None) -> list[int]:
    """What older opsets have as an attribute, and newer ones as an input."""
    return list(given.get(name, ())) if tensor is None else tensor.reshape(-1).tolist()


def _padding(given: Attributes, x: Tensor, kernel: Sequence[int]) -> tuple[list[int], list[int]]:
    """The padding before and after each axis of the picture."""
    sides, mode = len(kernel), given.get("auto_pad", b"NOTSET")
    if not mode.startswith(b"SAME"):
        pads = list(given.get("pads", [0] * 2 * sides))
        return pads[:sides], pads[sides:]
    strides, dilations = given.get("strides", [1] * sides), given.get("dilations", [1] * sides)
    totals = [
        max((math.ceil(size / stride) - 1) * stride + (width - 1) * dilation + 1 - size, 0)
        for size, width, stride, dilation in zip(x.shape[2:], kernel, strides, dilations, strict=True)
    ]
    small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (small, large) if mode == b"SAME_UPPER" else (large, small)


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], **how: Any) -> Tensor:
    return functional.pad(x, [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair], **how)


def _convolve(given: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    before, after = _padding(given, x, weight.shape[2:])
    if before != after:
        x, before = _padded(x, before, after), [0] * len(before)
    convolve = getattr(functional, f"conv{len(before)}d")
    strides, dilations = given.get("strides", 1), given.get("dilations", 1)
    result: Tensor = convolve(x, weight, bias, strides, before, dilations, given.get("group", 1))
    return result


def _max_pool(given: Attributes, x: Tensor) -> Tensor:
    kernel = given["kernel_shape"]
    before, after = _padding(given, x, kernel)
    if before != after:
        x, before = _padded(x, before, after, value=-math.inf), [0] * len(before)
    pool = getattr(functional, f"max_pool{len(kernel)}d")
    strides, dilations = given.get("strides", 1), given.get("dilations", 1)
    result: Tensor = pool(x, kernel, strides, before, dilations, ceil_mode=bool(given.get("ceil_mode")))
    return result


def _average_pool(given: Attributes, x: Tensor) -> Tensor:
    kernel = given["kernel_shape"]
    before, after = _padding(given, x, kernel)

    def pool(values: Tensor) -> Tensor:
        pooled: Tensor = getattr(functional, f"avg_pool{len(kernel)}d")(
            _padded(values, before, after), kernel, given.get("strides", 1), 0, bool(given.get("ceil_mode"))
        )
        return pooled

    return pool(x) if given.get("count_include_pad") else pool(x) / pool(torch.ones_like(x[:, :1]))


def _gemm(given: Attributes, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    product = (a.T if given.get("transA") else a) @ (b.T if given.get("transB") else b)
    return float(given.get("alpha", 1)) * product + (0 if c is None else float(given.get("beta", 1)) * c)


def _normalise(given: Attributes, x: Tensor, *statistics: Tensor) -> Tensor:
    scale, bias, centre, variance = (values.reshape(-1, *[1] * (x.dim() - 2)) for values in statistics)
    return (x - centre) * (scale / torch.sqrt(variance + float(given.get("epsilon", 1e-5)))) + bias


def _clip(given: Attributes, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    least = given.get("min", -math.inf) if low is None else low.item()
    return x.clamp(least, given.get("max", math.inf) if high is None else high.item())


def _softmax(function: Callable[[Tensor, int], Tensor]) -> Operator:
    def run(given: Attributes, x: Tensor) -> Tensor:
        if given["opset"] >= 13:
            return function(x, given.get("axis", -1))
        return function(x.flatten(given.get("axis", 1)), -1).reshape(x.shape)

    return run


def _arg_max(given: Attributes, x: Tensor) -> Tensor:
    """The index itself, with the gradient of the expected index: a choice among bins has none of its own."""
    axis = given.get("axis", 0)
    scores = x.movedim(axis, -1)
    expected = scores.softmax(-1) @ torch.arange(scores.shape[-1], dtype=x.dtype, device=x.device)
    index = scores.argmax(-1) + (expected - expected.detach())
    return index.unsqueeze(axis) if given.get("keepdims", 1) else index


def _reduce(function: Callable[..., Tensor]) -> Operator:
    def run(given: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
        chosen = _listed(given, "axes", axes) or list(range(x.dim()))
        return function(x, chosen, keepdim=bool(given.get("keepdims", 1)))

    return run


def mean(x: Tensor, axes: Sequence[int], keepdim: bool = False) -> Tensor:
    """The mean, by a sum: its gradient is a view, and `torch.mean`'s a new map in the slower layout."""
    return x.sum(list(axes), keepdim=keepdim) / math.prod(x.shape[axis] for axis in axes)


def _global(function: Callable[..., Tensor]) -> Operator:
    return lambda given, x: function(x, list(range(2, x.dim())), keepdim=True)


def _reshape(given: Attributes, x: Tensor, shape: Tensor) -> Tensor:
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape.tolist())])


def _squeeze(given: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = {axis % x.dim() for axis in _listed(given, "axes", axes)}
    return x.reshape([n for axis, n in enumerate(x.shape) if not (axis in chosen if chosen else n == 1)])


def _unsqueeze(given: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = _listed(given, "axes", axes)
    return reduce(Tensor.unsqueeze, sorted(axis % (x.dim() + len(chosen)) for axis in chosen), x)


def _gather(given: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    return x[(slice(None),) * (given.get("axis", 0) % x.dim()) + (indices.long(),)]


def _slice(given: Attributes, x: Tensor, *inputs: Tensor | None) -> Tensor:
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = map(_listed, [given] * 4, names, [*inputs, *[None] * 4])
    for place, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis = axes[place] if axes else place
        kept = np.arange(x.shape[axis])[start : end : steps[place] if steps else 1]
        x = x.index_select(axis, torch.tensor(kept.tolist(), dtype=torch.long, device=x.device))
    return x


def _split(given: Attributes, x: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
    axis = given.get("axis", 0)
    return torch.split(x, _listed(given, "split", sizes) or math.ceil(x.shape[axis] / given["outputs"]), axis)


def _pad(given: Attributes, x: Tensor, pads: Tensor | None = None, *rest: Tensor | None) -> Tensor:
    value, axes, *_ = (*rest, None, None)
    listed = _listed(given, "pads", pads)
    before, after = [0] * x.dim(), [0] * x.dim()
    for place, axis in enumerate(_listed(given, "axes", axes) or range(x.dim())):
        before[axis], after[axis] = listed[place], listed[place + len(listed) // 2]
    mode = given.get("mode", b"constant").decode()
    if mode == "constant":
        return _padded(x, before, after, value=given.get("value", 0.0) if value is None else value.item())
    for axis, size in enumerate(x.shape):
        taken = np.pad(np.arange(size), (before[axis], after[axis]), mode)
        x = x.index_select(axis, torch.from_numpy(taken).to(x.device))
    return x


def _cast(given: Attributes, x: Tensor) -> Tensor:
    """A cast to int64, bool or float32. Pixels become floats too, since they need a gradient."""
    return (
        x.long() if given["to"] in _INTEGERS else x.bool() if given["to"] == TensorProto.BOOL else x.float()
    )


def _along(given: Attributes, x: Tensor, values: Tensor) -> Tensor:
    """A scale or a zero point, of the whole tensor or of each channel, in a shape that broadcasts."""
    if values.numel() == 1:
        return values.float().reshape(())
    return values.float().reshape(-1, *[1] * (x.dim() - 1 - given.get("axis", 1) % x.dim()))


def _quantise(given: Attributes, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    """The integers, as floats, with the gradient that they had before rounding (straight-through)."""
    zero = scale.new_zeros((), dtype=torch.uint8) if zero is None else zero
    limits, steps = torch.iinfo(zero.dtype), x / _along(given, x, scale)
    rounded = steps.detach().round() + (steps - steps.detach())
    return (rounded + _along(given, x, zero)).clamp(limits.min, limits.max)


def _dequantise(given: Attributes, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    return (x if zero is None else x - _along(given, x, zero)) * _along(given, x, scale)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


_NAMED_ALIKE = "Abs Add Atan Erf Exp Log MatMul Mul Neg Pow Reciprocal Relu Sigmoid Sqrt Sub Tanh Where"

OPERATORS: dict[str, Any] = {
    "ArgMax": _arg_max,
    "AveragePool": _average_pool,
    "BatchNormalization": _normalise,
    "Cast": _cast,
    "Clip": _clip,
    "Concat": lambda given, *parts: torch.cat(parts, given["axis"]),
    "Conv": _convolve,
    "DequantizeLinear": _dequantise,
    "Div": _plain(_divide),
    "Dropout": lambda given, x, *unused: x,
    "Elu": lambda given, x: functional.elu(x, given.get("alpha", 1.0)),
    "Expand": lambda given, x, shape: x * x.new_ones(shape.tolist()),
    "Flatten": lambda given, x: x.reshape(math.prod(x.shape[: given.get("axis", 1)]), -1),
    "Gather": _gather,
    "Gelu": lambda given, x: functional.gelu(x, approximate=given.get("approximate", b"none").decode()),
    "Gemm": _gemm,
    "GlobalAveragePool": _global(mean),
    "GlobalMaxPool": _global(torch.amax),
    "HardSigmoid": lambda given, x: (given.get("alpha", 0.2) * x + given.get("beta", 0.5)).clamp(0, 1),
    "HardSwish": _plain(functional.hardswish),
    "Identity": lambda given, x: x,
    "LeakyRelu": lambda given, x: functional.leaky_relu(x, given.get("alpha", 0.01)),
    "LogSoftmax": _softmax(torch.log_softmax),
    "Max": lambda given, *parts: reduce(torch.maximum, parts),
    "MaxPool": _max_pool,
    "Min": lambda given, *parts: reduce(torch.minimum, parts),
    "Pad": _pad,
    "PRelu": lambda given, x, slope: torch.where(x < 0, slope * x, x),
    "QuantizeLinear": _quantise,
    "ReduceMax": _reduce(torch.amax),
    "ReduceMean": _reduce(mean),
    "ReduceSum": _reduce(torch.sum),
    "Reshape": _reshape,
    "Selu": _plain(functional.selu),
    "Shape": lambda given, x: torch.tensor(x.shape[given.get("start") : given.get("end")], device=x.device),
    "Slice": _slice,
    "Softmax": _softmax(torch.softmax),
    "Softplus": _plain(functional.softplus),
    "Split": _split,
    "Squeeze": _squeeze,
    "Sum": lambda given, *parts: reduce(torch.add, parts),
    "Transpose": lambda given, x: x.permute(given.get("perm", list(range(x.dim()))[::-1])),
    "Unsqueeze": _unsqueeze,
}
OPERATORS |= {name: _plain(getattr(torch, name.lower())) for name in _NAMED_ALIKE.split()}
