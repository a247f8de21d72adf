"""ONNX operators that slide a window, as dense matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lapproof.offline_verify.spec.cancellation import with_checkpoints
from lapproof.offline_verify.spec.formats import symbolic
from lapproof.offline_verify.spec.formats.affine import check_size
from lapproof.offline_verify.spec.formats.onnx_file import Tensor
from lapproof.offline_verify.spec.formats.onnx_shapes import Value, as_symbolic, stored
from lapproof.offline_verify.spec.formats.symbolic import SymbolicTensor
from lapproof.offline_verify.spec.network import Array


def _windows(
    image: Sequence[int],
    kernel: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> list[Tensor]:
    """For each axis, the place in the image of (output, kernel entry); it may lie in the padding."""
    rank, axes = len(image), []
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER") or (
        auto_pad != "NOTSET" and any(pads)
    ):
        raise ValueError(f"auto_pad {auto_pad!r} is unknown, or given together with pads")
    ends = np.reshape(pads or [0] * 2 * rank, (2, rank)).T.tolist()
    for size, taps, stride, dilation, (before, after) in zip(
        image, kernel, strides or [1] * rank, dilations or [1] * rank, ends, strict=True
    ):
        span = (taps - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            total = (-(-size // stride) - 1) * stride + span - size
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        if min(before, after) < 0 or span > size + before + after:
            raise ValueError("its padding is negative, or its window is larger than the image")
        outputs = (size + before + after - span) // stride + 1
        check_size(outputs * taps)
        axes.append(np.arange(outputs)[:, None] * stride + np.arange(taps) * dilation - before)
    return axes


def _matrix(
    shape: tuple[int, ...], kernels: Tensor, groups: int, **layout: Any
) -> tuple[Array, tuple[int, ...]]:
    """The matrix that convolves a tensor of `shape`, and the shape of the result."""
    (batch, channels, *image), (filters, depth, *kernel) = shape, kernels.shape
    if batch != 1 or channels != depth * groups or filters % groups:
        raise ValueError(f"kernels of shape {kernels.shape} do not fit one image of shape {shape}")
    axes = _windows(image, kernel, **layout)
    result = (1, filters, *map(len, axes))
    check_size(math.prod(result) * math.prod(shape))
    matrix = np.zeros((*result[1:], channels, *image))
    filter_index = np.arange(filters)[:, None, None]
    channel_index = filter_index // (filters // groups) * depth + np.arange(depth)[:, None]
    for tap in with_checkpoints(np.ndindex(*kernel)):
        places = [axis[:, entry] for axis, entry in zip(axes, tap, strict=True)]
        inside = [
            np.flatnonzero((place >= 0) & (place < size)) for place, size in zip(places, image, strict=True)
        ]
        outputs = [grid.ravel() for grid in np.meshgrid(*inside, indexing="ij")]
        inputs = [place[output] for place, output in zip(places, outputs, strict=True)]
        matrix[(filter_index, *outputs, channel_index, *inputs)] = kernels[(..., *tap, None)]
    return matrix.reshape(math.prod(result), math.prod(shape)), result


def _conv(
    x: Value,
    kernels: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **layout: Any,
) -> SymbolicTensor:
    if kernel_shape and tuple(kernel_shape) != kernels.shape[2:]:
        raise ValueError("kernel_shape is not the shape of its kernels")
    result = symbolic.transform(as_symbolic(x), *_matrix(x.shape, stored(kernels), group, **layout))
    if bias is None:
        return result
    by_channel = (-1,) + (1,) * (len(x.shape) - 2)
    return symbolic.add(result, as_symbolic(bias).moved(lambda array: array.reshape(by_channel)))


def _average_pool(
    x: Value, *, kernel_shape: Sequence[int], ceil_mode: int = 0, count_include_pad: int = 0, **layout: Any
) -> SymbolicTensor:
    if ceil_mode:
        raise ValueError("ceil_mode is not supported")
    check_size(x.shape[1] * math.prod(kernel_shape))
    matrix, shape = _matrix(x.shape, np.ones((x.shape[1], 1, *kernel_shape)), x.shape[1], **layout)
    counts = math.prod(kernel_shape) if count_include_pad else matrix.sum(axis=1).reshape(shape)
    return symbolic.divide(symbolic.transform(as_symbolic(x), matrix, shape), counts)


OPERATORS: dict[str, Callable[..., Value | list[Value]]] = {"AveragePool": _average_pool, "Conv": _conv}
