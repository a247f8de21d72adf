"""Settling a question: solve a relaxation, and tighten it wherever its witness turns out to be harmless."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from lapproof.offline_verify.prove import Plan, PreviousProof, prove
from lapproof.offline_verify.solver.bab import Budget
from lapproof.offline_verify.solver.result import Inconclusive, SolveResult
from lapproof.offline_verify.spec.network import Array
from lapproof.offline_verify.spec.outcome import Outcome, Proved, Unknown, Violated
from lapproof.offline_verify.spec.problem import Problem
from lapproof.offline_verify.spec.proof_file import ProofRecord, network_digest
from lapproof.offline_verify.spec.robustness import (
    FORMS,
    MAX_CUTS,
    Cut,
    Question,
    Relaxation,
    SameClass,
    confidence_problem,
    pair_of,
    pair_problem,
)
from lapproof.offline_verify.standalone.checking import audit_record

_DIGEST = "pair_network"
_FEW_NEURONS = 12  # up to here, splitting neurons beats splitting even a few inputs
_FIRST_FORM_SHARE = 0.3  # of the time
_TOO_CLOSE = "it is too close to call: the pairs that come nearest to breaking it do not when they are run"
_SPURIOUS = "its bound allowed a pair that is harmless when run"


@dataclass(frozen=True, eq=False)
class Answer:
    settled: SolveResult  # a witness holds x and then x'
    relaxation: Relaxation
    problem: Problem  # what a certificate in `settled` proves

    def notes(self) -> dict[str, Any]:
        """For the record that stores it, so that it can be audited and reused."""
        return self.relaxation.as_notes() | {_DIGEST: network_digest(self.problem.network)}


def settle_question(
    question: Question, effort: Budget, stored: ProofRecord | None = None, plan: Plan | None = None
) -> Answer:
    """A proof has always passed the auditor. `stored` is what an earlier answer to a like question left."""
    plan, total = dataclasses.replace(plan or Plan(), audit=True, search_s=None), SolveResult()
    known = stored and Relaxation.from_notes(stored.notes, question)
    relaxation = known or Relaxation()
    problem, earlier = pair_problem(question, relaxation), None
    if stored and stored.witness is not None:
        with total.attempt("stored witness"):
            total.outcome = _stored_witness(question, stored, "stored witness")
        if isinstance(total.outcome, Violated):
            return Answer(total, relaxation, problem)
    elif stored and known:
        earlier = PreviousProof(stored, stored.notes.get(_DIGEST) == network_digest(problem.network))
    layers = question.network.layers
    if sum(np.count_nonzero(each.leak < 1) for each in layers) <= _FEW_NEURONS and not any(
        each.smooth.any() for each in layers
    ):
        effort = dataclasses.replace(effort, splits="neurons")
    hasty = effort.within(_FIRST_FORM_SHARE * (effort.deadline - time.monotonic()))
    while True:
        step = prove(problem, earlier, plan, effort if relaxation.form == FORMS[-1] else hasty)
        outcome, tighter = _judge(question, relaxation, step.outcome)
        _add(total, step, outcome, bool(tighter))
        if not tighter:
            return Answer(total, relaxation, problem)
        relaxation, problem, earlier = tighter, pair_problem(question, tighter), None


def _judge(question: Question, relaxation: Relaxation, outcome: Outcome) -> tuple[Outcome, Relaxation | None]:
    """What the relaxation's outcome says of the question, and what to try next if that is nothing."""
    if isinstance(outcome, Proved):
        return outcome, None
    if isinstance(outcome, Violated):
        x, other = pair_of(outcome.inputs)
        if found := question.confirm(x, other, outcome.method):
            return found, None
        if isinstance(question.wanted, SameClass) and (
            cuts := _with_cut(relaxation.cuts, question.wanted, question.network(x))
        ):
            return Unknown(_SPURIOUS, outcome.method), Relaxation(relaxation.form, cuts)
        outcome = Unknown(_TOO_CLOSE if relaxation.form == FORMS[-1] else _SPURIOUS, outcome.method)
    # The margins are those of a relaxation's rows, and would mean nothing to the reader.
    outcome = Unknown(outcome.reason, outcome.method, outcome.timed_out)
    return outcome, None if relaxation.form == FORMS[-1] else Relaxation(FORMS[-1], relaxation.cuts)


def _with_cut(cuts: tuple[Cut, ...], wanted: SameClass, y: Array) -> tuple[Cut, ...] | None:
    """With one more, which rules out these logits. None if they are confident, or too nearly so."""
    cut = Cut.at(y, int(y.argmax()))
    row, limit = cut.row(wanted)
    return (*cuts, cut) if row @ y > limit and cut not in cuts and len(cuts) < MAX_CUTS else None


def _add(total: SolveResult, step: SolveResult, outcome: Outcome, goes_on: bool) -> None:
    *attempts, last = step.attempts
    if goes_on and isinstance(outcome, Unknown):
        last = dataclasses.replace(last, method="a looser form", settled=False, why_not=outcome.reason)
    if total.attempts and (total.attempts[-1].method, total.attempts[-1].why_not) == (
        last.method,
        last.why_not,
    ):
        last = dataclasses.replace(last, seconds=last.seconds + total.attempts.pop().seconds)
    total.outcome = outcome
    total.attempts += [*attempts, last]
    total.headroom_s += step.headroom_s
    total.audit_s += step.audit_s


def _stored_witness(question: Question, record: ProofRecord, method: str) -> Violated:
    pair = record.witness
    if pair is not None and len(pair) == 2 * question.network.inputs:
        x, other = np.split(pair, 2)
        if found := question.confirm(x, other, method):
            return found
    raise Inconclusive("the stored pair breaks nothing here")


def audit_answer(question: Question, record: ProofRecord | None) -> Outcome:
    """What the evidence shows about this question. Its problem is built here, not read from the record."""
    if record and record.witness is not None:
        try:
            return _stored_witness(question, record, "audit")
        except Inconclusive as reason:
            return Unknown(str(reason), "audit")
    relaxation = record and Relaxation.from_notes(record.notes, question)
    if not relaxation:
        return Unknown("there is no proof that fits this property", "audit")
    return audit_record(pair_problem(question, relaxation), record)


def reach_confidence(question: Question, wanted: SameClass, effort: Budget) -> Answer:
    """Violated with an input that reaches the confidence, or proved and audited if there is none."""
    total = SolveResult()
    cuts: tuple[Cut, ...] = ()
    while True:
        problem = confidence_problem(question, wanted, cuts)
        step = prove(problem, None, Plan(audit=True), effort)
        outcome, tighter = step.outcome, None
        if isinstance(outcome, Violated) and not all(
            wanted.is_confident(run(outcome.inputs)) for run in question.runs
        ):
            tighter = _with_cut(cuts, wanted, outcome.outputs)
            outcome = Unknown("the bound on softmax was too loose", outcome.method)
        _add(total, step, outcome, tighter is not None)
        if tighter is None:
            return Answer(total, Relaxation(cuts=cuts), problem)
        cuts = tighter
