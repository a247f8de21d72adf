"""CROWN (Zhang et al., 2018): bounds by substituting linear relaxations back to the input."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lapproof.offline_verify.solver.layout import Layout, PaddedSpec
from lapproof.offline_verify.solver.relaxation import Ranges, dot, least, relax
from lapproof.offline_verify.spec.certificate import Table
from lapproof.offline_verify.spec.network import Array, Indices

_CACHE_DOUBLES = 1 << 14  # rows are substituted in blocks that stay in the processor's cache

# Given a layer and the ranges so far, tighten that layer's bounds in place.
Tighten = Callable[[int, Ranges], None]


def propagate(
    layout: Layout,
    box: tuple[Array, Array],
    known: tuple[Array, Array] | None = None,
    tighten: Tighten | None = None,
) -> Ranges:
    """Bound every hidden neuron for each box, a row each, starting from bounds that are already `known`."""
    shape = (len(box[0]), layout.hidden)
    lower, upper = (np.full(shape, -np.inf), np.full(shape, np.inf)) if known is None else map(np.copy, known)
    ranges = Ranges(*box, lower, upper, np.zeros(shape), np.zeros((shape[0], layout.layers[-1].size)))
    low, high = box
    packed: list[Array] = []
    for index, (layer, span) in enumerate(zip(layout.layers, layout.spans, strict=False)):
        slack = ranges.slack[:, span] = layout.slack(index, np.maximum(-low, high))
        middle = (low + high) / 2 @ layer.weight.T + layer.bias
        radius = (high - low) / 2 @ np.abs(layer.weight).T + slack
        low, high = lower[:, span], upper[:, span]
        np.maximum(low, middle - radius, out=low)
        np.minimum(high, middle + radius, out=high)
        if index:
            _substitute_layer(layout, index, ranges, packed)
            if tighten:
                tighten(index, ranges)
        packed.append(_pack(layout, index, ranges))
        low, high = layer.activate(low), layer.activate(high)
    ranges.output_slack[:] = layout.slack(len(layout.spans), np.maximum(-low, high))
    return ranges


def _pack(layout: Layout, index: int, ranges: Ranges) -> Array:
    """A layer's lines as functions of `weight @ h`: the lower one, and what the upper one adds to it."""
    layer, span = layout.layers[index], layout.spans[index]
    lines = relax(
        ranges.lower[:, span], ranges.upper[:, span], layer.leak, layer.smooth, ranges.slack[:, span]
    )
    steeper = lines.upper_slope - lines.lower_slope
    offset = lines.lower_offset + lines.lower_slope * layer.bias
    higher = lines.upper_offset - lines.lower_offset + steeper * layer.bias
    return np.stack([lines.lower_slope, steeper, offset, higher])


