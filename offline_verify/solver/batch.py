"""One batch of branch and bound: close what can be closed, and say where to split the rest."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lapproof.offline_verify.solver import branching
from lapproof.offline_verify.solver.alpha_beta import Schedule, Sides, ascend
from lapproof.offline_verify.solver.crown import Bound, Duals, evaluate, propagate
from lapproof.offline_verify.solver.layout import Layout, PaddedSpec
from lapproof.offline_verify.solver.lp import solve_lp
from lapproof.offline_verify.solver.pgd import descend, opening_attack, worst_excess
from lapproof.offline_verify.solver.relaxation import Ranges, dot
from lapproof.offline_verify.spec.certificate import Table
from lapproof.offline_verify.spec.network import Array, Indices, Mask

ROOT_SCHEDULE = Schedule(steps=60, rate=0.4, last_rate=0.005)
NEURON_SCHEDULE = Schedule(steps=9, rate=0.35, last_rate=0.08)
INPUT_SCHEDULE = Schedule(steps=3, rate=0.6, last_rate=0.2)
_CHEAP_LP_NS = 2000  # of `Layout.pass_cost`


@dataclass(frozen=True, eq=False)
class Nodes:
    """Open subproblems, a row each."""

    index: Indices  # in the tree
    case: Indices
    depth: Indices
    bound: Array  # the best known so far
    box_lower: Array  # without columns when neurons are split, since the box then never changes
    box_upper: Array
    lower: Array  # hidden neurons
    upper: Array
    sides: Sides
    weights: Array  # where the ascent starts: the parent's duals
    slopes: Array
    multipliers: Array

    def __len__(self) -> int:
        return len(self.index)

    @property
    def node_bytes(self) -> int:
        return sum(array[:1].nbytes for array in vars(self).values())

    def take(self, rows: Indices | slice) -> Nodes:
        return Nodes(**{name: array[rows] for name, array in vars(self).items()})

    @staticmethod
    def join(parts: Sequence[Nodes]) -> Nodes:
        return Nodes(
            **{name: np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])}
        )


@dataclass(frozen=True, eq=False)
class Context:
    layout: Layout
    goal: PaddedSpec
    root: Ranges
    splits_inputs: bool

    def ranges(self, nodes: Nodes) -> Ranges:
        if self.splits_inputs:
            return propagate(self.layout, (nodes.box_lower, nodes.box_upper), (nodes.lower, nodes.upper))
        return dataclasses.replace(self.root, lower=nodes.lower, upper=nodes.upper)


@dataclass(frozen=True, eq=False)
class Examined:
    leaves: Indices  # in the tree
    leaf_depth: Indices
    duals: Table
    thin: int  # how many of the leaves are not closed, but too close to call in floating point
    open: Nodes
    variable: Indices  # where to split each open node
    point: Array
    suspects: Array  # points that may be unsafe, worst first
    closest: float  # the least excess of any point that was tried
    used_lp: bool
    seconds: float
    node_s: float

    def renumbered(self, index: Indices) -> Examined:
        nodes = dataclasses.replace(self.open, index=index[self.open.index])
        return dataclasses.replace(self, leaves=index[self.leaves], open=nodes)


def examine(context: Context, nodes: Nodes, time_left_s: float, attack_seed: int | None = None) -> Examined:
    with np.errstate(all="ignore"):
        started = time.monotonic()
        batch = _Batch(context, nodes, started + time_left_s)
        batch.optimise()
        if len(batch.open) and attack_seed is not None:
            batch.attack(attack_seed)
        if len(batch.open):
            batch.choose_splits()
        return batch.result(time.monotonic() - started)


def closes(bound: Bound, ranges: Ranges) -> Mask:
    """Above 0 by enough that the auditor's slightly different bounds cannot undo it."""
    return bound.value > 1e-9 * dot(np.abs(bound.on_inputs), ranges.box_upper - ranges.box_lower)


