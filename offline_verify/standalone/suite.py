"""Checking a suite of instances, a task for each."""

from __future__ import annotations

import csv
import io
import itertools
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lapproof.errors import InputError
from lapproof.files import require_file
from lapproof.offline_verify.review.export.tables import FORMULA_START
from lapproof.offline_verify.solver.bab import Budget
from lapproof.offline_verify.solver.result import SolveResult
from lapproof.offline_verify.spec.formats.onnx_file import MAX_BYTES
from lapproof.offline_verify.spec.outcome import Unknown, Violated, outcome_facts
from lapproof.offline_verify.spec.proof_file import network_digest
from lapproof.offline_verify.standalone.check import Asked, audit_files, settle_files
from lapproof.offline_verify.standalone.checking import evidence_bytes, result_file_text
from lapproof.offline_verify.standalone.instances import Instance
from lapproof.offline_verify.workers import Shared, Task, Workers
from lapproof.offline_verify.workers.bundle import FileBundle
from lapproof.progress import Progress, silent
from lapproof.staging import write_new

COLUMNS = ("instance", "network", "property", "verdict", "seconds", "method", "reason", "audited")
_POLL_S = 0.05  # while tasks run both here and on a cluster


@dataclass(frozen=True)
class _Job:
    instance: Instance
    property: FileBundle
    asked: Asked


@dataclass(frozen=True)
class _Checked:
    settled: SolveResult
    seconds: float
    digest: str = ""  # of the network
    error: str | None = None

    def facts(self) -> dict[str, Any]:
        costs = {key: getattr(self.settled, key) for key in ("audited", "solve_s", "audit_s")}
        return outcome_facts(self.settled.outcome) | costs | {"seconds": self.seconds, "error": self.error}


def check_suite(
    instances: Sequence[Instance],
    asked: Asked,
    workers: Workers,
    out: Path | None = None,
    progress: Progress = silent,
) -> list[dict[str, Any]]:
    """Each instance's facts. Its files are written to `out` as it ends, so an interruption loses none."""
    for instance in instances:
        for path in (instance.network, instance.property):
            require_file(path, MAX_BYTES, "Verify a smaller network or property.")
    if out:
        write_new(out / "results.csv", _line(COLUMNS))
    results: dict[int, dict[str, Any]] = {}
    progress("Checking", 0, len(instances))
    if workers.remote:
        finished = _on_cluster(instances, asked, workers)
    else:
        finished = workers.as_finished(_check, _calls(instances, asked, workers), spread=True)
    for index, checked in finished:
        instance = instances[index]
        names = {"instance": index + 1, "network": instance.names[0], "property": instance.names[1]}
        results[index] = names | checked.facts()
        if out:
            _store(out, f"{index + 1:0{len(str(len(instances)))}}", results[index], checked)
        progress("Checking", len(results), len(instances))
    return [results[index] for index in range(len(instances))]


def _on_cluster(
    instances: Sequence[Instance], asked: Asked, cluster: Workers
) -> Iterator[tuple[int, _Checked]]:
    """The cluster searches. Local processes check what it finds, against the files as they are here."""
    calls = enumerate(_calls(instances, replace(asked, audit=False), cluster))
    searching, auditing = dict[Task[_Checked], int](), dict[Task[_Checked], int]()
    with Workers(fresh=True) as local:
        try:
            while True:
                backlog = max(len(auditing) - local.window, 0)  # proofs must not pile up
                for index, call in itertools.islice(calls, max(cluster.window - len(searching) - backlog, 0)):
                    searching[cluster.submit(_check, *call)] = index
                if not searching and not auditing:
                    return
                for task in cluster.wait(searching, _POLL_S):
                    index, claimed = searching.pop(task), task.result()
                    claimed.settled.audited = False
                    outcome = claimed.settled.outcome
                    if isinstance(outcome, Violated) or (asked.audit and not isinstance(outcome, Unknown)):
                        auditing[local.submit(_audit, instances[index], asked, claimed)] = index
                    else:
                        yield index, claimed
                for task in local.wait(auditing, 0 if searching else _POLL_S):
                    yield auditing.pop(task), task.result()
        finally:
            cluster.cancel(searching)


def _calls(
    instances: Sequence[Instance], asked: Asked, workers: Workers
) -> Iterator[tuple[_Job, FileBundle | Shared[FileBundle]]]:
    """A network with more instances than there are workers goes to each worker once, not with each task."""
    uses, shared = Counter(each.network for each in instances), dict[Path, Shared[FileBundle]]()
    for instance in instances:
        path = instance.network
        if path not in shared and workers.remote and uses[path] > workers.count:
            shared[path] = workers.share(_parcel(path, workers))
        job = _Job(instance, _parcel(instance.property, workers), asked)
        yield job, shared.get(path) or _parcel(path, workers)
        uses[path] -= 1
        if not uses[path]:
            shared.pop(path, None)


def _parcel(path: Path, workers: Workers) -> FileBundle:
    return (
        FileBundle.of(path.parent, [path, *_weight_files(path)])
        if workers.remote
        else FileBundle(path.parent)
    )


def _weight_files(path: Path) -> set[Path]:
    """Those that an ONNX file names, within its folder. What is wrong with it is left to its reader."""
    if path.suffix.lower() != ".onnx" or b"location" not in (content := path.read_bytes()):
        return set()
    import onnx
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.load_model_from_string(content).graph
    except DecodeError:
        return set()
    tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    names = {Path(e.value) for tensor in tensors for e in tensor.external_data if e.key == "location"}
    files = {path.parent / name for name in names if not (name.is_absolute() or ".." in name.parts)}
    return {file for file in files if file.is_file() and file.resolve().is_relative_to(path.parent.resolve())}


def _check(job: _Job, network: FileBundle) -> _Checked:
    """An instance's time starts when a worker takes it up. One that cannot be read spoils no other."""
    instance, started = job.instance, time.monotonic()
    try:
        with network.opened() as networks, job.property.opened() as properties:
            files = networks / instance.network.name, properties / instance.property.name
            problem, settled = settle_files(*files, job.asked, Budget(started + instance.timeout_s))
    except InputError as error:
        return _unreadable(error, time.monotonic() - started)
    return _Checked(settled, time.monotonic() - started, network_digest(problem.network) if problem else "")


def _audit(instance: Instance, asked: Asked, claimed: _Checked) -> _Checked:
    """It has the time that the search left. Waiting for a process is not counted."""
    started = time.monotonic() - claimed.seconds
    deadline = started + instance.timeout_s
    try:
        settled = audit_files(instance.network, instance.property, asked, claimed.settled, deadline)
    except InputError as error:
        return _unreadable(error, time.monotonic() - started)
    settled.audited &= asked.audit
    return _Checked(settled, time.monotonic() - started, claimed.digest)


def _unreadable(error: InputError, seconds: float) -> _Checked:
    return _Checked(SolveResult(Unknown(str(error), "reading the files")), seconds, error=str(error))


def _store(out: Path, stem: str, facts: dict[str, Any], checked: _Checked) -> None:
    if evidence := checked.settled.evidence:
        write_new(out / f"{stem}.proof", evidence_bytes(checked.digest, evidence))
    write_new(out / f"{stem}.result", result_file_text(checked.settled.outcome).encode())
    cells = facts | {"seconds": round(facts["seconds"], 3)}
    with (out / "results.csv").open("ab") as table:
        table.write(_line([cells[column] for column in COLUMNS]))


def _line(cells: Sequence[Any]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow([FORMULA_START.sub("'", c) if isinstance(c, str) else c for c in cells])
    return line.getvalue().encode()
