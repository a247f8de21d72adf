"""Bounds on the hidden neurons over the whole box, with the slopes chosen for each bound on its own."""

from __future__ import annotations

import time

import numpy as np

from lapproof.offline_verify.solver.alpha_beta import Schedule, ascend
from lapproof.offline_verify.solver.crown import Duals, evaluate, propagate
from lapproof.offline_verify.solver.layout import Layout, PaddedSpec
from lapproof.offline_verify.solver.relaxation import Ranges
from lapproof.offline_verify.spec.certificate import Lemmas, Table
from lapproof.offline_verify.spec.network import Array, Indices

_SCHEDULE = Schedule(steps=20, rate=0.4, last_rate=0.05, to_zero=False)


def no_lemmas(width: int) -> Lemmas:
    return Lemmas(np.empty(0, np.intp), Table.join(width, []))


def plain_root(layout: Layout, lower: Array, upper: Array) -> Ranges:
    return propagate(layout, (lower[None], upper[None]))


def optimised_root(layout: Layout, lower: Array, upper: Array, deadline: float) -> tuple[Ranges, Lemmas]:
    found: list[Indices] = [np.empty(0, np.intp)]
    tables: list[Table] = []

    def tighten(index: int, ranges: Ranges) -> None:
        span = layout.spans[index]
        bent = span.start + np.flatnonzero(layout.bent(ranges.lower[0, span], ranges.upper[0, span], span))
        for start in range(0, len(bent), 128):
            if time.monotonic() > deadline:
                return
            sides = (2 * bent[start : start + 128, None] + [0, 1]).ravel()
            part, goal, known = _subproblem(layout, index, ranges, sides)
            duals = Duals.plain(np.ones((len(sides), 1)), part.hidden)
            duals, _ = ascend(
                part, goal, known, duals, np.zeros(duals.slopes.shape, np.int8), _SCHEDULE, deadline
            )
            slopes = np.full((len(sides), layout.hidden), np.nan, np.float32)
            slopes[:, : part.hidden] = duals.slopes
            _apply(layout, index, ranges, sides, slopes)
            found.append(sides)
            tables.append(Table.of(slopes))

    ranges = propagate(layout, (lower[None], upper[None]), tighten=tighten)
    return ranges, Lemmas(np.concatenate(found), Table.join(layout.hidden, tables))


def stored_root(layout: Layout, lower: Array, upper: Array, lemmas: Lemmas) -> Ranges:
    """The bounds that an earlier proof's slopes give for this network and box."""

    def tighten(index: int, ranges: Ranges) -> None:
        span = layout.spans[index]
        rows = np.flatnonzero((lemmas.sides >= 2 * span.start) & (lemmas.sides < 2 * span.stop))
        if len(rows):
            _apply(layout, index, ranges, lemmas.sides[rows], lemmas.table.take(rows).dense())

    return propagate(layout, (lower[None], upper[None]), tighten=tighten)


def _subproblem(
    layout: Layout, index: int, ranges: Ranges, sides: Indices
) -> tuple[Layout, PaddedSpec, Ranges]:
    """Bounding some sides of one layer, as a problem about the network that ends there."""
    span = layout.spans[index]
    rows = np.zeros((len(sides), layout.layers[index].size))
    rows[np.arange(len(sides)), sides // 2 - span.start] = 1 - 2 * (sides % 2)
    before = (array[:, : span.start] for array in (ranges.lower, ranges.upper, ranges.slack))
    known = Ranges(ranges.box_lower, ranges.box_upper, *before, ranges.slack[:, span])  # type: ignore[call-arg]
    return layout.up_to(index), PaddedSpec.minimise(rows), known


def _apply(layout: Layout, index: int, ranges: Ranges, sides: Indices, slopes: Array) -> None:
    part, goal, known = _subproblem(layout, index, ranges, sides)
    slopes = slopes[:, : part.hidden]
    bound = evaluate(part, goal, known, Duals(np.ones((len(sides), 1)), slopes, np.zeros_like(slopes))).value
    is_upper = sides % 2 == 1
    np.maximum.at(ranges.lower[0], sides[~is_upper] // 2, bound[~is_upper])
    np.minimum.at(ranges.upper[0], sides[is_upper] // 2, -bound[is_upper])
