"""A verdict with its vacuity, and the search for the strongest statement that can be proved."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from lapproof.offline_verify.robustness.proving import Answer, reach_confidence, settle_question
from lapproof.offline_verify.solver.bab import Budget
from lapproof.offline_verify.solver.result import Attempt, SolveResult
from lapproof.offline_verify.spec.certificate import Certificate
from lapproof.offline_verify.spec.outcome import Proved, Violated
from lapproof.offline_verify.spec.robustness import Question, SmallChange
from lapproof.progress import Progress, silent

_VACUITY_SHARE = 0.25  # of the time
_STEPS = 12  # halvings, at most


@dataclass(frozen=True, eq=False)
class Decision:
    settled: SolveResult
    vacuous: bool | None  # false given an input that reaches the confidence, true given a proof of none
    answer: Answer | None = None  # what the evidence is about; None if true by construction


def decide(question: Question, effort: Budget) -> Decision:
    if isinstance(question.wanted, SmallChange):
        if question.wanted.by_construction:
            return Decision(SolveResult(Proved(Certificate((), question.float32), "construction")), False)
        answer = settle_question(question, effort)
        return Decision(answer.settled, False, answer)
    left_s = effort.deadline - time.monotonic()
    reach = reach_confidence(question, question.wanted, effort.within(_VACUITY_SHARE * left_s))
    if isinstance(reach.settled.outcome, Proved):
        return Decision(reach.settled, True, reach)
    answer = settle_question(question, effort)
    answer.settled.attempts.insert(0, Attempt("vacuity", True, reach.settled.solve_s))
    reached = any(isinstance(each.settled.outcome, Violated) for each in (reach, answer))
    return Decision(answer.settled, False if reached else None, answer)


@dataclass(frozen=True)
class Scale:
    """The values to search, as a function of a position from 0, the easiest to prove, to 1."""

    at: Callable[[float], float]

    @staticmethod
    def geometric(easiest: float, hardest: float) -> Scale:
        return Scale(lambda place: float(f"{easiest * (hardest / easiest) ** place:.3g}"))

    @staticmethod
    def confidences(classes: int) -> Scale:
        """From 0.999999 down to 1 / classes, which excludes only a tie of all, evenly in log odds."""

        def at(place: float) -> float:
            doubt = 1 / (1 + 1e6 * (1e-6 / (classes - 1)) ** place)
            return float(round(1 - doubt, 2 - math.floor(math.log10(doubt))))

        return Scale(at)


@dataclass(frozen=True, eq=False)
class Strongest:
    value: float  # the hardest that was proved or, if none was, the easiest that was tried
    decision: Decision  # at that value
    violated_at: float | None  # the easiest with a witness: the truth lies between the two


def strongest(
    ask: Callable[[float], Question], scale: Scale, effort: Budget, progress: Progress = silent
) -> Strongest:
    """Bisect. A value that is not settled in its share of the time counts as one that cannot be proved."""
    value, violated_at = scale.at(0), None
    best = decide(ask(value), effort.within((effort.deadline - time.monotonic()) / 2))
    if not isinstance(best.settled.outcome, Proved):
        return Strongest(value, best, value if isinstance(best.settled.outcome, Violated) else None)
    easy, hard, place, tried = 0.0, 1.0, 1.0, {value}
    for step in range(_STEPS + 1):
        candidate, left_s = scale.at(place), effort.deadline - time.monotonic()
        if candidate in tried or left_s <= 0:
            break
        tried.add(candidate)
        progress("Values tried", step, _STEPS + 1)
        decision = decide(ask(candidate), effort.within(left_s / (_STEPS + 1 - step)))
        if isinstance(decision.settled.outcome, Proved):
            easy, value, best = place, candidate, decision
        else:
            hard = place
            violated_at = candidate if isinstance(decision.settled.outcome, Violated) else violated_at
        place = (easy + hard) / 2
    return Strongest(value, best, violated_at)
