"""`check` on one instance: from a network's file and a VNN-LIB file to a verdict, within a time limit."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from lapproof.errors import InputError
from lapproof.files import PathName, as_path
from lapproof.offline_verify.audit.results import NetworkResult, arithmetic_of, fields_of
from lapproof.offline_verify.methods import CHECK_TIMEOUT_S, METHODS, require_method, require_time
from lapproof.offline_verify.prove import Options, PreviousProof, prove
from lapproof.offline_verify.solver.bab import Budget, SearchProgress
from lapproof.offline_verify.solver.result import Attempt, SolveResult
from lapproof.offline_verify.spec.formats.load import load_problem
from lapproof.offline_verify.spec.outcome import Proved, Unknown, Violated
from lapproof.offline_verify.spec.problem import Problem
from lapproof.offline_verify.spec.proof_file import (
    CHECK,
    ProofRecord,
    network_digest,
    read_evidence,
    write_records,
)
from lapproof.offline_verify.standalone.result_file import clear_result_file, result_file_text
from lapproof.offline_verify.workers import Workers
from lapproof.offline_verify.workers.interrupt import run_until
from lapproof.progress import Progress, silent
from lapproof.staging import require_new, write_new

T = TypeVar("T")
GRACE_S = 0.5  # in which a search stops by itself
MAX_CASE_NUMBERS = 20_000_000  # for one box, on all of whose cases a search starts at once: 1 to 2 GB
_LAST_BOUNDS_S = 0.25


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CheckResult(NetworkResult):
    """The verdict on one instance, and how it was reached."""

    audited: bool
    saved: Path | None  # the file of the proof or the counterexample, if it was written
    solve_s: float
    attempts: list[Attempt]

    def _details(self) -> Iterator[str]:
        yield from super()._details()
        if self.proved and not self.audited:
            yield "NOT AUDITED"


def check_network(
    network: PathName,
    vnnlib: PathName,
    *,
    timeout_s: float = CHECK_TIMEOUT_S,
    save_proof: PathName | None = None,
    result_file: PathName | None = None,
    reuse: PathName | None = None,
    method: str | None = None,
    float32: bool = False,
    normalise: bool = True,
    audit: bool = True,
    workers: int | Workers | None = 1,
    cluster: str | None = None,
    progress: Progress = silent,
) -> CheckResult:
    """Prove or refute a VNN-LIB property of a network, as `lapproof check NET PROP` does.

    Args:
        network: An ONNX or .nnet file.
        vnnlib: A VNN-LIB file of what is unsafe.
        timeout_s: For the search and its audit together.
        save_proof: A new file for the proof or the counterexample.
        result_file: A file for the result in VNN-COMP's format. It may replace an earlier result.
        reuse: The saved proof of a similar problem, to start from.
        method: One kind of bound, of splitting or of reuse. See `lapproof check --help`.
        float32: Cover the rounding of float32 too, not only real numbers.
        normalise: Apply the clipping and scaling in a .nnet file's header.
        audit: Count a proof only once it has passed the auditor.
        workers: How many local processes to use; None is one a core.
        cluster: The address of a Dask scheduler, whose workers are used instead.
        progress: Called with a stage's name, the steps done and the steps in all.

    Returns:
        The verdict. If it is violated, `witness` is the counterexample.

    Example:
        >>> check_network("net.onnx", "prop.vnnlib", timeout_s=60, save_proof="prop.proof").verdict
        'proved'
    """
    deadline = time.monotonic() + timeout_s
    proof_path, result_path, reuse_path = (
        None if name is None else as_path(name) for name in (save_proof, result_file, reuse)
    )
    if result_path:
        clear_result_file(result_path, proof_path)
    require_method(method, METHODS)
    require_time(timeout_s)
    if proof_path:
        require_new(proof_path)
    files = ProblemFiles(as_path(network), as_path(vnnlib), float32, normalise)
    options = Options(method, headroom=False, audit=audit)
    with Workers.given(workers, cluster, fresh=True) as pool:
        problem, solved = solve_files(files, options, Budget(deadline, pool), reuse_path, progress)
    saved = None
    if proof_path and problem and solved.evidence:
        write_new(proof_path, evidence_bytes(network_digest(problem.network), solved.evidence))
        saved = proof_path
    if result_path:
        result_path.parent.mkdir(parents=True, exist_ok=True)
        result_path.write_text(result_file_text(solved.outcome))
    return CheckResult(
        **fields_of(solved.outcome),
        arithmetic=arithmetic_of(float32),
        audited=solved.audited,
        saved=saved,
        solve_s=solved.solve_s,
        audit_s=solved.audit_s,
        attempts=solved.attempts,
    )


class ProblemFiles(NamedTuple):
    """The two files of a problem, and how they are to be read."""

    network: Path
    vnnlib: Path
    float32: bool
    normalise: bool

    def load(self) -> Problem:
        """The problem, unless a search of it would not fit in memory."""
        problem = load_problem(self.network, self.vnnlib, self.float32, self.normalise)
        network = problem.network
        neurons = network.inputs + sum(layer.size for layer in network.layers)
        for region in problem.regions:
            names_inputs = any(case.inputs is not None for case in region.cases)
            columns = network.outputs + (network.inputs if names_inputs else 0)
            rows = max((len(case.limits) for case in region.cases), default=0)
            most = MAX_CASE_NUMBERS // (neurons + rows * columns // 4)
            if len(region.cases) > most:
                raise InputError(
                    f"{self.vnnlib}: one box has {len(region.cases)} cases, and with this network memory "
                    f"allows {most}. Split it into several files."
                )
        return problem


def solve_files(
    files: ProblemFiles,
    options: Options,
    budget: Budget,
    reuse: Path | None = None,
    progress: Progress = silent,
) -> tuple[Problem | None, SolveResult]:
    """The problem, if it was read in time, and its outcome."""
    started = time.perf_counter()
    problem = _in_time(budget.deadline, files.load)
    if problem is None:
        attempt = Attempt("reading the files", True, time.perf_counter() - started)
        return None, SolveResult(Unknown("the time limit was reached", attempt.method, True), [attempt])
    previous = None
    if reuse:
        record = read_evidence(reuse)
        previous = PreviousProof(record, record.network == network_digest(problem.network))
    so_far, started = SearchProgress(problem, progress), time.perf_counter()
    watched = dataclasses.replace(budget, watch=so_far.note)
    # The audit is a step of its own, so that a proof whose audit runs out of time can still be saved.
    unaudited = dataclasses.replace(options, audit=False)
    solved = _in_time(budget.deadline, lambda: prove(problem, previous, unaudited, watched))
    if solved is None:
        attempt = Attempt("reuse or search" if previous else "search", True, time.perf_counter() - started)
        solved = SolveResult(so_far.timed_out(), [attempt])
    outcome = solved.outcome
    if isinstance(outcome, Unknown):
        if outcome.timed_out and outcome.margin_at_least is None:
            solved.outcome = dataclasses.replace(outcome, margin_at_least=_interval_margin(problem))
    elif options.audit:
        progress("Auditing", 0, None)
        solved = audit_in_time(lambda: problem, solved, budget.deadline)
    return problem, solved


def audit_in_time(problem: Callable[[], Problem], claimed: SolveResult, deadline: float) -> SolveResult:
    """The result with the outcome that its evidence bears out. Getting the problem counts as auditing."""
    from lapproof.offline_verify.audit.evidence import audit_outcome

    started, claim, unaudited = time.perf_counter(), claimed.outcome, None
    found = _in_time(deadline, lambda: audit_outcome(problem(), claim))
    if found is None:
        found = Unknown("the time limit was reached during the audit", claim.method, True)
        unaudited = claim if isinstance(claim, Proved) else None
    return dataclasses.replace(
        claimed,
        outcome=found,
        audit_s=claimed.audit_s + time.perf_counter() - started,
        audited=not isinstance(found, Unknown),
        unaudited=unaudited,
    )


def evidence_bytes(digest: str, outcome: Proved | Violated) -> bytes:
    """The content of a proof file for `audit_network`. `digest` is the network's."""
    return write_records({CHECK: ProofRecord.of(outcome, digest)})


def _in_time(deadline: float, work: Callable[[], T]) -> T | None:
    """What `work` returns, or None if it had to be cut off after the deadline.

    Reading, an audit and one very large step look at no clock.
    """
    return run_until(lambda: time.monotonic() > deadline + GRACE_S, work)


def _interval_margin(problem: Problem) -> float | None:
    """The margin by IBP, for a search that had no time for its first bounds. It costs about one run."""
    from lapproof.offline_verify.solver.one_pass import least_margin

    until = time.monotonic() + _LAST_BOUNDS_S
    margin = run_until(lambda: time.monotonic() > until, lambda: least_margin(problem, "interval"))
    return margin if margin is not None and math.isfinite(margin) else None
