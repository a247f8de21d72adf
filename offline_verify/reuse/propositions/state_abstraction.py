"""State abstraction (Cheng and Yan, section IV): a box that holds all the outputs of a layer.

The boxes come from IBP and symbolic intervals. A *link* says that some layers take one box into the next, and
a chain of proved links from the domain to the property is a proof.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lapproof.offline_verify.solver.bab import BranchAndBound, Budget, RegionResult
from lapproof.offline_verify.solver.deadline import check_deadline, time_left_s
from lapproof.offline_verify.solver.ibp import Interval, ibp_bounds, symbolic_bounds
from lapproof.offline_verify.solver.parallel import map_until
from lapproof.offline_verify.solver.result import Inconclusive
from lapproof.offline_verify.spec.certificate import Argument, Claim
from lapproof.offline_verify.spec.network import Array
from lapproof.offline_verify.spec.outcome import Violated
from lapproof.offline_verify.spec.problem import Disjunct, Problem, Region
from lapproof.offline_verify.spec.transforms import at_most, on_outputs, sliced
from lapproof.offline_verify.workers import Workers

SEARCH_S = 2.0  # for one link or one abstract network, which is meant to be much easier than the whole
_PADS = (0.5, 0.25, 0.1, 0.03, 0.01, 1e-3, 1e-6)  # room left around each box, in its own widths


@dataclass(frozen=True, eq=False)
class Link:
    """The statement that layers `start` to `stop` take no point of the box into any of the disjuncts."""

    start: int
    stop: int
    lower: Array
    upper: Array
    disjuncts: tuple[Disjunct, ...]

    def as_problem(self, whole: Problem) -> Problem:
        region = Region(self.lower, self.upper, self.disjuncts)
        return Problem(sliced(whole.network, self.start, self.stop), (region,), whole.float32)


def abstract_states(problem: Problem, budget: Budget) -> Argument:
    """A proof by a chain of boxes: after as many layers as will do, and with as much room as will do."""
    (region,), depth = problem.regions, len(problem.network.layers)
    unsafe = tuple(map(on_outputs, region.cases))
    why_not = "the network has no hidden layer"
    for first_cut in range(1, depth):
        for pad in _PADS:
            links: list[Link] = []
            start, box = 0, (region.lower, region.upper)
            for stop in range(first_cut, depth):
                link, box = next_box(problem, start, stop, box, pad, budget.deadline)
                links.append(link)
                start = stop
            (last,) = prove_links(problem, [Link(start, depth, *box, unsafe)], budget)
            if isinstance(last, str):
                why_not = last
                continue
            claims = [claim for claim in prove_links(problem, links, budget) if isinstance(claim, Claim)]
            if len(claims) == len(links):
                return Argument("chain", (*claims, last))
    raise Inconclusive(f"no chain of boxes proves it: {why_not}")


def next_box(
    problem: Problem, start: int, stop: int, box: Interval, pad: float, deadline: float
) -> tuple[Link, Interval]:
    """A link from the box into a new one around its image, and that new box after the activation."""
    part, layer = sliced(problem.network, start, stop), problem.network.layers[stop - 1]
    with np.errstate(all="ignore"):
        by_ibp = ibp_bounds(part, *box, problem.float32, deadline)
        symbolic = symbolic_bounds(part, *box, problem.float32, deadline)
    low, high = np.maximum(by_ibp[0], symbolic[0]), np.minimum(by_ibp[1], symbolic[1])
    if not np.isfinite(high - low).all():
        raise Inconclusive(f"layer {stop} could overflow")
    room = pad * (high - low) + 1e-7 * np.maximum(-low, high) + 1e-30
    low, high = low - room, high + room
    is_relu = (
        layer.negative_slope == 0
    ) & ~layer.is_smooth  # below 0 its z makes no difference, so needs no limit
    high = np.where(is_relu, np.maximum(high, 0), high)
    rows, neurons = np.eye(layer.size), range(layer.size)
    outside = [at_most(-rows[k], -high[k]) for k in neurons]
    outside += [at_most(rows[k], low[k]) for k in neurons if low[k] > 0 or not is_relu[k]]
    low, high = layer.activate(low), layer.activate(high)
    return Link(start, stop, *box, tuple(outside)), (low - 1e-12 * np.abs(low), high + 1e-12 * np.abs(high))


def prove_links(problem: Problem, links: Sequence[Link], budget: Budget) -> list[Claim | str]:
    """For each link its claim, or the reason why it has none. Those that need branching run in parallel."""
    parts = [link.as_problem(problem) for link in links]
    quick: list[RegionResult | None] = []
    for part in parts:
        check_deadline(budget.deadline)
        quick.append(BranchAndBound(part, part.regions[0], budget).begin())
    slow = [part for part, result in zip(parts, quick, strict=True) if result is None]
    seconds = min(SEARCH_S, time_left_s(budget.deadline) / max(len(slow), 1))
    workers = budget.workers if len(slow) > 1 else Workers(1)
    searched = iter(map_until(budget.deadline, workers, _search, slow, seconds))
    depth = len(problem.network.layers)
    return [
        _claim_or_reason(link, result or next(searched), depth)
        for link, result in zip(links, quick, strict=True)
    ]


def _search(part: Problem, seconds: float) -> RegionResult:
    return BranchAndBound(part, part.regions[0], Budget().within(seconds)).run()


def _claim_or_reason(link: Link, result: RegionResult, depth: int) -> Claim | str:
    if isinstance(result, Claim):
        return dataclasses.replace(result, start=link.start, stop=link.stop)
    source = f"the box after layer {link.start}" if link.start else "the domain"
    target = (
        "the output breaks the property" if link.stop == depth else f"layer {link.stop} leaves its stored box"
    )
    if isinstance(result, Violated):
        margins = (disjunct.outputs @ result.outputs - disjunct.limits for disjunct in link.disjuncts)
        margin = min(float(rows.max(initial=-np.inf)) for rows in margins)
        return f"from {source}, {target} by {-margin:.3g}"
    return f"from {source}, it is not known whether {target}: {result.reason}"
