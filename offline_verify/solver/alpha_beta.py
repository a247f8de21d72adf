"""Gradient ascent on the duals. It runs in float32 and proves nothing: `evaluate` judges its result."""

from __future__ import annotations

import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lapproof.offline_verify.solver.crown import Duals
from lapproof.offline_verify.solver.layout import Layout, PaddedSpec
from lapproof.offline_verify.solver.relaxation import Ranges, dot, relax
from lapproof.offline_verify.spec.network import Array

Single = Array  # of float32
Sides = NDArray[np.int8]  # +1 where a split keeps a neuron at or above a point, -1 at or below, else 0

_MOMENTUM = 0.6


@dataclass(frozen=True)
class Schedule:
    steps: int
    rate: float  # the first step, as a share of a slope's range
    last_rate: float
    to_zero: bool = True  # the aim is a bound above 0, so steps shrink as it comes near


def ascend(
    layout: Layout,
    goal: PaddedSpec,
    ranges: Ranges,
    start: Duals,
    sides: Sides,
    schedule: Schedule,
    deadline: float = np.inf,
) -> tuple[Duals, Array]:
    """Better duals, and for each subproblem a point that is near the relaxation's worst."""
    relaxed = _Relaxed(layout, goal, ranges, sides)
    weights, free = start.weights.copy(), relaxed.pack(start)
    best, best_weights, best_free = np.full(len(free), -np.inf, np.float32), weights.copy(), free.copy()
    point = np.zeros((len(free), layout.inputs), np.float32)
    neuron_steps, row_steps = _Direction(free), _Direction(weights)
    for step in range(schedule.steps + 1):
        value, corner = relaxed.backward(weights, free)
        better = np.flatnonzero(value > best)
        best[better], best_weights[better], best_free[better] = value[better], weights[better], free[better]
        point += max(0.25, 1 / (step + 1)) * (corner - point)
        if step == schedule.steps or time.monotonic() > deadline or (schedule.to_zero and best.min() > 0):
            break
        if step == 0:
            scale = relaxed.step_scale()
        z, excess = relaxed.forward(corner)
        rate = schedule.rate * (schedule.last_rate / schedule.rate) ** (step / schedule.steps)
        free += np.float32(rate) * scale * neuron_steps.towards(z)
        np.minimum(np.maximum(free, relaxed.least, out=free), relaxed.most, out=free)
        if goal.rows > 1:
            pull = (excess - dot(weights, excess)[:, None]) * goal.real
            pace = np.minimum(rate / 2, 4 * np.abs(best) / (np.abs(pull).sum(axis=1) + 1e-30))
            weights = np.maximum(weights + pace[:, None] * row_steps.towards(pull, True), 0).astype(
                np.float32
            )
            weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-30)
    x = (ranges.box_lower + ranges.box_upper) / 2 + point * (ranges.box_upper - ranges.box_lower) / 2
    return relaxed.unpack(best_weights, best_free), np.clip(x, ranges.box_lower, ranges.box_upper)


class _Direction:
    """The gradient's running mean over its running size: Adam, with one decay for both."""

    def __init__(self, like: Single) -> None:
        self.mean, self.size = np.zeros_like(like), np.full_like(like, 1e-30)

    def towards(self, gradient: Single, together: bool = False) -> Single:
        self.mean *= _MOMENTUM
        self.mean += gradient
        self.size *= _MOMENTUM
        self.size += np.abs(gradient)
        return self.mean / (self.size.max(axis=1, keepdims=True) if together else self.size)


