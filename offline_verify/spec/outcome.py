"""The three answers, each with its evidence."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from lapproof.offline_verify.spec.certificate import Certificate
from lapproof.offline_verify.spec.network import Array


@dataclass(frozen=True, eq=False)
class Proved:
    verdict: ClassVar[str] = "proved"
    certificate: Certificate
    method: str


@dataclass(frozen=True, eq=False)
class Violated:
    verdict: ClassVar[str] = "violated"
    inputs: Array
    outputs: Array  # as the original file gives them, where there is one
    method: str


@dataclass(frozen=True)
class Unknown:
    verdict: ClassVar[str] = "unknown"
    reason: str
    method: str
    timed_out: bool = False
    # How far the nearest point is from being unsafe, by the row that is furthest from holding there:
    margin_at_least: float | None = None  # as proved so far
    margin_at_most: float | None = None  # at the worst point that was found


Outcome = Proved | Violated | Unknown


def outcome_facts(outcome: Outcome) -> dict[str, Any]:
    """The outcome as JSON values, with the same keys whatever the verdict."""
    facts: dict[str, Any] = {"verdict": outcome.verdict, "method": outcome.method}
    facts |= dict.fromkeys(("leaves", "witness", "witness_outputs", "reason", "margin"))
    if isinstance(outcome, Proved):
        return facts | {"leaves": sum(argument.leaves for argument in outcome.certificate.arguments)}
    if isinstance(outcome, Violated):
        return facts | {"witness": outcome.inputs.tolist(), "witness_outputs": outcome.outputs.tolist()}
    return facts | {"reason": outcome.reason, "margin": [outcome.margin_at_least, outcome.margin_at_most]}
