"""From a stored proof to a verdict, for the command and for programs."""

from __future__ import annotations

import time
from dataclasses import asdict

from lapproof.files import PathName, as_path
from lapproof.offline_verify.results import ModelResult, NetworkResult
from lapproof.offline_verify.spec.formats.load import load_problem
from lapproof.offline_verify.standalone.checking import ROBUST, audit_file, read_evidence
from lapproof.progress import Progress, silent


def audit_model(model: PathName, *, progress: Progress = silent) -> ModelResult:
    """Check the proof in a model's folder with no search, as `lapproof audit MODEL` does."""
    from lapproof.offline_verify.audit import (
        model as model_audit,  # a network's audit should not wait for these
    )
    from lapproof.vehicle.model.folder import load_model

    loaded, started = load_model(as_path(model)), time.perf_counter()
    return ModelResult(
        asdict(model_audit.audit_proofs(loaded, progress)) | {"audit_s": time.perf_counter() - started}
    )


def audit_network(
    proof: PathName, network: PathName, vnnlib: PathName, *, float32: bool = False, normalise: bool = True
) -> NetworkResult:
    """Check a proof or witness that `check_network` saved, as `lapproof audit P NET PROP` does."""
    problem = load_problem(as_path(network), as_path(vnnlib), float32, normalise)
    started = time.perf_counter()
    outcome = audit_file(problem, as_path(proof))
    return NetworkResult.of(outcome, float32, audit_s=time.perf_counter() - started)


def audit_robustness(proof: PathName, network: PathName) -> NetworkResult:
    """Check what `lapproof robust --save-proof` wrote, against the question that it holds."""
    from lapproof.offline_verify.robustness.evidence import audit_decision

    started, path = time.perf_counter(), as_path(proof)
    found = audit_decision(read_evidence(path, ROBUST), path, as_path(network))
    return NetworkResult.of(
        found.outcome,
        found.asked.float32,
        asked=found.asked.model_dump(),
        statement=found.asked.statement(),
        vacuous=True if found.vacuous and found.outcome.verdict == "proved" else None,
        audit_s=time.perf_counter() - started,
    )
