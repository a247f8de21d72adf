"""The verifier and the auditor on standard files."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from lapproof.errors import InputError
from lapproof.files import read_file
from lapproof.offline_verify.solver.bab import Budget, solve
from lapproof.offline_verify.solver.result import SolveResult
from lapproof.offline_verify.spec.outcome import Outcome, Proved, Unknown, Violated
from lapproof.offline_verify.spec.problem import Problem
from lapproof.offline_verify.spec.proof_file import (
    DamagedProof,
    ProofRecord,
    network_digest,
    read_records,
    write_records,
)
from lapproof.vehicle.model.proof_envelope import MAX_BYTES

CHECK, ROBUST = "check", "robust"  # the one record of a file, by the command that wrote it
MAX_CASE_NUMBERS = 20_000_000  # for one box, on all of whose cases a search starts at once: 1 to 2 GB


def check(
    problem: Problem, effort: Budget, method: str | None = None, earlier: ProofRecord | None = None
) -> SolveResult:
    """`method` is a kind of bound, a kind of splitting or a way of reuse. Only what it needs is loaded."""
    if method in ("inputs", "neurons"):
        effort, method = (
            dataclasses.replace(effort, splits="inputs" if method == "inputs" else "neurons"),
            None,
        )
    settled = SolveResult()
    if method in ("interval", "symbolic", "linear", "optimised"):
        from lapproof.offline_verify.solver.one_pass import by_bounds

        with settled.attempt("search"):
            settled.outcome = by_bounds(problem, method, effort)
    elif method or earlier:
        from lapproof.offline_verify.prove import Plan, PreviousProof, prove

        before = (
            PreviousProof(earlier, earlier.network == network_digest(problem.network)) if earlier else None
        )
        settled = prove(problem, before, Plan(method), effort)
    else:
        with settled.attempt("search"):
            settled.outcome = solve(problem, effort)
    return settled


def require_room(problem: Problem, source: Path) -> None:
    network = problem.network
    neurons = network.inputs + sum(layer.size for layer in network.layers)
    for region in problem.regions:
        named = any(case.inputs is not None for case in region.cases)
        rows = max((len(case.limits) for case in region.cases), default=0)
        most = MAX_CASE_NUMBERS // (neurons + rows * (network.outputs + named * network.inputs) // 4)
        if len(region.cases) > most:
            raise InputError(
                f"{source}: one box has {len(region.cases)} cases, and with this network memory allows "
                f"{most}. Split it into several files."
            )


def evidence_bytes(digest: str, outcome: Proved | Violated) -> bytes:
    return write_records({CHECK: ProofRecord.of(outcome, digest)})


def result_file_text(outcome: Outcome) -> str:
    from lapproof.offline_verify.spec.formats.vnnlib_writer import result_text

    if isinstance(outcome, Violated):
        return result_text("sat", outcome.inputs, outcome.outputs)
    return result_text(
        "unsat" if isinstance(outcome, Proved) else "timeout" if outcome.timed_out else "unknown"
    )


def read_evidence(path: Path, command: str = CHECK) -> ProofRecord:
    if path.is_dir():
        raise InputError(f"{path}: is a folder. Give a file that 'lapproof {command} --save-proof' wrote.")
    records = read_records(read_file(path, MAX_BYTES, "No proof is. Check the path."), str(path))
    if list(records) == [command]:
        return records[command]
    if list(records) in ([CHECK], [ROBUST]):
        (maker,) = records
        files = "P NET PROP" if maker == CHECK else "P NET"
        raise InputError(
            f"{path}: this is a proof from '{maker}'. It is checked by 'lapproof audit {files}'."
        )
    raise InputError(
        f"{path}: this is a model's proof. Use 'lapproof audit MODEL' or 'verify --previous MODEL'."
    )


def audit_file(problem: Problem, path: Path) -> Outcome:
    try:
        return audit_record(problem, read_evidence(path))
    except DamagedProof as error:
        return Unknown(str(error), "audit")


def audit_record(problem: Problem, record: ProofRecord | None) -> Outcome:
    """What the evidence shows about this problem, whatever problem it was made for."""
    from lapproof.offline_verify.audit.counterexample import confirm_anywhere
    from lapproof.offline_verify.audit.rules import Rejected, audit

    if record and record.certificate:
        try:
            audit(problem, record.certificate)
        except Rejected as error:
            return Unknown(f"the proof is rejected: {error}", "audit")
        return Proved(record.certificate, "audit")
    if record and record.witness is not None:
        return confirm_anywhere(problem, record.witness, "audit") or Unknown(
            "the witness is not unsafe when it is run", "audit"
        )
    return Unknown("there is no proof", "audit")
