"""Proving more than was asked, so that the next enlargement needs no search.

Where the proof is easy, the box is made larger. Where it needs branching, a larger box costs exponentially
more; there the limits are tightened instead, and Proposition 3 spends that margin on the few neurons that
move.
"""

from __future__ import annotations

import dataclasses
import math
import time

import numpy as np

from lapproof.offline_verify.reuse.lipschitz import drift, gradient_bounds
from lapproof.offline_verify.reuse.replay import replayed_claim
from lapproof.offline_verify.reuse.task import (
    ReuseTask,
    covers,
    holds_box,
    margins,
    summed_problem,
    with_region,
)
from lapproof.offline_verify.solver.bab import Budget, Search
from lapproof.offline_verify.solver.result import Inconclusive
from lapproof.offline_verify.spec.certificate import Argument, Certificate, Claim
from lapproof.offline_verify.spec.network import Array
from lapproof.offline_verify.spec.outcome import Violated
from lapproof.offline_verify.spec.problem import Problem, Region
from lapproof.offline_verify.spec.transforms import on_outputs

GROWTHS = (
    0.02,
    0.05,
    0.1,
    0.2,
    0.35,
    0.5,
    0.75,
    1.0,
    1.5,
    2.0,
    3.0,
    4.0,
)  # widths, on each side of each input
MAX_MARGIN = 0.9  # as a share of the margin that an attack leaves
MIN_BUDGET_S = 0.05
BUDGET = 1.5  # times what the proof itself took
_EASY_NODES = 64
_SLOWEST_NODE_S = 1e-3


def by_containment(task: ReuseTask) -> Argument:
    task.need_same_network()
    region, stored = task.as_stored().region, task.stored
    first, last = stored.claims[0], stored.claims[-1]
    if stored.rule == "merged":
        raise Inconclusive("a merged network has to be fitted to each box")
    if not covers(last, region.cases if first is last else tuple(map(on_outputs, region.cases))):
        raise Inconclusive("the property has changed")
    if not holds_box(first, region.lower, region.upper):
        outside = (
            np.count_nonzero((region.lower < first.lower) | (region.upper > first.upper))
            if first.lower.shape == region.lower.shape
            else "some"
        )
        raise Inconclusive(f"{outside} inputs reach outside the proved box")
    return dataclasses.replace(stored, rule="direct") if stored.rule == "lipschitz" else stored


def add_headroom(problem: Problem, claim: Claim, proof_s: float, effort: Budget) -> Claim:
    effort = effort.within(max(MIN_BUDGET_S, BUDGET * proof_s))
    if len(claim.tree.variable) <= _EASY_NODES:
        grown = _larger_box(problem, claim, effort)
        if grown is not claim:
            return grown
    return with_margin(problem, claim, effort, proof_s)


def _larger_box(problem: Problem, claim: Claim, effort: Budget) -> Claim:
    (region,) = problem.regions
    unit, small = widths(region), dataclasses.replace(effort, splits="none")
    proved, failed = -1, len(GROWTHS)
    # Without a tree each try is one pass of bounds, so a busy machine need not cut the four of them short.
    branches = len(claim.tree.variable) > len(claim.cases)
    while failed - proved > 1 and not (branches and time.monotonic() > effort.deadline):
        middle = (proved + failed) // 2
        larger = with_region(
            problem, region.lower - GROWTHS[middle] * unit, region.upper + GROWTHS[middle] * unit
        )
        larger = dataclasses.replace(larger, rerun=None)
        if branches:
            result = replayed_claim(larger, claim, effort)
        else:
            result = Search(larger, larger.regions[0], small.within(0.01)).run()
        if isinstance(result, Claim):
            proved, claim = middle, result
        else:
            failed = middle
    return claim


def with_margin(problem: Problem, claim: Claim, effort: Budget, proof_s: float) -> Claim:
    """The claim, which proves `problem` and took `proof_s`, with its limits moved as far as time allows."""
    (region,) = problem.regions
    problem = dataclasses.replace(problem, rerun=None)
    search = Search(problem, region, effort)
    # A weak attack overstates the margin. A large proof can afford a better one.
    for seed in range(1 + min(int(len(claim.tree.variable) / 5000), 15)):
        search.effort = dataclasses.replace(effort, seed=seed)
        if search.attack() or not 0 < search.closest < np.inf:
            return claim
    # A tree grows roughly as a power of the margin that is left. Each step aims at what the time left can
    # buy, with room to spare, since a step that runs out of time gains nothing.
    node_s = np.clip(proof_s / len(claim.tree.variable), 5e-9 * search.layout.pass_cost, _SLOWEST_NODE_S)
    share, power = 0.0, 2.5
    while share < MAX_MARGIN and time.monotonic() < effort.deadline:
        nodes, before = len(claim.tree.variable), share
        growth = np.clip(
            0.9 + 0.45 * (effort.deadline - time.monotonic()) / node_s / nodes, 1, 6 if share else 1.25
        )
        share = min(1 - (1 - share) * growth ** (-1 / power), MAX_MARGIN)
        if share < before + 0.01:
            break
        margin = share * search.closest / search.goal.scale
        cases = tuple(
            dataclasses.replace(c, limits=c.limits + margin[k, : len(c.limits)])
            for k, c in enumerate(region.cases)
        )
        result = replayed_claim(with_region(problem, region.lower, region.upper, cases), claim, effort)
        if isinstance(result, Violated):  # the margin is at most what was just tried
            search.closest, share = share * search.closest, before / share
            continue
        if not isinstance(result, Claim):
            break
        claim = result
        power = max(1.0, math.log(len(claim.tree.variable) / nodes) / math.log((1 - before) / (1 - share)))
    return claim


def widths(region: Region) -> Array:
    """Some inputs never move; they are given a little room all the same."""
    width = region.upper - region.lower
    return np.asarray(np.maximum(width, 0.05 * width.mean()))


def headroom_left(problem: Problem, certificate: Certificate) -> float:
    """By how many of its widths every input may grow on both sides, with no search."""
    parts = (dataclasses.replace(problem, regions=(region,)) for region in problem.regions)
    return min(map(_headroom_left, parts, certificate.arguments))


def _headroom_left(problem: Problem, argument: Argument) -> float:
    problem = summed_problem(problem) if argument.summed else problem
    (region,), claim = problem.regions, argument.claims[0]
    if argument.rule == "merged":
        return 0.0
    unit = widths(region)
    with np.errstate(all="ignore"):
        in_box = float(
            np.nan_to_num(
                np.minimum(region.lower - claim.lower, claim.upper - region.upper) / unit, posinf=0
            ).min()
        )
    room = margins(claim, region.cases) if argument.rule != "chain" else None
    if room is None or not len(room) or not np.all(room > 0):
        return max(in_box, 0.0)
    low, high, _ = gradient_bounds(
        problem, np.minimum(claim.lower, region.lower), np.maximum(claim.upper, region.upper)
    )
    paid = float(((room - drift(problem, claim)) / (np.maximum(-low, high) @ unit + 1e-300)).min())
    return max(in_box, 0.0) + min(max(paid, 0.0), GROWTHS[-1])
