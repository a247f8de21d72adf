"""Proving a model's properties, from an earlier model's proof where there is one."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass

import numpy as np

from lapproof.offline_verify.audit.rules import Rejected, audit
from lapproof.offline_verify.continuous.verdict import PropertyResult, model_verdict, stored_records
from lapproof.offline_verify.continuous.verdict import Verification as Verification
from lapproof.offline_verify.prove import Plan, PreviousProof, prove
from lapproof.offline_verify.reuse.difference import Difference, bound_difference
from lapproof.offline_verify.reuse.headroom import headroom_left
from lapproof.offline_verify.robustness.car import (
    RobustObligation,
    robust_coverage,
    robust_facts,
    robust_headroom,
    robust_obligations,
)
from lapproof.offline_verify.robustness.proving import Answer, settle_question
from lapproof.offline_verify.solver.bab import MAX_PROOF_BYTES, Budget
from lapproof.offline_verify.solver.output_bounds import crown_bounds
from lapproof.offline_verify.solver.result import SolveResult
from lapproof.offline_verify.spec.obligations import (
    Coverage,
    Obligation,
    ParsedHead,
    coverages,
    domain_of,
    obligations,
    try_head,
)
from lapproof.offline_verify.spec.outcome import Proved
from lapproof.offline_verify.spec.proof_file import ProofRecord, network_digest, write_records
from lapproof.offline_verify.spec.transforms import difference_problem
from lapproof.offline_verify.workers import Workers
from lapproof.progress import Progress, silent
from lapproof.vehicle.model.model import Model, StoredProof
from lapproof.vehicle.model.proof_envelope import DIFFERENCE


@dataclass(frozen=True)
class Options:
    method: str | None = None
    from_scratch: bool = False
    headroom: bool = True
    timeout_s: float = 120.0  # for each property's reuse, and again for its full search
    workers: int | Workers | None = None


def prove_model(
    model: Model, previous: Model | None = None, options: Options | None = None, progress: Progress = silent
) -> Verification:
    """Every proof in the result has passed the auditor."""
    options = options or Options()
    if isinstance(head := try_head(model.head), str):
        unproved = _with_proof(model, "unknown", {})
        verification = Verification(unproved, "unknown", [], 0.0, None, None, 0.0, head)
        return dataclasses.replace(verification, model=_with_cost(verification))
    before = head if previous is None or previous.head == model.head else try_head(previous.head)
    if isinstance(before, str):
        before, previous = head, None
    with Workers.given(options.workers) as workers:
        results, solve_s = _prove(model, head, (previous, before), options, workers, progress)
        started = time.perf_counter()
        difference = None if before is head else _difference(model, before, head, workers)
        difference_s = time.perf_counter() - started
    verdict = model_verdict([r.verdict for r in results], [r.substantial for r in results])
    proved = _with_proof(model, verdict, _records(results, network_digest(head.network), difference, before))
    verification = Verification(
        proved, verdict, results, solve_s, _unclamped(model, head), difference, difference_s
    )
    return dataclasses.replace(verification, model=_with_cost(verification))


def _prove(
    model: Model,
    head: ParsedHead,
    old: tuple[Model | None, ParsedHead],
    options: Options,
    workers: Workers,
    progress: Progress,
) -> tuple[list[PropertyResult], float]:
    """Each property's result, and the seconds that they took without their audits."""
    previous, before = old
    inherited = stored_records(previous) if previous else {}
    stored = {} if options.from_scratch else inherited
    owed, robust = obligations(model, head), robust_obligations(model, head, inherited)
    old_owed = obligations(previous, before) if previous and stored and options.method else []
    old_problems = {each.property.name: each.problem for each in old_owed}
    plan = Plan(options.method, options.headroom, audit=True, search_s=options.timeout_s)
    started, digest, spent = time.perf_counter(), network_digest(head.network), list[SolveResult | None]()

    def next_effort() -> Budget:
        progress("Proving", len(spent), len(owed) + len(robust))
        proofs = [each.outcome for each in spent if each and isinstance(each.outcome, Proved)]
        room = MAX_PROOF_BYTES - sum(proof.certificate.stored_bytes for proof in proofs)
        return Budget(workers=workers, proof_bytes=room).within(options.timeout_s)

    for each in owed:
        name = each.property.name
        record = stored.get(name)
        earlier = PreviousProof(record, record.network == digest, old_problems.get(name)) if record else None
        spent.append(prove(each.problem, earlier, plan, next_effort()) if each.problem else None)
    answers = []
    for asked in robust:
        record, plain = stored.get(asked.property.name), asked.by_construction()
        answers.append(
            answer := None if plain else settle_question(asked.question, next_effort(), record, plan)
        )
        spent.append(answer.settled if answer else None)
    solve_s = time.perf_counter() - started - sum(each.audit_s for each in spent if each)
    progress("Proving", len(spent), len(spent))
    covered = coverages(model, head, [each.property for each in owed])
    results = [_result(*each, stored) for each in zip(owed, covered, spent[: len(owed)], strict=True)]
    results += [_robust_result(model, *each, stored) for each in zip(robust, answers, strict=True)]
    return results, solve_s


