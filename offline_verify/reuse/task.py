"""What every method of reuse is given, and how it says that it could not help."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from lapproof.offline_verify.solver.bab import Budget
from lapproof.offline_verify.solver.result import Inconclusive
from lapproof.offline_verify.spec.certificate import Argument, Claim
from lapproof.offline_verify.spec.network import Array
from lapproof.offline_verify.spec.problem import Disjunct, Problem, Region
from lapproof.offline_verify.spec.transforms import summed


@dataclass(frozen=True, eq=False)
class ReuseTask:
    problem: Problem  # with the one region to be proved
    stored: Argument
    same_network: bool  # as the stored argument's, so that its claims still hold
    effort: Budget

    @property
    def region(self) -> Region:
        return self.problem.regions[0]

    def as_stored(self) -> ReuseTask:
        """With the problem in the form that the stored claims are about."""
        return dataclasses.replace(self, problem=summed_problem(self.problem)) if self.stored.summed else self

    def need_same_network(self) -> None:
        if not self.same_network:
            raise Inconclusive("the network has changed")

    def whole_claim(self) -> Claim:
        if self.stored.rule not in ("direct", "lipschitz"):
            raise Inconclusive("the stored proof is not a single tree")
        claim = self.stored.claims[0]
        if claim.lower.shape != self.region.lower.shape:
            raise Inconclusive("the stored proof is for another number of inputs")
        return claim


def summed_problem(problem: Problem) -> Problem:
    network, region = summed(problem.network, problem.regions[0])
    return Problem(network, (region,), problem.float32)


def with_region(
    problem: Problem, lower: Array, upper: Array, cases: tuple[Disjunct, ...] | None = None
) -> Problem:
    region = Region(lower, upper, problem.regions[0].cases if cases is None else cases)
    return dataclasses.replace(problem, regions=(region,))


def holds_box(claim: Claim, lower: Array, upper: Array) -> bool:
    return claim.lower.shape == lower.shape and bool(np.all((claim.lower <= lower) & (upper <= claim.upper)))


def margins(claim: Claim, cases: tuple[Disjunct, ...]) -> Array | None:
    """How far the claim's limits are beyond the cases', row by row; None unless the rows are the same."""
    if len(claim.cases) != len(cases):
        return None
    for proved, wanted in zip(claim.cases, cases, strict=True):
        same_inputs = np.array_equal(proved.inputs, wanted.inputs)  # type: ignore[arg-type]
        if not (
            same_inputs
            and np.array_equal(proved.outputs, wanted.outputs)
            and np.array_equal(proved.strict, wanted.strict)
        ):
            return None
    return np.concatenate(
        [np.empty(0), *(a.limits - b.limits for a, b in zip(claim.cases, cases, strict=True))]
    )


def covers(claim: Claim, cases: tuple[Disjunct, ...]) -> bool:
    beyond = margins(claim, cases)
    return beyond is not None and bool(np.all(beyond >= 0))
