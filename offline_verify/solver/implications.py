"""What one neuron's sign says about the others' bounds.

Trained neurons are strongly correlated, so fixing one narrows many. Each implication is worked out once,
over the whole box, and then costs a subproblem only a maximum and a minimum.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from lapproof.offline_verify.solver.layout import Layout
from lapproof.offline_verify.solver.relaxation import Ranges, least, relax
from lapproof.offline_verify.spec.certificate import LEAF, Lemmas, Table, Tree
from lapproof.offline_verify.spec.network import Array, Indices

_BUDGET_NS = 4_000_000  # for the implications of one side; in a large network only the likeliest are tried
_MIN_GAIN = 0.02  # of a neuron's width. Smaller gains are not worth their cost in audits and replays


class Implications:
    def __init__(self, layout: Layout, root: Ranges) -> None:
        self.layout, self.root = layout, root
        self._multipliers: dict[int, Array] = {}
        self._row = np.zeros(2 * layout.hidden + 1, np.intp)  # row 0 says nothing
        self._lower, self._upper = root.lower, root.upper

    def apply(self, sides: Indices, lower: Array, upper: Array) -> None:
        """Tighten each subproblem in place, given the side that its split has just set to 0, or -1."""
        self._complete(sides)
        np.maximum(lower, self._lower[self._row[sides]], out=lower)
        np.minimum(upper, self._upper[self._row[sides]], out=upper)

    @property
    def count(self) -> int:
        return len(self._lower) - 1

    def snapshot(self) -> Implications:
        """For a worker: the bounds learnt so far. Its `lemmas` are only those that it learns itself."""
        copy = Implications(self.layout, self.root)
        copy._row, copy._lower, copy._upper = self._row.copy(), self._lower, self._upper
        return copy

    def merge(self, other: Lemmas) -> bool:
        """Add what a worker has learnt. False, with nothing added, if it differs for a side known here.

        That takes a processor which rounds differently. A proof has room for one version only.
        """
        known, theirs = self._row[other.sides] > 0, other.table.dense()
        for side, multipliers in zip(other.sides[known].tolist(), theirs[known], strict=True):
            if not np.array_equal(self._multipliers[side], multipliers, equal_nan=True):
                return False
        if not known.all():
            self._learn(other.sides[~known], theirs[~known], 0.0)
        return True

    def adopt(self, stored: Lemmas) -> None:
        """Take the multipliers of an earlier proof. The bounds are worked out for this network and box."""
        self._learn(stored.sides, np.maximum(stored.table.dense(), 0), 0.0)

    def prepare(self, tree: Tree) -> None:
        """Learn what every split of a tree implies, so that all who walk it have the same bounds."""
        neurons = tree.variable[(tree.variable != LEAF) & (tree.point == 0)]
        self._complete(np.r_[2 * neurons, 2 * neurons + 1])

    def _complete(self, sides: Indices) -> None:
        for side in sorted(set(sides[(self._row[sides] == 0) & (sides >= 0)].tolist())):
            self._learn(np.array([side]), self._propose(side)[None], _MIN_GAIN)

    def lemmas(self) -> Lemmas:
        rows = np.reshape(list(self._multipliers.values()), (len(self._multipliers), 2 * self.layout.hidden))
        return Lemmas(np.array(list(self._multipliers), np.intp), Table.of(rows))

    def _learn(self, sides: Indices, multipliers: Array, least_gain: float) -> None:
        bounds = np.full(multipliers.shape, -np.inf)
        given, wanted = np.nonzero(multipliers > 0)
        bounds[given, wanted] = self._bound(sides[given], wanted, multipliers[given, wanted])
        before = np.stack([self.root.lower[0], -self.root.upper[0]], axis=1).ravel()
        useful = bounds > before + least_gain * np.repeat(self.root.upper[0] - self.root.lower[0], 2)
        self._multipliers.update(zip(sides.tolist(), np.where(useful, multipliers, np.nan), strict=True))
        rows = len(self._lower) + np.arange(len(sides))
        bounds[~useful] = -np.inf
        self._lower, self._upper = (
            np.vstack([self._lower, bounds[:, 0::2]]),
            np.vstack([self._upper, -bounds[:, 1::2]]),
        )
        self._row[sides] = rows  # last: a worker keeps this object when its task is interrupted

    def _bound(self, given: Indices, wanted: Indices, multipliers: Array) -> Array:
        """The least of `wanted - multiplier * given`, each side standing for z or -z."""
        layout, root = self.layout, self.root
        bounds = np.empty(len(given))
        depth = np.searchsorted([span.stop for span in layout.spans], np.maximum(given, wanted) // 2, "right")
        for index, span in enumerate(layout.spans):
            found = np.flatnonzero(depth == index)
            for rows in (found[start : start + 256] for start in range(0, len(found), 256)):
                on_z = np.zeros((len(rows), span.stop))
                on_z[np.arange(len(rows)), wanted[rows] // 2] = 1 - 2 * (wanted[rows] % 2)
                on_z[np.arange(len(rows)), given[rows] // 2] -= multipliers[rows] * (
                    1 - 2 * (given[rows] % 2)
                )
                bounds[rows] = _least_sum(layout, root, index, on_z)
        return np.where(np.isfinite(bounds), bounds, -np.inf)

    @cached_property
    def _zonotope(self) -> tuple[Array, Array]:
        """Each neuron as a centre plus generators times numbers from -1 to 1. It only guides the choice."""
        root, layout = self.root, self.layout
        lines = relax(root.lower, root.upper, layout.leak, layout.smooth)
        slope, half_gap = lines.upper_slope[0], (lines.upper_offset - lines.lower_offset)[0] / 2
        shift = lines.lower_offset[0] + half_gap
        centre, generators = (
            (root.box_lower + root.box_upper)[0] / 2,
            np.diag((root.box_upper - root.box_lower)[0] / 2),
        )
        width = layout.inputs + np.count_nonzero(half_gap[: layout.spans[-1].start])
        centres, rows = np.zeros(layout.hidden), np.zeros((layout.hidden, width), np.float32)
        for layer, span in zip(layout.layers, layout.spans, strict=False):
            centre, generators = layer.weight @ centre + layer.bias, layer.weight @ generators
            centres[span], rows[span, : generators.shape[1]] = centre, generators
            centre = slope[span] * centre + shift[span]
            generators = np.hstack(
                [slope[span, None] * generators, np.diag(half_gap[span])[:, half_gap[span] != 0]]
            )
        return centres, rows

    def _propose(self, given: int) -> Array:
        """For each side, the multiplier that is best on the zonotope: a weighted median."""
        centres, generators = self._zonotope
        sign = 1 - 2 * (given % 2)
        condition, room = sign * generators[given // 2], sign * centres[given // 2]
        neurons = np.flatnonzero(self.layout.bent(self.root.lower, self.root.upper)[0])
        neurons = neurons[neurons != given // 2]
        most = max(16, _BUDGET_NS // (self.layout.pass_cost + 20 * len(condition)))
        if len(neurons) > most:
            likeness = np.abs(generators[neurons] @ condition) / (
                np.linalg.norm(generators[neurons], axis=1) + 1e-30
            )
            neurons = neurons[np.argsort(-likeness)[:most]]
        multipliers = np.full(2 * self.layout.hidden, np.nan, np.float32)
        used = condition != 0
        if used.any() and len(neurons):
            ratios = generators[np.ix_(neurons, used)] / condition[used]
            order = np.argsort(ratios, axis=1)
            passed = np.cumsum(np.abs(condition[used])[order], axis=1)
            rows, last = np.arange(len(neurons)), order.shape[1] - 1
            for side, direction in enumerate((1, -1)):
                turn = np.minimum((2 * passed < passed[:, -1:] - direction * room).sum(axis=1), last)
                multipliers[2 * neurons + side] = direction * ratios[rows, order[rows, turn]]
        return np.where(np.isfinite(multipliers), multipliers, np.nan)


def _least_sum(layout: Layout, root: Ranges, index: int, on_z: Array) -> Array:
    """A lower bound of `on_z @ z`, for coefficients on the neurons of layers up to `index`."""
    layer, span = layout.layers[index], layout.spans[index]
    rows = on_z[:, span] @ layer.weight
    total = on_z[:, span] @ layer.bias - np.abs(on_z) @ root.slack[0, : span.stop]
    if index:
        lines = relax(root.lower, root.upper, layout.leak, layout.smooth, root.slack)
        for layer, span in reversed(list(zip(layout.layers[:index], layout.spans, strict=False))):
            positive, negative = np.maximum(rows, 0), np.minimum(rows, 0)
            total += positive @ lines.lower_offset[0, span] + negative @ lines.upper_offset[0, span]
            rows = (
                positive * lines.lower_slope[:, span] + negative * lines.upper_slope[:, span] + on_z[:, span]
            )
            total += rows @ layer.bias
            rows = rows @ layer.weight
    return np.asarray(total + least(rows, root.box_lower, root.box_upper))
