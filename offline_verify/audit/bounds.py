"""The auditor's arithmetic: lower bounds of linear functions of a network's neurons over a box.

This is CROWN's back-substitution (Zhang et al., 2018), with the slopes of alpha-CROWN and the multipliers of
beta-CROWN read from a certificate. It is written apart from the search's bounds on purpose, so that a mistake
there is not made here too. Only the relaxations of tanh and ELU are the same formulas in both.

Every bound is rounded outwards. It is computed in float64 and then moved by a bound on its own rounding
error: a sum of n products, in any order, is off by at most about `n * 2**-53` times the sum of their sizes.
Every product formed here is a coefficient of some neuron times a number no larger than that neuron's
`magnitude`, and fewer than eight such sums are formed for each neuron. So it is enough to charge each
coefficient the neuron's `slack`, which also holds the network's own rounding (see `Layer`).

With `exact`, the same code runs on fractions and the slack is zero. Only the property's own numbers,
which were rounded when they were read, are then in `doubt`.
"""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lapproof.offline_verify.spec.cancellation import checkpoint
from lapproof.offline_verify.spec.network import ELU, TANH, Indices, Network, elu

Numbers = NDArray[Any]  # of float64, or of Fraction

UNDERFLOW = 1e-250  # more than all that gradual underflow can lose, while magnitudes stay below 1e60
MAX_PRODUCTS = 1e6  # of short fractions: some seconds


class Rejected(Exception):
    """A certificate's failure to prove the problem. It says nothing about whether the problem holds."""


def require(condition: object, complaint: str) -> None:
    """Raise `Rejected` unless the condition holds throughout. Phrase it so that NaN fails it."""
    if not np.all(condition):  # type: ignore[call-overload]
        raise Rejected(complaint)


@dataclass
class NeuronBounds:
    """Sound bounds for a batch of boxes, a row each. Neuron arrays include the output layer."""

    box_lower: Numbers
    box_upper: Numbers
    lower: Numbers
    upper: Numbers
    slack: Numbers

    def take(self, rows: Indices) -> NeuronBounds:
        return NeuronBounds(*(array[rows] for array in vars(self).values()))


