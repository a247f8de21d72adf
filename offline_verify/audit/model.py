"""Checking the proof that a model carries, against the model's own head, domain and properties."""

from __future__ import annotations

from dataclasses import dataclass

from lapproof.offline_verify.continuous.verdict import (
    NOTHING_PROVED,
    is_substantial,
    model_verdict,
    stored_records,
)
from lapproof.offline_verify.robustness.car import robust_coverage, robust_obligations
from lapproof.offline_verify.robustness.proving import audit_answer
from lapproof.offline_verify.spec.obligations import ParsedHead, coverages, domain_of, obligations, try_head
from lapproof.offline_verify.spec.outcome import Outcome, Unknown
from lapproof.offline_verify.spec.proof_file import ProofRecord
from lapproof.offline_verify.spec.transforms import difference_problem
from lapproof.offline_verify.standalone.checking import audit_record
from lapproof.progress import Progress, silent
from lapproof.vehicle.model.model import Model
from lapproof.vehicle.model.proof_envelope import DIFFERENCE


@dataclass(frozen=True)
class Finding:
    name: str
    verdict: str
    by_construction: bool = False
    vacuous: bool = False
    reason: str | None = None


@dataclass(frozen=True)
class ModelAudit:
    verdict: str
    reason: str | None
    properties: list[Finding]


def audit_proofs(model: Model, progress: Progress = silent) -> ModelAudit:
    head, records = try_head(model.head), stored_records(model)
    if isinstance(head, str):
        return ModelAudit("unknown", head, [])
    owed = obligations(model, head)
    findings: list[Finding] = []
    substantial: list[bool] = []
    robust_owed = robust_obligations(model, head, records)
    for each, coverage in zip(owed, coverages(model, head, [each.property for each in owed]), strict=True):
        progress("Auditing", len(findings), len(owed) + len(robust_owed))
        name = each.property.name
        outcome = audit_record(each.problem, records.get(name)) if each.problem else None
        findings.append(_finding(name, outcome, coverage.vacuous))
        substantial.append(is_substantial(each, outcome is None, coverage.vacuous))
    for robust in robust_owed:
        progress("Auditing", len(findings), len(owed) + len(robust_owed))
        name, vacuous = robust.property.name, robust_coverage(model, robust).vacuous
        outcome = None if robust.by_construction() else audit_answer(robust.question, records.get(name))
        findings.append(_finding(name, outcome, vacuous))
        substantial.append(is_substantial(robust, outcome is None, vacuous))
    if DIFFERENCE in records:
        findings.append(
            _finding("change from the previous head", _audit_difference(model, head, records[DIFFERENCE]))
        )
    verdict = model_verdict([each.verdict for each in findings], substantial)
    if verdict == "proved" and (problem := model.proof_problem()):
        return ModelAudit("unknown", f"the car will not accept it: {problem}", findings)
    hollow = verdict == "unknown" and all(each.verdict == "proved" for each in findings)
    return ModelAudit(verdict, NOTHING_PROVED if hollow else None, findings)


def _finding(name: str, outcome: Outcome | None, vacuous: bool = False) -> Finding:
    reason = outcome.reason if isinstance(outcome, Unknown) else None
    return Finding(name, outcome.verdict if outcome else "proved", outcome is None, vacuous, reason)


def _audit_difference(model: Model, head: ParsedHead, record: ProofRecord) -> Outcome:
    try:
        before, form, limit = (
            ParsedHead(record.notes["previous_head"]),
            record.notes["form"],
            float(record.notes["at_most"]),
        )
        problem = difference_problem(before.network, head.network, *domain_of(model), form, limit)
    except (KeyError, TypeError, ValueError):
        return Unknown("it does not fit this head", "audit")
    if (before.range, before.clipped) != (head.range, head.clipped):
        return Unknown("the two heads have different clamps", "audit")
    return audit_record(problem, record)
