"""What verifying a model finds, and the rule by which its properties' verdicts make one."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lapproof.offline_verify.reuse.difference import Difference
from lapproof.offline_verify.robustness.car import RobustObligation
from lapproof.offline_verify.solver.result import SolveResult
from lapproof.offline_verify.spec.certificate import Certificate
from lapproof.offline_verify.spec.obligations import VACUOUS_BELOW, Coverage, Obligation
from lapproof.offline_verify.spec.outcome import Proved, outcome_facts
from lapproof.offline_verify.spec.proof_file import DamagedProof, ProofRecord, read_records
from lapproof.vehicle.model.model import WAYPOINT_WIDTH_PX, Model

NOTHING_PROVED = (
    "every property of the head that drives is vacuous or true by construction, "
    "so nothing has been proved of this network"
)


@dataclass(frozen=True, eq=False)
class PropertyResult:
    obligation: Obligation | RobustObligation
    coverage: Coverage
    settled: SolveResult | None  # None if true by construction
    headroom: float | None
    search_s: float | None  # what its last full search took, now or in an ancestor
    robustness: dict[str, Any] | None = None  # what a robustness property says, as JSON values
    notes: Mapping[str, Any] = field(default_factory=dict)  # what its record needs besides the evidence

    @property
    def substantial(self) -> bool:
        return is_substantial(self.obligation, self.settled is None, self.coverage.vacuous)

    @property
    def verdict(self) -> str:
        return self.settled.outcome.verdict if self.settled else "proved"

    def as_json(self) -> dict[str, Any]:
        settled = self.settled or SolveResult()
        outcome = settled.outcome if self.settled else Proved(Certificate((), True), "construction")
        return {
            "name": self.obligation.property.name,
            **outcome_facts(outcome),
            "by_construction": self.settled is None,
            "vacuous": self.coverage.vacuous,
            "coverage": self.coverage.share,
            "covered_frames": self.coverage.frames,
            "labels_agree": self.coverage.labels_agree,
            "solve_s": settled.solve_s,
            "audit_s": settled.audit_s,
            "full_search_s": self.search_s,
            "attempts": [dataclasses.asdict(attempt) for attempt in settled.attempts],
            "headroom": self.headroom,
            "robustness": self.robustness,
        }


@dataclass(frozen=True, eq=False)
class Verification:
    model: Model  # with this verdict and proof attached
    verdict: str
    properties: list[PropertyResult]
    solve_s: float  # from loaded inputs to verdict, without the audit
    unclamped: tuple[float, float] | None  # bounds on a clamped v before its clamp
    difference: Difference | None
    difference_s: float
    unreadable: str | None = None  # why the head could not be verified at all

    @property
    def audit_s(self) -> float:
        return sum(each.settled.audit_s for each in self.properties if each.settled)

    @property
    def headroom(self) -> float | None:
        left = [each.headroom for each in self.properties if each.headroom is not None]
        return min(left) if left and self.verdict == "proved" else None

    def as_json(self) -> dict[str, Any]:
        hollow = self.verdict == "unknown" and all(each.verdict == "proved" for each in self.properties)
        change = self.difference and {
            "at_most_px": self.difference.at_most * WAYPOINT_WIDTH_PX,
            "reached_before_clamp_px": self.difference.reached * WAYPOINT_WIDTH_PX,
            "solve_s": self.difference_s,
        }
        return {
            "verdict": self.verdict,
            "reason": self.unreadable or (NOTHING_PROVED if hollow else None),
            "solve_s": self.solve_s,
            "audit_s": self.audit_s,
            "properties": [each.as_json() for each in self.properties],
            "held_out_frames": len(self.model.held_out.labels),
            "unclamped_bounds": self.unclamped,
            "headroom": self.headroom,
            "difference": change,
        }


def why_empty(by_construction: bool, vacuous: bool) -> str | None:
    """Why a property of a model proves nothing by holding, or None if it proves something."""
    if by_construction:
        return "it is true by construction, whatever the weights are"
    if vacuous:
        return f"it is vacuous, since it covers under {VACUOUS_BELOW:.0%} of the held-out frames"
    return None


def is_substantial(owed: Obligation | RobustObligation, by_construction: bool, vacuous: bool) -> bool:
    """Whether the property, if it holds, proves something of the head that drives."""
    drives = isinstance(owed, Obligation) or owed.turns is None
    return drives and why_empty(by_construction, vacuous) is None


def model_verdict(verdicts: list[str], substantial: list[bool]) -> str:
    """The verdict on properties with these verdicts. `substantial` marks those that prove something."""
    if "violated" in verdicts:
        return "violated"
    return "proved" if set(verdicts) == {"proved"} and any(substantial) else "unknown"


def stored_records(previous: Model) -> dict[str, ProofRecord]:
    try:
        return read_records(previous.proof.certificates, "proof.bin") if previous.proof else {}
    except DamagedProof:
        return {}
