"""Deciding a robustness question by counterexample-guided abstraction refinement (CEGAR).

A relaxation goes to the dispatcher, and is tightened wherever its counterexample turns out to be spurious.
"""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from lapproof.offline_verify.prove import STORED_COUNTEREXAMPLE, Options, PreviousProof, prove
from lapproof.offline_verify.solver.bab import Budget
from lapproof.offline_verify.solver.result import Attempt, Inconclusive, SolveResult
from lapproof.offline_verify.spec.network import Array
from lapproof.offline_verify.spec.outcome import BY_CONSTRUCTION, Outcome, Proved, Unknown, Violated
from lapproof.offline_verify.spec.problem import Problem
from lapproof.offline_verify.spec.proof_file import ProofRecord, network_digest
from lapproof.offline_verify.spec.robustness import (
    FORMS,
    MAX_CUTS,
    Cut,
    Question,
    Relaxation,
    SameClass,
    SmallChange,
    confidence_problem,
    pair_of,
)

_DIGEST = "pair_network"
_FEW_NEURONS = 12  # up to here, splitting neurons beats splitting even a few inputs
_FIRST_FORM_SHARE = 0.3  # of the time
_VACUITY_SHARE = 0.25
_TOO_CLOSE = "it is too close to call: the pairs that come nearest to breaking it do not when they are run"
_SPURIOUS = "its bound allowed a pair that is harmless when run"
_NO_HEADROOM = Options(headroom=False)


@dataclass(frozen=True, eq=False)
class Refinement:
    """Where refining ended. A counterexample in `result` holds x and then x'."""

    result: SolveResult
    relaxation: Relaxation
    problem: Problem  # what a certificate in `result` proves
    vacuous: bool | None = (
        None  # false given an input that reaches the confidence, true given a proof of none
    )

    def notes(self) -> dict[str, Any]:
        """What the record that stores it needs, so that it can be audited and reused."""
        return self.relaxation.as_notes() | {_DIGEST: network_digest(self.problem.network)}


def prove_question(
    question: Question, budget: Budget, stored: ProofRecord | None = None, options: Options = _NO_HEADROOM
) -> Refinement:
    """The question's outcome. `stored` is the evidence for an earlier, like question."""
    total, previous = SolveResult(), None
    known = Relaxation.from_notes(stored.notes, question) if stored else None
    relaxation = known or Relaxation()
    problem = question.relaxed(relaxation)
    if stored and stored.witness is not None:
        with total.attempt(STORED_COUNTEREXAMPLE):
            confirmed = question.confirm(stored.witness, STORED_COUNTEREXAMPLE)
            if confirmed is None:
                raise Inconclusive("the stored pair breaks nothing here")
            total.outcome = confirmed
        if isinstance(total.outcome, Violated):
            return Refinement(total, relaxation, problem)
    elif stored and known:
        previous = PreviousProof(stored, stored.notes.get(_DIGEST) == network_digest(problem.network))
    layers = question.network.layers
    relus = sum(np.count_nonzero(layer.negative_slope < 1) for layer in layers)
    if relus <= _FEW_NEURONS and not any(layer.is_smooth.any() for layer in layers):
        budget = dataclasses.replace(budget, splits="neurons")
    hasty = budget.within(_FIRST_FORM_SHARE * (budget.deadline - time.monotonic()))
    while True:
        step = prove(problem, previous, options, budget if relaxation.form == FORMS[-1] else hasty)
        outcome, tighter = _refine(question, relaxation, step.outcome)
        _add(total, step, outcome, tighter is not None)
        if tighter is None:
            return Refinement(total, relaxation, problem)
        relaxation, problem, previous = tighter, question.relaxed(tighter), None


