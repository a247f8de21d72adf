"""Checking the proof that a model carries, against the model's own head, domain and properties."""

from __future__ import annotations

from dataclasses import dataclass

from offline_verify.checking import audit_record
from offline_verify.derived import difference_problem
from offline_verify.model_problems import Head, coverages, domain_of, obligations, try_head
from offline_verify.model_verdict import NOTHING_PROVED, is_substantial, model_verdict, stored_records
from offline_verify.outcome import Outcome, Unknown
from offline_verify.proof_file import Record
from offline_verify.robustness.car import robust_coverage, robust_obligations
from offline_verify.robustness.proving import audit_answer
from vehicle.model import Model
from vehicle.progress import Report, silent
from vehicle.proof_envelope import DIFFERENCE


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


def audit_model(model: Model, report: Report = silent) -> ModelAudit:
    head, records = try_head(model.head), stored_records(model)
    if isinstance(head, str):
        return ModelAudit("unknown", head, [])
    owed = obligations(model, head)
    findings: list[Finding] = []
    substantial: list[bool] = []
    robust_owed = robust_obligations(model, head, records)
    for each, coverage in zip(owed, coverages(model, head, [each.property for each in owed]), strict=True):
        report("Auditing", len(findings), len(owed) + len(robust_owed))
        name = each.property.name
        outcome = audit_record(each.problem, records.get(name)) if each.problem else None
        findings.append(_finding(name, outcome, coverage.vacuous))
        substantial.append(is_substantial(each, outcome is None, coverage.vacuous))
    for robust in robust_owed:
        report("Auditing", len(findings), len(owed) + len(robust_owed))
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


def _audit_difference(model: Model, head: Head, record: Record) -> Outcome:
    try:
        before, form, limit = (
            Head(record.notes["previous_head"]),
            record.notes["form"],
            float(record.notes["at_most"]),
        )
        problem = difference_problem(before.network, head.network, *domain_of(model), form, limit)
    except (KeyError, TypeError, ValueError):
        return Unknown("it does not fit this head", "audit")
    if (before.range, before.clipped) != (head.range, head.clipped):
        return Unknown("the two heads have different clamps", "audit")
    return audit_record(problem, record)
