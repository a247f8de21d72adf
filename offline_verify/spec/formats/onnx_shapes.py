"""ONNX operators that only move entries about. Each works on constants and on symbolic tensors alike.

Here and in the other operator tables, inputs are positional arguments and attributes are keywords, so an
attribute that a function does not name is refused. Many attributes became inputs in later opsets.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lapproof.offline_verify.spec.formats import symbolic
from lapproof.offline_verify.spec.formats.affine import check_size
from lapproof.offline_verify.spec.formats.onnx_file import DTYPES, FLOATS, Tensor
from lapproof.offline_verify.spec.formats.symbolic import SymbolicTensor

Value = SymbolicTensor | Tensor
Integers = Value | Sequence[int]


def as_symbolic(value: Value) -> SymbolicTensor:
    if isinstance(value, SymbolicTensor):
        return value
    if value.dtype.kind != "f":
        raise ValueError("it is supported on floats only")
    return symbolic.constant(value)


def stored(value: SymbolicTensor | ArrayLike) -> Tensor:
    """The value of an operand that has to be a constant."""
    if isinstance(value, SymbolicTensor):
        raise ValueError("an operand that must be a stored constant is computed")
    return np.asarray(value)


def integers(value: Integers) -> list[int]:
    return [int(entry) for entry in stored(value).ravel()]


def move(value: Value, how: Callable[[Tensor], ArrayLike]) -> Value:
    """The value with its entries rearranged by `how`, whether it is a constant or symbolic."""
    return value.moved(how) if isinstance(value, SymbolicTensor) else np.asarray(how(value))


def _constant(**given: Any) -> Tensor:
    ((name, value),) = given.items()
    if name not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise ValueError(f"{name} is not supported")
    return np.asarray(value, {"value_float": np.float32, "value_ints": np.int64}.get(name))


def _constant_of_shape(shape: Value, *, value: Tensor | None = None) -> Value:
    return _expand(np.zeros((), np.float32) if value is None else value.reshape(()), shape)


def _dropout(x: Value, ratio: object = None, training: Value | None = None, *, seed: int = 0) -> Value:
    if training is not None and stored(training).any():
        raise ValueError("it is in training mode")
    return x


def _cast(x: Value, *, to: int, saturate: int = 1) -> Value:
    if to not in (FLOATS if isinstance(x, SymbolicTensor) else DTYPES):
        raise ValueError("only casts to float32 and float64 are supported")
    return symbolic.scale(x, 1.0) if isinstance(x, SymbolicTensor) else x.astype(DTYPES[to])  # one rounding


def _shape(x: Value, *, start: int = 0, end: int | None = None) -> Tensor:
    return np.array(x.shape[start:end], np.int64)


def _reshape(x: Value, shape: Integers, *, allowzero: int = 0) -> Value:
    sizes = [size if size or allowzero else x.shape[axis] for axis, size in enumerate(integers(shape))]
    return move(x, lambda array: array.reshape(sizes))


def _flatten(x: Value, *, axis: int = 1) -> Value:
    return move(x, lambda array: array.reshape(math.prod(x.shape[:axis]), -1))


def _transpose(x: Value, *, perm: list[int] | None = None) -> Value:
    return move(x, lambda array: array.transpose(perm))


def _squeeze(x: Value, axes: Integers = ()) -> Value:
    return move(x, lambda array: array.squeeze(tuple(integers(axes)) or None))


def _unsqueeze(x: Value, axes: Integers) -> Value:
    return move(x, lambda array: np.expand_dims(array, integers(axes)))


def _expand(x: Value, shape: Value) -> Value:
    full = np.broadcast_shapes(x.shape, tuple(integers(shape)))
    check_size(math.prod(full))
    return move(x, lambda array: np.broadcast_to(array, full))


def _gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    check_size(math.prod(x.shape) // x.shape[axis] * stored(indices).size)
    return move(x, lambda array: array.take(stored(indices), axis))


def _slice(
    x: Value, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Integers | None = None
) -> Value:
    count = len(integers(starts))
    places = range(count) if axes is None else integers(axes)
    strides = [1] * count if steps is None else integers(steps)
    cuts = [slice(None)] * len(x.shape)
    for axis, start, end, step in zip(places, integers(starts), integers(ends), strides, strict=True):
        if step < 0 and end >= 2**31 - 1:
            raise ValueError("runtimes disagree on a backward slice to the largest integer")
        cuts[axis] = slice(max(start, -x.shape[axis]), end, step)
    return move(x, lambda array: array[tuple(cuts)])


def _split(x: Value, split: Integers = (), *, axis: int = 0, num_outputs: int) -> list[Value]:
    sizes = integers(split) or [-(-x.shape[axis] // num_outputs)] * num_outputs
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [_slice(x, [start], [end], [axis]) for start, end in edges]


def _concat(*parts: Value, axis: int) -> Value:
    check_size(sum(math.prod(part.shape) for part in parts))
    if not any(isinstance(part, SymbolicTensor) for part in parts):
        return np.concatenate([stored(part) for part in parts], axis)
    return symbolic.concatenate([as_symbolic(part) for part in parts if math.prod(part.shape)], axis)


def _pad(x: Value, pads: Integers, value: Value | float = 0.0, *, mode: str = "constant") -> Value:
    if mode != "constant":
        raise ValueError(f"the mode {mode!r} is not supported")
    widths = np.reshape(integers(pads), (2, len(x.shape))).T
    check_size(math.prod(size + int(sum(width)) for size, width in zip(x.shape, widths, strict=True)))
    both = _concat(as_symbolic(x).moved(np.ravel), stored(value).reshape(1), axis=0)
    places = np.pad(np.arange(math.prod(x.shape)).reshape(x.shape), widths, constant_values=-1)
    return move(both, lambda array: array[places])


OPERATORS: dict[str, Callable[..., Value | list[Value]]] = {
    "Cast": _cast,
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Dropout": _dropout,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "Identity": lambda x: x,
    "Pad": _pad,
    "Reshape": _reshape,
    "Shape": _shape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
