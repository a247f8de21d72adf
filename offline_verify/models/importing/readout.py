"""Which of a network's outputs steers, and how it becomes v."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lapproof.errors import InputError
from lapproof.offline_verify.models.importing.options import ImportOptions
from lapproof.offline_verify.models.importing.trace import PREFIX, Trace
from lapproof.offline_verify.spec.network import TANH, Network

MIN_BINS = 3
_MOVERS = (
    "Cast",
    "Concat",
    "Dropout",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Unsqueeze",
)
UNBOUNDED = (-math.inf, math.inf)


@dataclass(frozen=True)
class Readout:
    """`v = (y - left) / (right - left)`, where y is one value of an output, or the number of its greatest."""

    name: str  # the user's name for it
    index: int | None  # None for bins
    left: float
    right: float

    def v(self, y: float) -> float:
        return (y - self.left) / (self.right - self.left)

    def of(self, outputs: NDArray[np.float64]) -> NDArray[np.float64]:
        """v for each row, which is the whole of this output for a frame."""
        y = outputs.argmax(axis=1) if self.index is None else outputs[:, self.index]
        return np.asarray((y - self.left) / (self.right - self.left))


def choose_readout(net: Trace, outputs: Sequence[str], options: ImportOptions) -> Readout:
    """The output that the options name, or else the first, and its range."""
    sizes = net.output_sizes(outputs)
    if not sizes:
        raise InputError("none of its outputs is a tensor that depends on the picture. Export it again")
    if options.output_name is not None and options.output_name not in sizes:
        raise InputError(f"has no output named {options.output_name!r}. Its outputs are {_listed(sizes)}")
    name, index = _locate(sizes, options.output_index or 0, options.output_name)
    operator = _producing_operator(net, PREFIX + name, index)
    if options.output_index is None and operator == "Softmax" and sizes[name] >= MIN_BINS:
        if options.output_range:
            raise InputError(f"{name!r} is a Softmax over bins, which have no range. Remove --output-range")
        return Readout(name, None, *(0.0, sizes[name] - 1.0)[:: options.output_sign])
    # A sigmoid that was read from -1 could never turn left.
    usual = (0.0, 1.0) if operator in ("Sigmoid", "HardSigmoid") else (-1.0, 1.0)
    return Readout(name, index, *(options.output_range or usual)[:: options.output_sign])


def choose_throttle(
    net: Trace, outputs: Sequence[str], number: int, steering: Readout, most_of_bins: float
) -> Readout:
    """The throttle: this value, counting on through all the outputs, or the bins that begin with it."""
    sizes = net.output_sizes(outputs)
    name, index = _locate(sizes, number, None)
    if name == steering.name and steering.index in (None, index):
        raise InputError(
            f"its value number {number} steers. Give --throttle-index another of {_listed(sizes)}"
        )
    if _producing_operator(net, PREFIX + name, index) == "Softmax" and sizes[name] >= MIN_BINS:
        return Readout(name, None, 0.0, sizes[name] / most_of_bins)  # as DonkeyCar's `linear_unbin`
    return Readout(name, index, 0.0, 1.0)


def _locate(sizes: dict[str, int], number: int, only: str | None) -> tuple[str, int]:
    """The output that holds a value, and the value's place in it."""
    index = number
    for name in sizes if only is None else [only]:
        if index < sizes[name]:
            return name, index
        index -= sizes[name]
    raise InputError(f"has no output number {number}, counting from 0. It has {_listed(sizes)}")


def _listed(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name!r} ({size})" for name, size in sizes.items())


def _producing_operator(net: Trace, name: str, index: int) -> str:
    """The operator that computed one value of a tensor, past those that only move it."""
    producers = {output: node for node in net.nodes for output in node.output}
    while name in producers:
        node = producers[name]
        if node.op_type not in _MOVERS:
            return str(node.op_type)
        for name in node.input if node.op_type == "Concat" else node.input[:1]:
            size = net.size(name) if name in net.shapes else 1
            if index < size:
                break
            index -= size
    return ""


def built_in_range(network: Network) -> tuple[float, float]:
    """The range in which a final Tanh, Sigmoid or Clip keeps the only output, whatever the weights are.

    Scaling, choosing and joining after that operator have been multiplied out, which is why this looks at
    the layers and not at the graph.
    """
    weight, offset = network.layers[-1].weight[0], float(network.layers[-1].bias[0])
    for layer in reversed(network.layers[:-1]):
        used = np.flatnonzero(weight)
        if len(used) == 1 and layer.curve[used[0]] == TANH:
            return offset - abs(float(weight[used[0]])), offset + abs(float(weight[used[0]]))
        if len(used) == 2 and not layer.negative_slope[used].any() and weight[used].sum() == 0:
            if not np.array_equal(*layer.weight[used]):
                break
            # A clip is the difference of two ReLUs that differ in their bias alone.
            far = offset + float(weight[used] @ layer.bias[used])
            return min(offset, far), max(offset, far)
        if layer.is_smooth[used].any() or (layer.negative_slope[used] != 1).any():
            break
        weight, offset = weight @ layer.weight, offset + float(weight @ layer.bias)  # neurons that only carry
    return UNBOUNDED
