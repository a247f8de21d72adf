"""Settling a problem: the ways of reuse, cheapest first, and then a full search."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from lapproof.offline_verify.audit.counterexample import confirm, confirm_anywhere
from lapproof.offline_verify.audit.rules import Rejected, audit
from lapproof.offline_verify.reuse.headroom import add_headroom, by_containment, with_margin
from lapproof.offline_verify.reuse.lipschitz import by_lipschitz
from lapproof.offline_verify.reuse.propositions import layer_boxes as states
from lapproof.offline_verify.reuse.propositions.network_abstraction import by_merged_network, merge_neurons
from lapproof.offline_verify.reuse.propositions.state_abstraction import abstract_states
from lapproof.offline_verify.reuse.replay import replay
from lapproof.offline_verify.reuse.task import ReuseTask, summed_problem
from lapproof.offline_verify.solver.bab import TOO_LARGE, Budget, solve
from lapproof.offline_verify.solver.result import Attempt, Inconclusive, SolveResult
from lapproof.offline_verify.spec.certificate import Argument, Certificate, Claim
from lapproof.offline_verify.spec.outcome import Outcome, Proved, Unknown, Violated
from lapproof.offline_verify.spec.problem import Problem
from lapproof.offline_verify.spec.proof_file import ProofRecord

PREPARE_S = 20.0  # for making the artifact that a chosen method needs and the stored proof lacks


def _by_replay(task: ReuseTask) -> Argument | Violated:
    claim, problem = task.whole_claim(), task.as_stored().problem
    result = replay(problem, claim, task.effort, task.same_network).result
    if isinstance(result, Claim):
        return Argument("direct", (result,), summed=task.stored.summed)
    if isinstance(result, Unknown):
        raise Inconclusive(result.reason)
    if found := confirm(task.problem, task.region, result.inputs, result.method):
        return found
    raise Inconclusive("the sum of the rows, which the stored proof is about, is no longer safe")


METHODS: dict[str, Callable[[ReuseTask], Argument | Violated]] = {
    "containment": by_containment,
    "prop3": by_lipschitz,
    "prop1": states.by_second_layer,
    "prop2": states.by_later_layer,
    "prop4": states.by_single_layers,
    "prop5": states.by_several_layers,
    "repair": states.by_repair,
    "prop6": by_merged_network,
    "replay": _by_replay,
}


@dataclass(frozen=True, eq=False)
class PreviousProof:
    record: ProofRecord
    same_network: bool
    problem: Problem | None = None  # that the record is about, where it is known


@dataclass(frozen=True)
class Plan:
    method: str | None = None  # try only this way of reuse
    headroom: bool = False
    audit: bool = False  # every certificate. One that no search or replay made is audited in any case
    search_s: float | None = None  # a time limit of its own for the full search, whatever reuse has spent


def prove(problem: Problem, earlier: PreviousProof | None, plan: Plan, effort: Budget) -> SolveResult:
    settled = SolveResult()
    if earlier and _reuse(problem, earlier, plan, effort, settled):
        return settled
    if plan.search_s is not None:
        effort = dataclasses.replace(effort, deadline=math.inf).within(plan.search_s)
    if not earlier and plan.method and plan.method in _FORMS:
        with settled.attempt(plan.method):
            settled.outcome = Proved(_in_form(problem, plan.method, effort), plan.method)
        if _passes(problem, settled, True):
            return settled
    with settled.attempt("search"):
        settled.outcome = solve(problem, effort)
    _add_headroom(problem, settled, plan, effort)
    if isinstance(settled.outcome, Proved) and not _passes(problem, settled, plan.audit):
        settled.outcome = Unknown(settled.attempts[-1].why_not, "search")
    return settled


def _reuse(
    problem: Problem, earlier: PreviousProof, plan: Plan, effort: Budget, settled: SolveResult
) -> bool:
    if earlier.record.witness is not None:
        with settled.attempt("stored witness"):
            settled.outcome = _stored_witness(problem, earlier.record)
        return isinstance(settled.outcome, Violated)
    stored = earlier.record.certificate
    if (
        stored is None
        or len(stored.arguments) != len(problem.regions)
        or not all(a.claims for a in stored.arguments)
    ):
        settled.attempts.append(
            Attempt("reuse", False, 0.0, "there is no stored proof for these input boxes")
        )
        return False
    if plan.method in _FORMS and earlier.problem and not _is_in_form(stored, plan.method):
        with settled.attempt(f"preparing {plan.method}"):
            stored = _in_form(earlier.problem, plan.method, effort)
    same_network = earlier.same_network and stored.float32 >= problem.float32
    tasks = [
        ReuseTask(dataclasses.replace(problem, regions=(region,)), argument, same_network, effort)
        for region, argument in zip(problem.regions, stored.arguments, strict=True)
    ]
    for method in [plan.method] if plan.method else METHODS:
        with settled.attempt(method):
            settled.outcome = _apply(method, tasks, problem.float32)
        if isinstance(settled.outcome, Violated):
            return True
        if method == "replay":
            _add_headroom(problem, settled, plan, effort)
        # Only replay works every bound out again. The others take the stored proof's word, so it is checked.
        if _passes(problem, settled, plan.audit or method != "replay"):
            return True
    return False


def _apply(method: str, tasks: list[ReuseTask], float32: bool) -> Outcome:
    arguments, used = [], 0
    for task in tasks:
        effort = dataclasses.replace(task.effort, proof_bytes=task.effort.proof_bytes - used)
        result = METHODS[method](dataclasses.replace(task, effort=effort))
        if isinstance(result, Violated):
            return result
        arguments.append(result)
        used += sum(claim.stored_bytes for claim in result.claims)
        if used > task.effort.proof_bytes:
            raise Inconclusive(TOO_LARGE)
    return Proved(Certificate(tuple(arguments), float32), method)


def _stored_witness(problem: Problem, record: ProofRecord) -> Violated:
    if record.witness is not None and (found := confirm_anywhere(problem, record.witness, "stored witness")):
        return found
    raise Inconclusive("it is not unsafe here")


def _passes(problem: Problem, settled: SolveResult, check: bool) -> bool:
    """Whether the outcome is a proof that stands. One that fails its audit is withdrawn."""
    if not isinstance(settled.outcome, Proved):
        return False
    started = time.perf_counter()
    try:
        if check:
            audit(problem, settled.outcome.certificate)
            settled.audited = True
    except Rejected as error:
        why_not = f"the auditor rejected its proof: {error}"
        settled.attempts[-1] = dataclasses.replace(settled.attempts[-1], settled=False, why_not=why_not)
        settled.outcome = Unknown(why_not, settled.outcome.method)
    settled.audit_s += time.perf_counter() - started
    return isinstance(settled.outcome, Proved)


def _add_headroom(problem: Problem, settled: SolveResult, plan: Plan, effort: Budget) -> None:
    if not plan.headroom or not isinstance(settled.outcome, Proved):
        return
    started, arguments = time.perf_counter(), []
    for region, argument in zip(problem.regions, settled.outcome.certificate.arguments, strict=True):
        part = dataclasses.replace(problem, regions=(region,))
        part = summed_problem(part) if argument.summed else part
        claim = add_headroom(
            part, argument.claims[0], settled.attempts[-1].seconds / len(problem.regions), effort
        )
        arguments.append(dataclasses.replace(argument, claims=(claim,)))
    settled.outcome = Proved(Certificate(tuple(arguments), problem.float32), settled.outcome.method)
    settled.headroom_s += time.perf_counter() - started


def _margin_argument(problem: Problem, effort: Budget) -> Argument:
    """On the sum of each case's rows if that is provable, since what cancels there needs no margin."""
    for part, is_summed in ((summed_problem(problem), True), (problem, False)):
        started = time.perf_counter()
        outcome = solve(part, effort.within(PREPARE_S / 4) if is_summed else effort)
        if isinstance(outcome, Proved):
            proof_s, (claim,) = time.perf_counter() - started, outcome.certificate.arguments[0].claims
            claim = with_margin(part, claim, effort.within(max(1.0, 2 * proof_s)), proof_s)
            return Argument("lipschitz", (claim,), summed=is_summed)
    raise Inconclusive("it could not be proved at all")


_FORMS: dict[str | None, tuple[str, Callable[[Problem, Budget], Argument]]] = {
    **dict.fromkeys(("prop1", "prop2", "prop4", "prop5", "repair"), ("chain", abstract_states)),
    "prop3": ("lipschitz", _margin_argument),
    "prop6": ("merged", merge_neurons),
}


def _is_in_form(certificate: Certificate, method: str | None) -> bool:
    return all(argument.rule == _FORMS[method][0] for argument in certificate.arguments)


def _in_form(problem: Problem, method: str | None, effort: Budget) -> Certificate:
    """A proof from scratch that leaves what the method needs: boxes, a margin or a merged network."""
    make, effort = _FORMS[method][1], effort.within(PREPARE_S)
    parts = (dataclasses.replace(problem, regions=(region,)) for region in problem.regions)
    return Certificate(tuple(make(part, effort) for part in parts), problem.float32)
