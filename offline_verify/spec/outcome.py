"""The three answers, each with its evidence."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

from lapproof.offline_verify.spec.certificate import Certificate
from lapproof.offline_verify.spec.network import Array

Verdict = Literal["proved", "violated", "unknown"]


@dataclass(frozen=True, eq=False)
class Proved:
    """Safe, by this certificate."""

    verdict: ClassVar[Verdict] = "proved"
    certificate: Certificate
    method: str


@dataclass(frozen=True, eq=False)
class Violated:
    """Unsafe, at this counterexample."""

    verdict: ClassVar[Verdict] = "violated"
    inputs: Array
    outputs: Array  # as the original file gives them, where there is one
    method: str


@dataclass(frozen=True)
class Unknown:
    """Neither a proof nor a counterexample was found."""

    verdict: ClassVar[Verdict] = "unknown"
    reason: str
    method: str
    timed_out: bool = False
    # How far the nearest point is from being unsafe, by the row that is furthest from holding there:
    margin_at_least: float | None = None  # as proved so far
    margin_at_most: float | None = None  # at the worst point that was found


Outcome = Proved | Violated | Unknown

# Of a property that holds whatever the weights are, and so needs no argument.
BY_CONSTRUCTION = Proved(Certificate((), True), "construction")
