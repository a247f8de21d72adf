"""Settling a whole problem from scratch."""

from __future__ import annotations

import dataclasses
import math
import time

from offline_verify.certificate import Argument, Certificate, Claim
from offline_verify.outcome import Outcome, Proved, Unknown, Violated
from offline_verify.problem import Problem
from offline_verify.solver.search import TOO_LARGE, Effort, Result, Search

_BY_STRENGTH = (
    "linear bounds",
    "optimised linear bounds",
    "linear programme",
    "input splitting",
    "neuron splitting",
    "exact arithmetic",
)


def solve(problem: Problem, effort: Effort) -> Outcome:
    """Every region gets the quick methods before any gets the slow ones, since one witness ends it all."""
    results: list[Result | Search] = []
    methods = {_BY_STRENGTH[0]}
    for region in problem.regions:
        if time.monotonic() > effort.deadline:
            return Unknown("the time limit was reached", _BY_STRENGTH[0], timed_out=True)
        search = Search(problem, region, effort)
        results.append(search.begin() or search)
        if isinstance(found := results[-1], Violated):
            return found
    room = effort.proof_bytes - sum(each.stored_bytes for each in results if isinstance(each, Claim))
    for index, pending in enumerate(results):
        if isinstance(pending, Search):
            pending.effort = dataclasses.replace(effort, proof_bytes=room)
            result = results[index] = pending.finish()
            room -= result.stored_bytes if isinstance(result, Claim) else 0
            methods.add(pending.method)
            if isinstance(result, Violated) or (isinstance(result, Unknown) and result.timed_out):
                return _with_later_regions(result, results[index + 1 :])
    if unknown := [result for result in results if isinstance(result, Unknown)]:
        return unknown[0]
    if room < 0:
        return Unknown(TOO_LARGE, max(methods, key=_BY_STRENGTH.index))
    arguments = tuple(Argument("direct", (claim,)) for claim in results if isinstance(claim, Claim))
    return Proved(Certificate(arguments, problem.float32), max(methods, key=_BY_STRENGTH.index))


def _with_later_regions(result: Violated | Unknown, later: list[Result | Search]) -> Violated | Unknown:
    """The margin proved so far must hold for the regions that never had their turn as well."""
    if isinstance(result, Violated) or result.margin_at_least is None:
        return result
    bounds = [each.floor for each in later if isinstance(each, Search)]
    least = min([result.margin_at_least, *bounds])
    return dataclasses.replace(result, margin_at_least=least if math.isfinite(least) else None)
