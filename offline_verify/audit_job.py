"""From a stored proof to a verdict, for the command and for programs."""

from __future__ import annotations

import time
from dataclasses import asdict

from monitor.paths import PathName, as_path
from offline_verify.checking import audit_file
from offline_verify.formats.load import load_problem
from offline_verify.result import ModelResult, NetworkResult


def audit_model(model: PathName) -> ModelResult:
    """Check the proof in a model's folder with no search, as `lapproof audit MODEL` does."""
    from offline_verify import model_audit  # a network's audit should not wait for these
    from vehicle.model_folder import load_model

    loaded, started = load_model(as_path(model)), time.perf_counter()
    return ModelResult(asdict(model_audit.audit_model(loaded)) | {"audit_s": time.perf_counter() - started})


def audit_network(
    proof: PathName, network: PathName, vnnlib: PathName, *, float32: bool = False, normalise: bool = True
) -> NetworkResult:
    """Check a proof or witness that `check_network` saved, as `lapproof audit P NET PROP` does."""
    problem = load_problem(as_path(network), as_path(vnnlib), float32, normalise)
    started = time.perf_counter()
    outcome = audit_file(problem, as_path(proof))
    return NetworkResult.of(outcome, float32, audit_s=time.perf_counter() - started)
