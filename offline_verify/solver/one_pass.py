"""Settling a problem with one kind of bound and nothing else, for comparing the kinds."""

from __future__ import annotations

import dataclasses

import numpy as np

from lapproof.offline_verify.solver.bab import Budget, solve
from lapproof.offline_verify.solver.output_bounds import BOUNDS
from lapproof.offline_verify.spec.outcome import Outcome, Proved, Unknown
from lapproof.offline_verify.spec.problem import Disjunct, Problem, Region
from lapproof.offline_verify.spec.transforms import summed

_ROWS = 500  # at a time, since memory grows with the square of their number


def by_bounds(problem: Problem, kind: str, effort: Budget) -> Outcome:
    """Proved if the bounds rule out one row of every case. The usual search then writes the certificate."""
    method = f"{kind} bounds"
    margin = least_margin(problem, kind)
    if not margin > 0:
        return Unknown(
            "these bounds alone do not settle it", method, False, margin if np.isfinite(margin) else None
        )
    outcome = solve(problem, effort)
    return dataclasses.replace(outcome, method=method) if isinstance(outcome, Proved) else outcome


def least_margin(problem: Problem, kind: str) -> float:
    return min((_margin(problem, region, kind) for region in problem.regions), default=np.inf)


def _margin(problem: Problem, region: Region, kind: str) -> float:
    rows = tuple(
        Disjunct(c.outputs[[k]], None if c.inputs is None else c.inputs[[k]], c.limits[[k]], c.strict[[k]])
        for c in region.cases
        for k in range(len(c.limits))
    )
    least = np.empty(len(rows))
    for part in (slice(start, start + _ROWS) for start in range(0, len(rows), _ROWS)):
        network, _ = summed(problem.network, Region(region.lower, region.upper, rows[part]))
        with np.errstate(all="ignore"):
            least[part], _ = BOUNDS[kind](network, region.lower, region.upper, problem.float32)
    by_case = np.split(least, np.cumsum([len(case.limits) for case in region.cases]))[:-1]
    return float(np.min([rows.max(initial=-np.inf) for rows in by_case], initial=np.inf))
