"""From a network's file and a VNN-LIB file to a verdict, for the command and for programs."""

from __future__ import annotations

import dataclasses
import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from monitor.paths import PathName, as_path
from offline_verify.checking import check, evidence_bytes, read_evidence, require_room
from offline_verify.formats.load import load_problem
from offline_verify.methods import METHODS, require_sensible
from offline_verify.outcome import Unknown
from offline_verify.problem import Problem
from offline_verify.result import NetworkResult
from offline_verify.settled import Attempt, Settled
from offline_verify.solver.search import Effort
from offline_verify.solver.standing import Standing
from offline_verify.workers import Workers
from offline_verify.workers.interrupt import run_until
from vehicle.progress import Report, silent
from vehicle.staging import require_new, write_new

GRACE_S = 0.5  # in which a search stops by itself
_LAST_BOUNDS_S = 0.25


@dataclass(frozen=True)
class Asked:
    method: str | None = None
    float32: bool = False
    normalise: bool = True
    reuse: Path | None = None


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
    workers: int | Workers | None = 1,
    cluster: str | None = None,
    progress: Report = silent,
) -> NetworkResult:
    """Prove or refute a VNN-LIB property of an ONNX or .nnet network, as `lapproof check` does."""
    require_sensible(method, METHODS, timeout_s)
    deadline = time.monotonic() + timeout_s
    if save_proof is not None:
        require_new(as_path(save_proof))
    asked = Asked(method, float32, normalise, None if reuse is None else as_path(reuse))
    with Workers.given(workers, cluster, fresh=True) as pool:
        effort = Effort(deadline, pool)
        problem, settled = settle_files(as_path(network), as_path(vnnlib), asked, effort, progress)
    if save_proof is not None and problem and not isinstance(settled.outcome, Unknown):
        write_new(as_path(save_proof), evidence_bytes(problem, settled.outcome))
    attempts = [asdict(attempt) for attempt in settled.attempts]
    return NetworkResult.of(
        settled.outcome, float32, solve_s=settled.solve_s, audit_s=settled.audit_s, attempts=attempts
    )


def settle_files(
    network: Path, vnnlib: Path, asked: Asked, effort: Effort, report: Report = silent
) -> tuple[Problem | None, Settled]:
    """Whatever looks at no clock (reading, an audit, one very large step) is cut off after the deadline."""

    def overdue() -> bool:
        return time.monotonic() > effort.deadline + GRACE_S

    def load() -> Problem:
        problem = load_problem(network, vnnlib, asked.float32, asked.normalise)
        require_room(problem, vnnlib)
        return problem

    started = time.perf_counter()
    if not (problem := run_until(overdue, load)):
        attempt = Attempt("reading the files", True, time.perf_counter() - started)
        return None, Settled(Unknown("the time limit was reached", attempt.method, True), [attempt])
    earlier = None if asked.reuse is None else read_evidence(asked.reuse)
    standing, started = Standing(problem, report), time.perf_counter()
    watched = dataclasses.replace(effort, watch=standing.note)
    if not (settled := run_until(overdue, lambda: check(problem, watched, asked.method, earlier))):
        attempt = Attempt("reuse or search" if earlier else "search", True, time.perf_counter() - started)
        settled = Settled(standing.timed_out(), [attempt])
    outcome = settled.outcome
    if isinstance(outcome, Unknown) and outcome.timed_out and outcome.margin_at_least is None:
        settled.outcome = dataclasses.replace(outcome, margin_at_least=_interval_margin(problem))
    return problem, settled


def _interval_margin(problem: Problem) -> float | None:
    """For a search that had no time for its first bounds. These cost little more than running the network."""
    from offline_verify.solver.one_pass import least_margin

    until = time.monotonic() + _LAST_BOUNDS_S
    margin = run_until(lambda: time.monotonic() > until, lambda: least_margin(problem, "interval"))
    return margin if margin is not None and math.isfinite(margin) else None
