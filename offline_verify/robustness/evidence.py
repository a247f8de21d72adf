"""The stored proof of a question about a network's file. It says what was asked, and is audited for that."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lapproof.errors import InputError
from lapproof.offline_verify.robustness.deciding import Decision
from lapproof.offline_verify.robustness.files import load_classifier
from lapproof.offline_verify.robustness.proving import audit_answer
from lapproof.offline_verify.spec.outcome import Outcome
from lapproof.offline_verify.spec.proof_file import ProofRecord, network_digest, write_records
from lapproof.offline_verify.spec.robustness import Relaxation, SameClass, confidence_problem
from lapproof.offline_verify.standalone.checking import ROBUST, audit_record


class Asked(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    version: Literal[1] = 1
    lower: list[float] = Field(min_length=1)
    upper: list[float] = Field(min_length=1)
    eps: Annotated[float, Field(gt=0)] | None  # None for any amount
    confidence: float = Field(gt=0, lt=1)
    sensitive: list[int] | None
    float32: bool
    normalise: bool

    def statement(self) -> str:
        which = self.sensitive or []
        who = f"input{'s' * (len(which) > 1)} {', '.join(map(str, which))} alone" if which else "each input"
        by = f"by up to {self.eps:g}" if self.eps else "by any amount"
        return f"changing {who} {by} keeps any class that had a confidence above {self.confidence}"


@dataclass(frozen=True, eq=False)
class Audited:
    asked: Asked
    outcome: Outcome
    vacuous: bool  # the proof is one that no input reaches the confidence


def decision_bytes(asked: Asked, decision: Decision) -> bytes:
    assert decision.answer is not None
    notes = decision.answer.notes() | {"asked": asked.model_dump(), "vacuous": bool(decision.vacuous)}
    digest = network_digest(decision.answer.problem.network)
    return write_records({ROBUST: ProofRecord.of(decision.settled.outcome, digest, **notes)})


def audit_decision(record: ProofRecord, source: Path, network: Path) -> Audited:
    try:
        asked = Asked.model_validate(record.notes.get("asked"))
    except ValidationError:
        raise InputError(
            f"{source}: its question is damaged, or of a newer format. Upgrade lapproof, or prove it again."
        ) from None
    classifier = load_classifier(network, asked.lower, asked.upper, asked.normalise, asked.float32)
    question = classifier.question(asked.eps or math.inf, asked.confidence, asked.sensitive or None)
    relaxation = Relaxation.from_notes(record.notes, question)
    if record.notes.get("vacuous") is True and record.certificate and relaxation:
        unreached = confidence_problem(question, SameClass(asked.confidence), relaxation.cuts)
        return Audited(asked, audit_record(unreached, record), True)
    return Audited(asked, audit_answer(question, record), False)