def _substitute_layer(layout: Layout, index: int, ranges: Ranges, packed: list[Array]) -> None:
    """Only neurons that may bend are worth the cost: the others' lines are exact already."""
    layer, span = layout.layers[index], layout.spans[index]
    lower, upper = ranges.lower[:, span], ranges.upper[:, span]
    boxes, neurons = np.nonzero(layout.bent(lower, upper, span))
    block = max(128, _CACHE_DOUBLES // max(each.weight.shape[1] for each in layout.layers))
    for start in range(0, len(boxes), block):
        box, neuron = boxes[start : start + block], neurons[start : start + block]
        bound = _substitute(layout, layer.weight[neuron], box if len(lower) > 1 else box[:1], ranges, packed)
        bias, slack = layer.bias[neuron], ranges.slack[box, span.start + neuron]
        lower[box, neuron] = np.maximum(lower[box, neuron], bias + bound[0] - slack)
        upper[box, neuron] = np.minimum(upper[box, neuron], bias - bound[1] + slack)


def _substitute(layout: Layout, weights: Array, box: Indices, ranges: Ranges, packed: list[Array]) -> Array:
    """Lower bounds of `weights @ h` and of its negative, where h is the last packed layer's output."""
    rows = np.stack([weights, -weights])
    total = np.zeros(rows.shape[:2])
    for index in reversed(range(len(packed))):
        slope, steeper, offset, higher = packed[index].take(box, axis=1)
        negative = np.minimum(rows, 0)
        total += dot(rows, offset) + dot(negative, higher)
        rows *= slope
        negative *= steeper
        rows += negative
        rows = (rows.reshape(2 * len(weights), -1) @ layout.layers[index].weight).reshape(2, len(weights), -1)
    return total + least(rows, ranges.box_lower[box], ranges.box_upper[box])


@dataclass(frozen=True, eq=False)
class Duals:
    """A row for each subproblem. Every value is a float32, which is how a certificate keeps it."""

    weights: Array  # at least 0, one for each row of the case
    slopes: Array  # of each neuron's lower line, from its leak to 1; NaN for the default
    multipliers: Array  # on each neuron's upper bound if positive, on its lower bound if negative

    @staticmethod
    def plain(weights: Array, hidden: int) -> Duals:
        shape = (len(weights), hidden)
        return Duals(
            weights.astype(np.float32), np.full(shape, np.nan, np.float32), np.zeros(shape, np.float32)
        )

    @staticmethod
    def stored(table: Table, goal: PaddedSpec) -> Duals:
        row, column = np.divmod(table.places(), table.width)
        hidden, weights = (table.width - goal.rows) // 2, np.zeros(goal.limits.shape, np.float32)
        duals = Duals.plain(weights, hidden)
        for part, start in (
            (duals.weights, 0),
            (duals.slopes, goal.rows),
            (duals.multipliers, goal.rows + hidden),
        ):
            mine = np.flatnonzero((column >= start) & (column < start + part.shape[1]))
            part[row[mine], column[mine] - start] = table.values[mine]
        duals.weights[:] = np.maximum(duals.weights, 0) / goal.scale
        return duals

    def table(self, goal: PaddedSpec) -> Table:
        multipliers = np.where(self.multipliers, self.multipliers, np.float32(np.nan))
        return Table.of(np.hstack([self.weights * goal.scale.astype(np.float32), self.slopes, multipliers]))

    def take(self, rows: Indices) -> Duals:
        return Duals(self.weights[rows], self.slopes[rows], self.multipliers[rows])

    def put(self, rows: Indices, other: Duals) -> None:
        self.weights[rows], self.slopes[rows] = other.weights, other.slopes
        self.multipliers[rows] = other.multipliers


@dataclass(frozen=True, eq=False)
class Bound:
    value: Array  # of the weighted sum of the rows' excess. Above 0, no point meets the case
    on_inputs: Array  # the linear function of x that it comes from
    on_neurons: Array  # the coefficient that reached each hidden neuron's output

    def take(self, rows: Indices) -> Bound:
        return Bound(self.value[rows], self.on_inputs[rows], self.on_neurons[rows])

    def put(self, rows: Indices, other: Bound) -> None:
        self.value[rows], self.on_inputs[rows] = other.value, other.on_inputs
        self.on_neurons[rows] = other.on_neurons


def evaluate(layout: Layout, goal: PaddedSpec, ranges: Ranges, duals: Duals) -> Bound:
    """Bound case k of `goal` over subproblem k, rounding included."""
    weights = duals.weights.astype(np.float64)
    rows = np.einsum("br,brm->bm", weights, goal.outputs)
    spread = np.einsum("br,brm->bm", weights, np.abs(goal.outputs))
    total = rows @ layout.layers[-1].bias - dot(spread, ranges.output_slack)
    total -= dot(weights, goal.limits + layout.roundoff * np.abs(goal.limits)) + 1e-240
    rows = rows @ layout.layers[-1].weight
    on_inputs, offset, on_neurons = _substitute_duals(layout, ranges, rows, duals)
    by_interval = _by_interval(layout, ranges, rows)
    if goal.inputs is not None:
        box, direct = (ranges.box_lower, ranges.box_upper), np.einsum("br,brd->bd", weights, goal.inputs)
        size = np.einsum("br,brd->bd", weights, np.abs(goal.inputs))
        total -= layout.roundoff * dot(size, np.maximum(-box[0], box[1]))
        on_inputs, by_interval = on_inputs + direct, by_interval + least(direct, *box)
    value = total + np.maximum(offset + least(on_inputs, ranges.box_lower, ranges.box_upper), by_interval)
    value[~np.isfinite(value)] = -np.inf
    # Splits that contradict each other leave nothing to bound.
    value[(ranges.lower - ranges.upper > ranges.slack * 1e-3).any(axis=1) & np.ones(len(value), np.bool_)] = (
        np.inf
    )
    return Bound(value, on_inputs, on_neurons)


def _substitute_duals(
    layout: Layout, ranges: Ranges, rows: Array, duals: Duals
) -> tuple[Array, Array, Array]:
    """From coefficients on the last hidden layer's outputs to ones on x, a constant, and those in between.

    Few neurons have a slope or a multiplier, so those are handled by index.
    """
    shape, hidden = (len(rows), layout.hidden), max(layout.hidden, 1)
    lines = relax(ranges.lower, ranges.upper, layout.leak, layout.smooth, ranges.slack)
    lower_slope = (
        lines.lower_slope if lines.lower_slope.shape == shape else np.repeat(lines.lower_slope, len(rows), 0)
    )
    chosen = np.flatnonzero(
        (ranges.lower < 0) & (ranges.upper > 0) & ~layout.smooth & (duals.slopes == duals.slopes)
    )
    lower_slope.put(chosen, np.clip(duals.slopes.take(chosen), layout.leak[chosen % hidden], 1))
    row, neuron = np.divmod(np.flatnonzero(duals.multipliers != 0), hidden)
    multiplier = duals.multipliers[row, neuron].astype(np.float64)
    lower, upper, slack = (
        np.broadcast_to(a, shape)[row, neuron] for a in (ranges.lower, ranges.upper, ranges.slack)
    )
    total = 0.0 - np.bincount(
        row, np.maximum(multiplier * (upper + slack), multiplier * (lower - slack)), len(rows)
    )
    on_neurons = np.empty(shape)
    for layer, span in reversed(list(zip(layout.layers, layout.spans, strict=False))):
        on_neurons[:, span] = rows
        positive, negative = np.maximum(rows, 0), np.minimum(rows, 0)
        total += dot(positive, lines.lower_offset[:, span]) + dot(negative, lines.upper_offset[:, span])
        positive *= lower_slope[:, span]
        negative *= lines.upper_slope[:, span]
        positive += negative
        positive += duals.multipliers[:, span]
        total += positive @ layer.bias
        rows = positive @ layer.weight
    return rows, total, on_neurons


def _by_interval(layout: Layout, ranges: Ranges, rows: Array) -> Array:
    """Networks trained for interval bounds can do better with them than with lines."""
    if not layout.spans:
        return least(rows, ranges.box_lower, ranges.box_upper)
    layer, span = layout.layers[-2], layout.spans[-1]
    return least(rows, layer.activate(ranges.lower[:, span]), layer.activate(ranges.upper[:, span]))
