"""How far two heads' first outputs can be apart, anywhere in a box."""

from __future__ import annotations

import time
from dataclasses import dataclass

import numpy as np

from lapproof.offline_verify.solver.bab import Budget, Search
from lapproof.offline_verify.solver.layout import Layout, PaddedSpec
from lapproof.offline_verify.solver.output_bounds import crown_bounds
from lapproof.offline_verify.solver.pgd import opening_attack
from lapproof.offline_verify.spec.certificate import Argument, Certificate, Claim
from lapproof.offline_verify.spec.network import Array, Network
from lapproof.offline_verify.spec.transforms import difference_problem

BUDGET_S = 0.25  # for tightening each form of the bound


@dataclass(frozen=True, eq=False)
class Difference:
    at_most: float  # proved
    reached: float  # at a point that an attack found
    form: str  # of `difference_problem`
    certificate: Certificate


def bound_difference(
    old: Network, new: Network, lower: Array, upper: Array, effort: Budget
) -> Difference | None:
    """The better of two bounds: one follows the change through the layers, one runs both networks.

    None if the networks differ in depth.
    """
    if len(old.layers) != len(new.layers):
        return None
    alike = all(
        np.array_equal(a.leak, b.leak) and np.array_equal(a.smooth, b.smooth)
        for a, b in zip(old.layers, new.layers, strict=True)
    )
    found = []
    for form in ("change", "both") if alike else ("both",):
        start = difference_problem(old, new, lower, upper, form, 0.0)
        low, high = crown_bounds(start.network, lower, upper, True)
        rows = np.vstack([case.outputs for case in start.regions[0].cases])
        loose = 1.01 * float((np.abs(rows) @ np.maximum(-low, high)).max())
        problem = difference_problem(old, new, lower, upper, form, loose + 1e-9)
        claim = Search(problem, problem.regions[0], effort).run()
        if isinstance(claim, Claim):
            found.append((_tightest(old, new, form, claim, effort.within(BUDGET_S)), form))
    if not found:
        return None
    claim, form = min(found, key=lambda each: -each[0].cases[0].limits[0])
    both = difference_problem(old, new, lower, upper, "both", 0.0)
    goal = PaddedSpec.of(both.regions[0].cases, both.network.layers)
    _, excess = opening_attack(
        Layout.of(both.network.layers, True), goal, lower, upper, effort.seed, effort.deadline
    )
    return Difference(
        -float(claim.cases[0].limits[0]),
        max(0.0, -float(excess[0])),
        form,
        Certificate((Argument("direct", (claim,)),), True),
    )


def _tightest(old: Network, new: Network, form: str, claim: Claim, effort: Budget) -> Claim:
    """Bisect on the limit, giving each try a part of the budget."""
    proved, failed = -float(claim.cases[0].limits[0]), 0.0
    for _ in range(14):
        if proved - failed < 0.02 * proved or time.monotonic() > effort.deadline:
            break
        limit = (proved * failed) ** 0.5 if failed else proved / 4
        problem = difference_problem(old, new, claim.lower, claim.upper, form, limit)
        result = Search(problem, problem.regions[0], effort.within(BUDGET_S / 6)).run()
        if isinstance(result, Claim):
            proved, claim = limit, result
        else:
            failed = limit
    return claim
