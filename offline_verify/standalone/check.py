"""From a network's file and a VNN-LIB file to a verdict, for the command and for programs."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

from lapproof.files import PathName, as_path
from lapproof.offline_verify.methods import METHODS, require_sensible
from lapproof.offline_verify.results import NetworkResult
from lapproof.offline_verify.solver.bab import Budget, SearchProgress
from lapproof.offline_verify.solver.result import Attempt, SolveResult
from lapproof.offline_verify.spec.formats.load import load_problem
from lapproof.offline_verify.spec.outcome import Proved, Unknown
from lapproof.offline_verify.spec.problem import Problem
from lapproof.offline_verify.spec.proof_file import ProofRecord, network_digest
from lapproof.offline_verify.standalone.checking import (
    audit_record,
    check,
    evidence_bytes,
    read_evidence,
    require_room,
)
from lapproof.offline_verify.workers import Workers
from lapproof.offline_verify.workers.interrupt import run_until
from lapproof.progress import Progress, silent
from lapproof.staging import require_new, write_new

T = TypeVar("T")
GRACE_S = 0.5  # in which a search stops by itself
_LAST_BOUNDS_S = 0.25


@dataclass(frozen=True)
class Asked:
    method: str | None = None
    float32: bool = False
    normalise: bool = True
    reuse: Path | None = None
    audit: bool = True


def check_network(
    network: PathName,
    vnnlib: PathName,
    *,
    timeout_s: float = 600.0,
    save_proof: PathName | None = None,
    reuse: PathName | None = None,
    method: str | None = None,
    float32: bool = False,
    normalise: bool = True,
    audit: bool = True,
    workers: int | Workers | None = 1,
    cluster: str | None = None,
    progress: Progress = silent,
) -> NetworkResult:
    """Prove or refute a VNN-LIB property of an ONNX or .nnet network, as `lapproof check` does.

    A proof counts once it has passed the auditor, within `timeout_s`. `audit=False` skips that.
    """
    require_sensible(method, METHODS, timeout_s)
    deadline = time.monotonic() + timeout_s
    if save_proof is not None:
        require_new(as_path(save_proof))
    asked = Asked(method, float32, normalise, None if reuse is None else as_path(reuse), audit)
    with Workers.given(workers, cluster, fresh=True) as pool:
        effort = Budget(deadline, pool)
        problem, settled = settle_files(as_path(network), as_path(vnnlib), asked, effort, progress)
    saved = None
    if save_proof is not None and problem and settled.evidence:
        saved = as_path(save_proof)
        write_new(saved, evidence_bytes(network_digest(problem.network), settled.evidence))
    return NetworkResult.of(
        settled.outcome,
        float32,
        audited=settled.audited,
        saved=saved and str(saved),
        solve_s=settled.solve_s,
        audit_s=settled.audit_s,
        attempts=[asdict(attempt) for attempt in settled.attempts],
    )


def settle_files(
    network: Path, vnnlib: Path, asked: Asked, effort: Budget, progress: Progress = silent
) -> tuple[Problem | None, SolveResult]:
    """The problem, if it was read in time, and its outcome."""
    started = time.perf_counter()
    if not (problem := _in_time(effort.deadline, lambda: _load(network, vnnlib, asked))):
        attempt = Attempt("reading the files", True, time.perf_counter() - started)
        return None, SolveResult(Unknown("the time limit was reached", attempt.method, True), [attempt])
    earlier = None if asked.reuse is None else read_evidence(asked.reuse)
    standing, started = SearchProgress(problem, progress), time.perf_counter()
    watched = dataclasses.replace(effort, watch=standing.note)
    if not (settled := _in_time(effort.deadline, lambda: check(problem, watched, asked.method, earlier))):
        attempt = Attempt("reuse or search" if earlier else "search", True, time.perf_counter() - started)
        settled = SolveResult(standing.timed_out(), [attempt])
    outcome = settled.outcome
    if isinstance(outcome, Unknown):
        if outcome.timed_out and outcome.margin_at_least is None:
            settled.outcome = dataclasses.replace(outcome, margin_at_least=_interval_margin(problem))
    elif asked.audit and not settled.audited:
        progress("Auditing", 0, None)
        settled = _audited(lambda: problem, settled, effort.deadline)
    return problem, settled


def audit_files(
    network: Path, vnnlib: Path, asked: Asked, claimed: SolveResult, deadline: float
) -> SolveResult:
    """What the evidence of a proof or a witness from elsewhere shows about these files."""
    return _audited(lambda: _load(network, vnnlib, asked), claimed, deadline)


def _load(network: Path, vnnlib: Path, asked: Asked) -> Problem:
    problem = load_problem(network, vnnlib, asked.float32, asked.normalise)
    require_room(problem, vnnlib)
    return problem


def _in_time(deadline: float, work: Callable[[], T]) -> T | None:
    """Whatever looks at no clock (reading, an audit, one very large step) is cut off after the deadline."""
    return run_until(lambda: time.monotonic() > deadline + GRACE_S, work)


def _audited(problem: Callable[[], Problem], claimed: SolveResult, deadline: float) -> SolveResult:
    started, claim, unaudited = time.perf_counter(), claimed.outcome, None
    found = _in_time(deadline, lambda: audit_record(problem(), ProofRecord.of(claim, "")))
    if found is None:
        found = Unknown("the time limit was reached during the audit", claim.method, True)
        unaudited = claim if isinstance(claim, Proved) else None
    return dataclasses.replace(
        claimed,
        outcome=dataclasses.replace(found, method=claim.method),
        audit_s=claimed.audit_s + time.perf_counter() - started,
        audited=not isinstance(found, Unknown),
        unaudited=unaudited,
    )


def _interval_margin(problem: Problem) -> float | None:
    """For a search that had no time for its first bounds. These cost little more than running the network."""
    from lapproof.offline_verify.solver.one_pass import least_margin

    until = time.monotonic() + _LAST_BOUNDS_S
    margin = run_until(lambda: time.monotonic() > until, lambda: least_margin(problem, "interval"))
    return margin if margin is not None and math.isfinite(margin) else None