class Bounder:
    """Sound bounds for one network, in float64 or, if `exact`, in fractions."""

    def __init__(self, network: Network, float32: bool, exact: bool = False, rows: int = 1) -> None:
        self.layers, self.float32, self.exact = network.layers, float32, exact
        self.weights = [self.number(layer.weight) for layer in self.layers]
        self.biases = [self.number(layer.bias) for layer in self.layers]
        self.negative_slopes = [self.number(layer.negative_slope) for layer in self.layers]
        self.spans = [
            slice(*ends) for ends in pairwise([0, *accumulate(layer.size for layer in self.layers)])
        ]
        self.hidden, self.total = self.spans[-1].start, self.spans[-1].stop
        terms = network.inputs + self.total + 4 * len(self.layers) + rows + 8
        self.roundoff = 0 if exact else 8 * terms * 2.0**-53
        self.work = 0.0

    def number(self, values: NDArray[Any]) -> Numbers:
        doubles = np.asarray(values, dtype=np.float64)
        return np.asarray(np.frompyfunc(Fraction, 1, 1)(doubles)) if self.exact else doubles

    def doubt(self, values: NDArray[Any]) -> Numbers:
        """How far a property's numbers may be from what was written: 0.5 is itself, and 0.3 was rounded."""
        if not self.exact:
            return np.asarray(self.roundoff * np.abs(values))
        rounded = np.frompyfunc(lambda value: Fraction(repr(value)) != value, 1, 1)(values)
        return np.asarray(self.number(np.abs(values)) * rounded / 2**53)

    def start(self, lower: Numbers, upper: Numbers) -> NeuronBounds:
        """The bounds of one box, before anything is known of its neurons."""
        far, zero = self.number(np.full((1, self.total), 1e100)), self.number(np.zeros((1, self.total)))
        lower, upper = (
            self.number(end) + out * self.doubt(end) if self.exact else end
            for end, out in ((lower, -1), (upper, 1))
        )
        return NeuronBounds(lower[None], upper[None], -far, far, zero)

    def activate(self, index: int, z: Numbers) -> Numbers:
        if self.layers[index].is_smooth.any():  # and so not exact
            return self.layers[index].activate(z)
        return np.asarray(np.maximum(z, self.negative_slopes[index] * z))

    def inputs_of(self, index: int, state: NeuronBounds) -> tuple[Numbers, Numbers]:
        if not index:
            return state.box_lower, state.box_upper
        span = self.spans[index - 1]
        return self.activate(index - 1, state.lower[:, span]), self.activate(index - 1, state.upper[:, span])

    def unstable(self, index: int, state: NeuronBounds) -> NDArray[np.bool_]:
        """The neurons of a layer that need a relaxation: unstable ReLUs, and every curve."""
        layer, span = self.layers[index], self.spans[index]
        return np.asarray(
            ((state.lower[:, span] < 0) & (state.upper[:, span] > 0) & (layer.negative_slope < 1))
            | layer.is_smooth
        )

    def refresh(self, index: int, state: NeuronBounds, lines: list[Numbers]) -> None:
        """Tighten one layer's bounds in place, given sound bounds and `lines` for the layers before it."""
        checkpoint()
        layer, span, weight = self.layers[index], self.spans[index], self.weights[index]
        low, high = self.inputs_of(index, state)
        if not self.exact:
            magnitude = (
                np.maximum(np.abs(low), np.abs(high)) @ layer.weight_magnitude.T + layer.bias_magnitude
            )
            unit = layer.roundings * (2.0**-53 + self.float32 * 2.0**-24)
            require((magnitude < (3e38 if self.float32 else 1e60)) & (unit < 0.5), "values could overflow")
            state.slack[:, span] = (unit / (1 - unit) + self.roundoff) * magnitude + UNDERFLOW
        middle = (low + high) / 2 @ weight.T + self.biases[index]
        radius = (high - low) / 2 @ np.abs(weight).T + state.slack[:, span]
        require(np.abs(middle) + np.abs(radius) < 1e61, "values could overflow")
        state.lower[:, span] = np.maximum(state.lower[:, span], middle - radius)
        state.upper[:, span] = np.minimum(state.upper[:, span], middle + radius)
        boxes, neurons = np.nonzero(self.unstable(index, state) & (index > 0))
        for start in range(0, len(boxes), 256):
            box, neuron = boxes[start : start + 256], neurons[start : start + 256]
            self.tighten(index, state, lines, np.r_[box, box], np.r_[2 * neuron, 2 * neuron + 1])

    def tighten(
        self,
        index: int,
        state: NeuronBounds,
        lines: list[Numbers],
        box: Indices,
        side: Indices,
        slopes: Numbers | None = None,
    ) -> None:
        """Bound one side of a neuron of this layer for each entry of `box`."""
        neuron, sign = side // 2, 1 - 2 * (side % 2)
        place = self.spans[index].start + neuron
        on_h = sign[:, None] * self.weights[index][neuron]
        bound = self.least(index, state, lines, box, on_h, slopes=slopes)
        bound = bound + sign * self.biases[index][neuron] - state.slack[box, place]
        low, high = sign > 0, sign < 0
        np.maximum.at(state.lower, (box[low], place[low]), bound[low])
        np.minimum.at(state.upper, (box[high], place[high]), -bound[high])

    def lines(self, index: int, state: NeuronBounds) -> Numbers:
        """A layer's linear relaxation: lower slope and offset, upper ones, and whether the first is free."""
        layer, span, negative_slope = self.layers[index], self.spans[index], self.negative_slopes[index]
        lower, upper, slack = state.lower[:, span], state.upper[:, span], state.slack[:, span]
        crossing = (lower < 0) & (upper > 0)
        width = np.where(crossing, upper - lower, 1)
        share = np.where(crossing, upper / width, self.number(upper > 0))
        chord = negative_slope + (1 - negative_slope) * share
        ramp = negative_slope + (1 - negative_slope) * np.minimum(
            np.maximum((32 * share - 15) / 2, 0), 1
        )  # any would be sound
        top = np.where(crossing, (negative_slope - chord) * lower, 0)
        lines = np.stack([ramp, 0 * top, chord, top, crossing & ~layer.is_smooth])
        if (layer.curve == ELU).any():
            slope = np.clip((elu(upper + 1e-6) - elu(lower - 1e-6)) / (np.abs(upper - lower) + 2e-6), 0, 1)
            turn = np.log(np.maximum(slope, 1e-300))  # where ELU, which is convex, has that slope
            z = np.stack([lower, upper, np.clip(turn, lower, upper)])
            rest = elu(z) - slope * z
            lines[:4] = np.where(
                layer.curve == ELU, [slope, rest.min(axis=0), slope, rest.max(axis=0)], lines[:4]
            )
        if (layer.curve == TANH).any():
            slope = np.clip(
                (np.tanh(upper + 1e-6) - np.tanh(lower - 1e-6)) / (np.abs(upper - lower) + 2e-6), 0, 1
            )
            turn = np.arctanh(np.minimum(np.sqrt(1 - slope), 1 - 2.0**-53))  # where tanh has that slope
            z = np.stack([lower, upper, np.clip(turn, lower, upper), np.clip(-turn, lower, upper)])
            rest = np.tanh(z) - slope * z
            lines[:4] = np.where(
                layer.curve == TANH, [slope, rest.min(axis=0), slope, rest.max(axis=0)], lines[:4]
            )
        lines[1] -= slack
        lines[3] += slack
        return np.asarray(lines)

    def least(
        self,
        index: int,
        state: NeuronBounds,
        lines: list[Numbers],
        box: Indices,
        on_h: Numbers,
        on_z: Numbers | None = None,
        on_x: Numbers | int = 0,
        slopes: Numbers | None = None,
    ) -> Numbers:
        """A lower bound of `on_h @ h + on_z @ z + on_x @ x`, where h is the input of layer `index`."""
        total = self.number(np.zeros(len(box)))
        for k in reversed(range(index)):
            checkpoint()
            span = self.spans[k]
            low_slope, low_offset, high_slope, high_offset, free = lines[k].take(box, axis=1)
            if slopes is not None:
                given = self.number(np.clip(np.nan_to_num(slopes[:, span]), self.layers[k].negative_slope, 1))
                low_slope = np.where((free != 0) & ~np.isnan(slopes[:, span]), given, low_slope)
            positive, negative = np.maximum(on_h, 0), np.minimum(on_h, 0)
            total = total + _dot(positive, low_offset) + _dot(negative, high_offset)
            rows = positive * low_slope + negative * high_slope
            if on_z is not None:
                rows = rows + on_z[:, span]
                total = total - _dot(np.abs(on_z[:, span]), state.slack[box, span])
            self.charge(rows, self.weights[k].shape[1])
            total, on_h = total + rows @ self.biases[k], rows @ self.weights[k]
        return self.sound(total + over_box(on_h + on_x, state.box_lower[box], state.box_upper[box]))

    def charge(self, rows: Numbers, columns: int) -> None:
        """Count exact work against its limit. Fractions grow with every layer, and could take hours."""
        if self.exact:
            self.work += columns * sum((1 + term.denominator.bit_length() / 500) ** 2 for term in rows.flat)
            require(self.work < MAX_PRODUCTS, "it is too large to be checked exactly")

    def sound(self, bound: Numbers) -> Numbers:
        """The bound less any underflow, or -inf if an overflow anywhere has left it infinite or NaN."""
        return bound if self.exact else np.where(np.isfinite(bound), bound - UNDERFLOW, -np.inf)


def over_box(rows: Numbers, lower: Numbers, upper: Numbers) -> Numbers:
    """The least value of each row's linear function over its box."""
    return _dot(np.maximum(rows, 0), lower) + _dot(np.minimum(rows, 0), upper)


def _dot(left: Numbers, right: Numbers) -> Numbers:
    return np.asarray(
        (left * right).sum(axis=1) if left.dtype == object else np.einsum("pn,pn->p", left, right)
    )