class _Relaxed:
    """The relaxed network of each subproblem. A neuron's one free value is its multiplier or its slope."""

    def __init__(self, layout: Layout, goal: PaddedSpec, ranges: Ranges, sides: Sides) -> None:
        def single(array: Array) -> Single:
            return array.astype(np.float32)

        lower, upper = single(ranges.lower), single(ranges.upper)
        lines = relax(lower, upper, single(layout.leak), layout.smooth)
        self.spans, self.split = layout.spans, sides != 0
        self.sloped = layout.bent(ranges.lower, ranges.upper) & ~layout.smooth & ~self.split
        self.lower_slope, self.upper_slope = lines.lower_slope, lines.upper_slope
        self.lower_offset, self.upper_offset = lines.lower_offset, lines.upper_offset
        self.fixed_gain = self.lower_slope * ~self.sloped - self.upper_slope  # of lower slope over upper
        # A multiplier pulls towards the bound that a split has set. A tanh may have been split from both
        # sides.
        self.two_sided, self.lower, self.upper = self.split & layout.smooth, lower, upper
        self.anchor = np.where(sides > 0, lower, upper) * self.split
        self.least = single(
            np.where(self.sloped, layout.leak, np.where((sides > 0) | self.two_sided, -np.inf, 0))
        )
        self.most = single(np.where(self.sloped, 1, np.where((sides < 0) | self.two_sided, np.inf, 0)))
        self.weights = [single(layer.weight) for layer in layout.layers[:-1]]
        self.biases = [single(layer.bias) for layer in layout.layers[:-1]]
        self.middle = single((ranges.box_lower + ranges.box_upper) / 2)
        self.radius = single((ranges.box_upper - ranges.box_lower) / 2)
        last = layout.layers[-1]
        self.rows = single(goal.outputs.reshape(-1, last.size) @ last.weight).reshape(*goal.limits.shape, -1)
        self.offsets = single(goal.outputs @ last.bias - goal.limits)
        self.direct = None if goal.inputs is None else single(goal.inputs)
        self.on_neurons, self.slope, self.offset, self.z = np.zeros((4, *sides.shape), np.float32)

    def pack(self, duals: Duals) -> Single:
        slopes = np.where(np.isnan(duals.slopes), self.lower_slope, duals.slopes)
        return np.asarray(np.clip(np.where(self.sloped, slopes, duals.multipliers), self.least, self.most))

    def unpack(self, weights: Single, free: Single) -> Duals:
        return Duals(weights, np.where(self.sloped, free, np.float32(np.nan)), free * self.split)

    def step_scale(self) -> Single:
        """Slopes run from 0 to 1. Multipliers are of the size of the coefficients in their layer."""
        scale = self.sloped.astype(np.float32)
        for span in self.spans:
            size = np.abs(self.on_neurons[:, span])
            scale[:, span] += self.split[:, span] * (size + size.mean(axis=1, keepdims=True))
        return np.asarray(scale)

    def backward(self, weights: Single, free: Single) -> tuple[Single, Single]:
        """The bound, and the corner of the box, in units of its radius, at which it is reached."""
        rows, total = np.einsum("br,brn->bn", weights, self.rows), dot(weights, self.offsets)
        # Selecting by arithmetic: np.where is several times slower on masks that follow no pattern.
        gain, multipliers = self.fixed_gain + free * self.sloped, free * self.split
        if self.two_sided.any():
            bound = np.where(
                free > 0, self.upper, np.where(free < 0, self.lower, np.clip(self.z, self.lower, self.upper))
            )
            self.anchor = np.where(self.two_sided, bound, self.anchor)
        for span, weight, bias in zip(self.spans[::-1], self.weights[::-1], self.biases[::-1], strict=True):
            self.on_neurons[:, span] = rows
            slope = self.slope[:, span] = self.upper_slope[:, span] + gain[:, span] * (rows > 0)
            rows = rows * slope + multipliers[:, span]
            total += rows @ bias
            rows = rows @ weight
        if self.direct is not None:
            rows += np.einsum("br,brd->bd", weights, self.direct)
        self.offset = self.upper_offset + (self.lower_offset - self.upper_offset) * (self.on_neurons > 0)
        total += dot(self.on_neurons, self.offset) - dot(multipliers, self.anchor)
        total += dot(rows, self.middle) - dot(np.abs(rows), self.radius)
        return total, np.copysign(np.float32(1), -rows)

    def forward(self, corner: Single) -> tuple[Single, Single]:
        """Run the corner along the lines just used. That gives the gradient in free values and weights."""
        x = h = self.middle + corner * self.radius
        for span, weight, bias in zip(self.spans, self.weights, self.biases, strict=True):
            z = self.z[:, span] = h @ weight.T + bias
            h = z * self.slope[:, span] + self.offset[:, span]
        excess = np.einsum("brn,bn->br", self.rows, h) + self.offsets
        if self.direct is not None:
            excess += np.einsum("brd,bd->br", self.direct, x)
        return (self.z - self.anchor) * (self.split | (self.on_neurons > 0)), excess
