"""Robustness of a model, over its Flatten box. Here eps is a share of each neuron's width."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from lapproof.errors import InputError
from lapproof.offline_verify.reuse.headroom import headroom_left
from lapproof.offline_verify.robustness.proving import Answer
from lapproof.offline_verify.robustness.turns import TurnHead, fit_turn_head, turn_of
from lapproof.offline_verify.spec.obligations import Coverage, ParsedHead, domain_of
from lapproof.offline_verify.spec.outcome import Proved
from lapproof.offline_verify.spec.proof_file import ProofRecord
from lapproof.offline_verify.spec.properties import Robustness, parse_robustness
from lapproof.offline_verify.spec.robustness import Question, SameClass, SmallChange, log_odds_against
from lapproof.vehicle.model.model import WAYPOINT_WIDTH_PX, Model
from lapproof.vehicle.model.proof_envelope import TURN_HEAD


@dataclass(frozen=True, eq=False)
class RobustObligation:
    property: Robustness
    question: Question
    turns: TurnHead | None  # None in the regression form, which is about the head that drives
    problem: ClassVar[None] = None  # unlike an `Obligation`, it is no one problem over the domain

    def by_construction(self) -> bool:
        return isinstance(self.question.wanted, SmallChange) and self.question.wanted.by_construction

    def notes(self) -> dict[str, Any]:
        return {TURN_HEAD: self.turns.as_bytes()} if self.turns else {}


def robust_obligation(
    model: Model, head: ParsedHead, asked: Robustness, turns: TurnHead | None
) -> RobustObligation:
    """`turns` is fitted if the property needs it and there is none."""
    lower, upper = domain_of(model)
    radius = asked.eps * (upper - lower)
    if asked.confidence is not None:
        turns = turns or fit_turn_head(model.trained_on)
        question = Question(turns.network, lower, upper, radius, SameClass(asked.confidence), True, turns)
        return RobustObligation(asked, question, turns)
    assert asked.pixels is not None
    wanted = SmallChange(asked.pixels / WAYPOINT_WIDTH_PX, head.range)
    return RobustObligation(asked, Question(head.network, lower, upper, radius, wanted, True, head.run), None)


def robust_obligations(
    model: Model, head: ParsedHead, records: Mapping[str, ProofRecord]
) -> list[RobustObligation]:
    """Those that the model lists. The turn head is fitted once, and then passed on from proof to proof."""
    turns, found = stored_turn_head(model, records), []
    for asked in parse_robustness(model.properties, "properties.toml"):
        try:
            found.append(robust_obligation(model, head, asked, turns))
        except InputError as error:
            raise InputError(f"properties.toml: '{asked.name}': {error}") from None
        turns = turns or found[-1].turns
    return found


def stored_turn_head(model: Model, records: Mapping[str, ProofRecord]) -> TurnHead | None:
    inputs = model.bounds.flatten.size
    heads = (TurnHead.from_bytes(record.notes.get(TURN_HEAD), inputs) for record in records.values())
    return next(filter(None, heads), None)


def robust_coverage(model: Model, owed: RobustObligation) -> Coverage:
    """The held-out frames that are in the domain and above the confidence, if there is one."""
    features, labels = model.held_out.features, model.held_out.labels
    covered, agree = model.bounds.flatten.holds(features), None
    if owed.turns and isinstance(owed.question.wanted, SameClass):
        logits = owed.turns(features.astype(np.float64))
        covered &= log_odds_against(logits) < owed.question.wanted.log_odds
        right = (logits.argmax(axis=1) == turn_of(labels, owed.turns.edges))[covered]
        agree = float(right.mean()) if len(right) else None
    return Coverage(int(covered.sum()), int(covered.sum()) / max(len(labels), 1), agree)


def robust_headroom(owed: RobustObligation, answer: Answer) -> float | None:
    """In the domain's widths. Growing it by g on each side grows the radius by 2 g, all on one side."""
    outcome = answer.settled.outcome
    if not isinstance(outcome, Proved):
        return None
    return headroom_left(answer.problem, outcome.certificate) * min(0.5, 1 - owed.property.eps)


def robust_facts(model: Model, asked: Robustness) -> dict[str, Any]:
    return {
        "statement": asked.statement(),
        **asked.model_dump(exclude={"name"}),
        "frame_change": frame_change(model),
    }


def frame_change(model: Model) -> dict[str, float] | None:
    """The eps that it would take to span a held-out frame and the next: the median and 95th percentile."""
    width = model.bounds.flatten.width.astype(np.float64)
    steps = np.abs(np.diff(model.held_out.features, axis=0))[:, width > 0] / width[width > 0]
    if not steps.size:
        return None
    median, high = np.quantile(steps.max(axis=1), [0.5, 0.95]).tolist()
    return {"median": median, "p95": high} if math.isfinite(high) else None