class _Batch:
    def __init__(self, context: Context, nodes: Nodes, deadline: float) -> None:
        self.context, self.layout, self.nodes, self.deadline = context, context.layout, nodes, deadline
        self.goal, self.ranges = context.goal.take(nodes.case), context.ranges(nodes)
        self.duals = Duals(nodes.weights.copy(), nodes.slopes.copy(), nodes.multipliers.copy())
        self.bound = evaluate(self.layout, self.goal, self.ranges, self.duals)
        self.closed, self.thin = closes(self.bound, self.ranges), np.zeros(len(nodes), np.bool_)
        self.x = np.where(self.bound.on_inputs > 0, self.ranges.box_lower, self.ranges.box_upper)
        self.variable, self.point = np.zeros(len(nodes), np.intp), np.zeros(len(nodes))
        self.suspects, self.closest, self.used_lp = np.empty((0, self.layout.inputs)), np.inf, False

    @property
    def open(self) -> Indices:
        return np.flatnonzero(~self.closed & ~self.thin)

    def optimise(self) -> None:
        at_root, inputs = not self.nodes.depth.any(), self.context.splits_inputs
        if self.goal.rows > 1 and (at_root or inputs) and len(rows := self.open):
            # One row alone often rules a case out, and the ascent is slow to reach such a corner.
            self._try(rows, self._worst_row(rows, self._middle()))
        if len(rows := self.open):
            schedule = INPUT_SCHEDULE if inputs else ROOT_SCHEDULE if at_root else NEURON_SCHEDULE
            part = self.layout, self.goal.take(rows), self.ranges.take(rows), self.duals.take(rows)
            duals, self.x[rows] = ascend(*part, self.nodes.sides[rows], schedule, self.deadline)
            self._try(rows, duals)

    def attack(self, seed: int) -> None:
        """Descend within the nodes that look worst, and from new random points of the whole box."""
        rows = self.open
        rows = rows[np.argsort(self._excess(rows))[:8]]
        if not self.context.splits_inputs and self.layout.pass_cost < _CHEAP_LP_NS:
            self._finish(rows[:1], True)  # its worst point is exact where the ascent's is rough
        known = self.ranges.take(rows)
        box = known.box_lower, known.box_upper
        x, excess = descend(self.layout.network, self.goal.take(rows), self.x[rows], box, 10, self.deadline)
        root = self.context.root
        anywhere = opening_attack(
            self.layout, self.context.goal, root.box_lower[0], root.box_upper[0], seed, self.deadline
        )
        x, excess = np.vstack([x, anywhere[0]]), np.r_[excess, anywhere[1]]
        self.suspects = x[np.argsort(excess)][: np.count_nonzero(excess <= 0)]
        self.closest = float(excess.min())

    def choose_splits(self) -> None:
        rows = self.open
        known, guide = self.ranges.take(rows), self.bound.take(rows)
        shortfall = -guide.value
        if self.goal.rows > 1 and len(idle := np.flatnonzero(self._hopeless(rows, known, guide))):
            single = self._worst_row(rows[idle], self._middle() if self.context.splits_inputs else self.x)
            guide.put(idle, evaluate(self.layout, self.goal.take(rows[idle]), known.take(idle), single))
        choose = branching.choose_input if self.context.splits_inputs else branching.choose_neuron
        self.variable[rows], self.point[rows], can_split = choose(self.layout, known, guide)
        stalled = ~can_split | self._stalled(known, guide, shortfall)
        helping = not len(self.suspects)  # where a split is possible, LPs go on only while they close nodes
        for row, splittable in zip(rows[stalled], can_split[stalled], strict=True):
            if helping or not splittable:
                self._finish(np.array([row]), splittable)
                helping &= bool(self.closed[row])
        self._set_thin_aside(rows)

    def result(self, seconds: float) -> Examined:
        nodes, rows, leaves = self.nodes, self.open, np.flatnonzero(self.closed | self.thin)
        inherited = (
            Duals.plain(self.duals.weights, self.layout.hidden) if self.context.splits_inputs else self.duals
        )
        bound = np.maximum(self.bound.value, nodes.bound)
        nodes = dataclasses.replace(
            nodes, bound=bound, lower=self.ranges.lower, upper=self.ranges.upper, **vars(inherited)
        )
        kept = self.duals.take(leaves)
        kept.slopes[self.bound.on_neurons[leaves] <= 0] = np.nan  # the upper line is in use there
        duals = kept.table(self.goal.take(leaves))
        splits = nodes.take(rows), self.variable[rows], self.point[rows]
        thin = int(np.count_nonzero(self.thin))
        return Examined(
            nodes.index[leaves],
            nodes.depth[leaves],
            duals,
            thin,
            *splits,
            self.suspects,
            self.closest,
            self.used_lp,
            seconds,
            seconds / len(nodes),
        )

    def _try(self, rows: Indices, duals: Duals) -> None:
        known = self.ranges.take(rows)
        bound = evaluate(self.layout, self.goal.take(rows), known, duals)
        better = np.flatnonzero(bound.value >= self.bound.value[rows])
        self.duals.put(rows[better], duals.take(better))
        self.bound.put(rows[better], bound.take(better))
        self.closed[rows[better]] = closes(bound, known)[better]

    def _excess(self, rows: Indices) -> Array:
        return worst_excess(self.layout.network, self.goal.take(rows), self.x[rows])

    def _worst_row(self, rows: Indices, x: Array) -> Duals:
        excess = self.goal.take(rows).excess(x[rows], self.layout.network(x[rows]))
        return Duals.plain(np.eye(self.goal.rows)[excess.argmax(axis=1)], self.layout.hidden)

    def _middle(self) -> Array:
        return np.broadcast_to((self.ranges.box_lower + self.ranges.box_upper) / 2, self.x.shape)

    def _hopeless(self, rows: Indices, known: Ranges, guide: Bound) -> Mask:
        """Where the best weights are no guide to splitting, so that the row most likely to fail is followed.

        Opposite rows can cancel and leave no coefficient to go by. And weights may be best only because their
        sum is flat, though it is below 0 in the middle of the box, where no split can raise it.
        """
        idle = self._stalled(known, guide, -guide.value)
        if not self.context.splits_inputs:
            return idle
        x = self._middle()[rows]
        return idle | (
            dot(self.duals.weights[rows], self.goal.take(rows).excess(x, self.layout.network(x))) <= 0
        )

    def _stalled(self, known: Ranges, guide: Bound, shortfall: Array) -> Mask:
        """Where no split could make up the shortfall: the duals are poor, or the subproblem is unsafe."""
        return np.asarray(~(branching.looseness(self.layout, known, guide).sum(axis=1) > 0.5 * shortfall))

    def _finish(self, row: Indices, splittable: bool) -> None:
        if time.monotonic() > self.deadline:
            return
        self.used_lp = True
        part, known = self.goal.take(row), self.ranges.take(row)
        if solved := solve_lp(self.layout, part, known, self.deadline - time.monotonic()):
            duals, self.x[row] = solved
            # The programme's duals may give the rows no weight at all, which only helps if it closes the
            # node.
            closed = bool(evaluate(self.layout, part, known, duals).value[0] > 0)
            if closed or (not splittable and duals.weights.any()):
                self._try(row, duals)
        self.closed[row] = self.bound.value[row] > 0
        self.thin[row] = ~self.closed[row] & (not splittable)

    def _set_thin_aside(self, rows: Indices) -> None:
        """Stop splitting where nothing but rounding lies between the bound and a point that is reached."""
        rows = rows[~self.closed[rows]]
        goal, known, excess = self.goal.take(rows), self.ranges.take(rows), self._excess(rows)
        rounding = dot(np.abs(self.bound.on_neurons[rows]), known.slack) + 1e-240
        rounding += dot(np.abs(goal.outputs).max(axis=1), known.output_slack)
        rounding += self.layout.roundoff * np.abs(goal.limits * goal.real).max(axis=1)
        self.thin[rows] |= (self.bound.value[rows] >= -4 * rounding) & (excess <= 4 * rounding)
        near = np.flatnonzero((excess <= 0) | self.thin[rows])
        self.suspects = np.vstack([self.suspects, self.x[rows[near[np.argsort(excess[near])[:4]]]]])
