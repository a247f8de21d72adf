"""Incomplete verification: deciding a problem by one kind of bound alone, for comparing the kinds."""

from __future__ import annotations

import dataclasses
import itertools
import math

import numpy as np

from lapproof.offline_verify.solver.bab import Budget, solve
from lapproof.offline_verify.solver.deadline import TIME_LIMIT, OutOfTime, is_past
from lapproof.offline_verify.solver.output_bounds import BOUNDS
from lapproof.offline_verify.spec.outcome import Outcome, Proved, Unknown
from lapproof.offline_verify.spec.problem import Disjunct, Problem, Region
from lapproof.offline_verify.spec.transforms import summed

_ROWS = 500  # at a time, since memory grows with the square of their number


def by_bounds(problem: Problem, kind: str, budget: Budget) -> Outcome:
    """Proved if one of `BOUNDS` rules out a row of every disjunct, and else unknown.

    The usual search then writes the certificate.
    """
    method = f"{kind} bounds"
    try:
        margin = least_margin(problem, kind, budget.deadline)
    except OutOfTime:
        return Unknown(TIME_LIMIT, method, timed_out=True)
    if not margin > 0:
        timed_out = is_past(budget.deadline)  # alpha-CROWN may then have stopped short of its best
        reason = TIME_LIMIT if timed_out else "these bounds alone do not settle it"
        return Unknown(reason, method, timed_out, margin if math.isfinite(margin) else None)
    outcome = solve(problem, budget)
    return dataclasses.replace(outcome, method=method) if isinstance(outcome, Proved) else outcome


def least_margin(problem: Problem, kind: str, deadline: float = math.inf) -> float:
    """A lower bound on the margin of every point of the problem, by one of `BOUNDS`. Raises `OutOfTime`."""
    return min((_margin(problem, region, kind, deadline) for region in problem.regions), default=math.inf)


def _margin(problem: Problem, region: Region, kind: str, deadline: float) -> float:
    rows = (_one_row(disjunct, row) for disjunct in region.cases for row in range(len(disjunct.limits)))
    counts = [len(disjunct.limits) for disjunct in region.cases]
    least = np.empty(sum(counts))
    for start in range(0, len(least), _ROWS):
        part, alone = slice(start, start + _ROWS), tuple(itertools.islice(rows, _ROWS))
        network, _ = summed(problem.network, Region(region.lower, region.upper, alone))
        with np.errstate(all="ignore"):
            least[part], _ = BOUNDS[kind](network, region.lower, region.upper, problem.float32, deadline)
    by_disjunct = np.split(least, np.cumsum(counts))[:-1]
    return float(np.min([margins.max(initial=-np.inf) for margins in by_disjunct], initial=np.inf))


def _one_row(disjunct: Disjunct, row: int) -> Disjunct:
    inputs = None if disjunct.inputs is None else disjunct.inputs[[row]]
    return Disjunct(disjunct.outputs[[row]], inputs, disjunct.limits[[row]], disjunct.strict[[row]])