def decide(question: Question, budget: Budget) -> Refinement:
    """`prove_question`, and whether the question is vacuous. If it is, that is what has been proved."""
    if isinstance(question.wanted, SmallChange):
        if question.wanted.by_construction:
            nothing = Problem(question.network, ())
            return Refinement(SolveResult(BY_CONSTRUCTION), Relaxation(), nothing, vacuous=False)
        return dataclasses.replace(prove_question(question, budget), vacuous=False)
    left_s = budget.deadline - time.monotonic()
    reach = _reach_confidence(question, question.wanted, budget.within(_VACUITY_SHARE * left_s))
    if isinstance(reach.result.outcome, Proved):
        return dataclasses.replace(reach, vacuous=True)
    found = prove_question(question, budget)
    found.result.attempts.insert(0, Attempt("vacuity", True, reach.result.solve_s))
    reached = isinstance(reach.result.outcome, Violated) or isinstance(found.result.outcome, Violated)
    return dataclasses.replace(found, vacuous=False if reached else None)


def _reach_confidence(question: Question, wanted: SameClass, budget: Budget) -> Refinement:
    """Violated with an input that reaches the confidence, or proved if there is none."""
    total = SolveResult()
    cuts: tuple[Cut, ...] = ()
    while True:
        problem = confidence_problem(question, wanted, cuts)
        step = prove(problem, None, _NO_HEADROOM, budget)
        outcome, tighter = step.outcome, None
        if isinstance(outcome, Violated) and not all(
            wanted.is_confident(run(outcome.inputs)) for run in question.runs
        ):
            tighter = _with_cut(cuts, wanted, outcome.outputs)
            outcome = Unknown("the bound on softmax was too loose", outcome.method)
        _add(total, step, outcome, tighter is not None)
        if tighter is None:
            return Refinement(total, Relaxation(cuts=cuts), problem)
        cuts = tighter


def _refine(
    question: Question, relaxation: Relaxation, outcome: Outcome
) -> tuple[Outcome, Relaxation | None]:
    """What the relaxation's outcome says of the question, and what to try next if that is nothing."""
    if isinstance(outcome, Proved):
        return outcome, None
    is_last = relaxation.form == FORMS[-1]
    if isinstance(outcome, Violated):
        x, other = pair_of(outcome.inputs)
        if confirmed := question.confirm(np.r_[x, other], outcome.method):
            return confirmed, None
        if isinstance(question.wanted, SameClass):
            cuts = _with_cut(relaxation.cuts, question.wanted, question.network(x))
            if cuts:
                return Unknown(_SPURIOUS, outcome.method), Relaxation(relaxation.form, cuts)
        outcome = Unknown(_TOO_CLOSE if is_last else _SPURIOUS, outcome.method)
    # The margins are those of a relaxation's rows, and would mean nothing to the reader.
    outcome = Unknown(outcome.reason, outcome.method, outcome.timed_out)
    return outcome, None if is_last else Relaxation(FORMS[-1], relaxation.cuts)


def _with_cut(cuts: tuple[Cut, ...], wanted: SameClass, y: Array) -> tuple[Cut, ...] | None:
    """The cuts and one more, which rules out these logits. None if they are confident, or too nearly so."""
    cut = Cut.at(y, int(y.argmax()))
    row, limit = cut.row(wanted)
    return (*cuts, cut) if row @ y > limit and cut not in cuts and len(cuts) < MAX_CUTS else None


def _add(total: SolveResult, step: SolveResult, outcome: Outcome, goes_on: bool) -> None:
    """Add one round to the total. Rounds that fail for one reason are listed as one attempt."""
    *attempts, last = step.attempts
    if goes_on and isinstance(outcome, Unknown):
        last = dataclasses.replace(last, method="a looser form", settled=False, why_not=outcome.reason)
    before = total.attempts[-1] if total.attempts else None
    if before and before.method == last.method and before.why_not == last.why_not:
        last = dataclasses.replace(last, seconds=last.seconds + total.attempts.pop().seconds)
    total.outcome = outcome
    total.attempts += [*attempts, last]
    total.headroom_s += step.headroom_s
    total.audit_s += step.audit_s