def _with_proof(model: Model, verdict: str, records: dict[str, ProofRecord]) -> Model:
    content = write_records(records, verdict=verdict, subject=model.subject_digest)
    return dataclasses.replace(model, proof=StoredProof(verdict, model.subject_digest, content))


def _records(
    results: list[PropertyResult], digest: str, difference: Difference | None, before: ParsedHead
) -> dict[str, ProofRecord]:
    records = {
        r.obligation.property.name: ProofRecord.of(r.settled.outcome, digest, search_s=r.search_s, **r.notes)
        for r in results
        if r.settled
    }
    if difference:
        notes = {"previous_head": before.content, "form": difference.form, "at_most": difference.at_most}
        records[DIFFERENCE] = ProofRecord(digest, difference.certificate, notes=notes)
    return records


def _result(
    owed: Obligation, coverage: Coverage, settled: SolveResult | None, stored: dict[str, ProofRecord]
) -> PropertyResult:
    if settled is None or owed.problem is None:
        return PropertyResult(owed, coverage, None, None, None)
    outcome = settled.outcome
    left = headroom_left(owed.problem, outcome.certificate) if isinstance(outcome, Proved) else None
    return PropertyResult(owed, coverage, settled, left, _search_s(settled, stored.get(owed.property.name)))


def _search_s(settled: SolveResult, record: ProofRecord | None) -> float | None:
    searches = [attempt.seconds for attempt in settled.attempts if attempt.method == "search"]
    return searches[0] if searches else record.notes.get("search_s") if record else None


def _robust_result(
    model: Model, owed: RobustObligation, answer: Answer | None, stored: dict[str, ProofRecord]
) -> PropertyResult:
    coverage, facts = robust_coverage(model, owed), robust_facts(model, owed.property)
    if answer is None:
        return PropertyResult(owed, coverage, None, None, None, facts)
    search_s = _search_s(answer.settled, stored.get(owed.property.name))
    notes = answer.notes() | owed.notes()
    return PropertyResult(
        owed, coverage, answer.settled, robust_headroom(owed, answer), search_s, facts, notes
    )


def _unclamped(model: Model, head: ParsedHead) -> tuple[float, float] | None:
    if not head.clipped:
        return None
    low, high = crown_bounds(head.network, *domain_of(model), float32=True)
    return (float(low[0]), float(high[0])) if np.isfinite(high[0] - low[0]) else None


def _difference(model: Model, before: ParsedHead, head: ParsedHead, workers: Workers) -> Difference | None:
    """Equal clamps bring two outputs no further apart, so the bound before them holds after them."""
    if before.range != head.range or before.clipped != head.clipped:
        return None
    found = bound_difference(
        before.network, head.network, *domain_of(model), Budget(workers=workers).within(10)
    )
    try:
        if found:
            audit(
                difference_problem(
                    before.network, head.network, *domain_of(model), found.form, found.at_most
                ),
                found.certificate,
            )
    except Rejected:
        return None
    return found


def _with_cost(verification: Verification) -> Model:
    data, model = verification.as_json(), verification.model
    cost = {
        **{key: data[key] for key in ("verdict", "solve_s", "audit_s", "headroom")},
        "methods": {each["name"]: each["method"] for each in data["properties"]},
        "difference_px": data["difference"] and data["difference"]["at_most_px"],
    }
    *earlier, last = model.history or ({"step": "verify"},)
    return dataclasses.replace(model, history=(*earlier, {**last, "digest": model.digest, "proof": cost}))
