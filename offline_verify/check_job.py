"""From a network's file and a VNN-LIB file to a verdict, for the command and for programs."""

from __future__ import annotations

import time
from contextlib import nullcontext
from dataclasses import asdict

from monitor.paths import PathName, as_path
from offline_verify.checking import check, evidence_bytes, read_evidence, require_room
from offline_verify.formats.load import load_problem
from offline_verify.methods import METHODS, require_sensible
from offline_verify.outcome import Unknown
from offline_verify.result import NetworkResult
from offline_verify.settled import Attempt, Settled
from offline_verify.solver.alarm import cut_off
from offline_verify.solver.search import Effort
from offline_verify.solver.workers import Workers
from vehicle.staging import require_new, write_new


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
    workers: int | None = 1,
    alarm: bool = False,
) -> NetworkResult:
    """Prove or refute a VNN-LIB property of an ONNX or .nnet network, as `lapproof check` does.

    The search looks at the clock between its steps. With `alarm`, which is for the main thread only,
    SIGALRM also ends whatever else outlasts `timeout_s`.
    """
    require_sensible(method, METHODS, timeout_s, workers)
    deadline = time.monotonic() + timeout_s
    if save_proof is not None:
        require_new(as_path(save_proof))
    step, started, settled = "reading the files", time.perf_counter(), None
    with Workers(workers) as pool, cut_off(deadline) if alarm else nullcontext():
        problem = load_problem(as_path(network), as_path(vnnlib), float32, normalise)
        require_room(problem, as_path(vnnlib))
        earlier = None if reuse is None else read_evidence(as_path(reuse))
        step, started = "reuse or search" if earlier else "search", time.perf_counter()
        settled = check(problem, Effort(deadline, pool), method, earlier)
    if settled is None:
        attempt = Attempt(step, True, time.perf_counter() - started)
        settled = Settled(Unknown("the time limit was reached", step, timed_out=True), [attempt])
    if save_proof is not None and not isinstance(settled.outcome, Unknown):
        write_new(as_path(save_proof), evidence_bytes(problem, settled.outcome))
    attempts = [asdict(attempt) for attempt in settled.attempts]
    return NetworkResult.of(
        settled.outcome, float32, solve_s=settled.solve_s, audit_s=settled.audit_s, attempts=attempts
    )
