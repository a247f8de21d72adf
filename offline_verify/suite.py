"""Checking a suite of instances, a task for each."""

from __future__ import annotations

import csv
import io
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monitor.errors import InputError
from monitor.files import require_file
from offline_verify.check_job import Asked, settle_files
from offline_verify.checking import evidence_bytes, result_file_text
from offline_verify.export.tables import FORMULA_START
from offline_verify.formats.onnx_file import MAX_BYTES
from offline_verify.instances import Instance
from offline_verify.outcome import Outcome, Unknown, outcome_facts
from offline_verify.solver.search import Effort
from offline_verify.workers import Shared, Workers
from offline_verify.workers.parcel import Parcel
from vehicle.progress import Report, silent
from vehicle.staging import write_new

COLUMNS = ("instance", "network", "property", "verdict", "seconds", "method", "reason")


@dataclass(frozen=True)
class _Job:
    instance: Instance
    property: Parcel
    asked: Asked
    with_evidence: bool


@dataclass(frozen=True)
class _Checked:
    facts: dict[str, Any]
    result_text: str
    evidence: bytes | None


def check_suite(
    instances: Sequence[Instance],
    asked: Asked,
    workers: Workers,
    out: Path | None = None,
    report: Report = silent,
) -> list[dict[str, Any]]:
    """Each instance's facts. Its files are written to `out` as it ends, so an interruption loses none."""
    for instance in instances:
        for path in (instance.network, instance.property):
            require_file(path, MAX_BYTES, "Verify a smaller network or property.")
    if out:
        write_new(out / "results.csv", _line(COLUMNS))
    results: dict[int, dict[str, Any]] = {}
    report("Checking", 0, len(instances))
    for index, checked in workers.as_finished(
        _check, _calls(instances, asked, workers, bool(out)), spread=True
    ):
        instance = instances[index]
        names = {"instance": index + 1, "network": instance.names[0], "property": instance.names[1]}
        results[index] = names | checked.facts
        if out:
            _store(out, f"{index + 1:0{len(str(len(instances)))}}", results[index], checked)
        report("Checking", len(results), len(instances))
    return [results[index] for index in range(len(instances))]


def _calls(
    instances: Sequence[Instance], asked: Asked, workers: Workers, with_evidence: bool
) -> Iterator[tuple[_Job, Parcel | Shared[Parcel]]]:
    """A network with more instances than there are workers goes to each worker once, not with each task."""
    uses, shared = Counter(each.network for each in instances), dict[Path, Shared[Parcel]]()
    for instance in instances:
        path = instance.network
        if path not in shared and workers.remote and uses[path] > workers.count:
            shared[path] = workers.share(_parcel(path, workers))
        job = _Job(instance, _parcel(instance.property, workers), asked, with_evidence)
        yield job, shared.get(path) or _parcel(path, workers)
        uses[path] -= 1
        if not uses[path]:
            shared.pop(path, None)


def _parcel(path: Path, workers: Workers) -> Parcel:
    return Parcel.of(path.parent, [path, *_weight_files(path)]) if workers.remote else Parcel(path.parent)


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


def _check(job: _Job, network: Parcel) -> _Checked:
    """An instance's time starts when a worker takes it up. One that cannot be read spoils no other."""
    instance, started, error, evidence = job.instance, time.monotonic(), None, None
    outcome: Outcome
    try:
        with network.opened() as networks, job.property.opened() as properties:
            files = networks / instance.network.name, properties / instance.property.name
            problem, settled = settle_files(*files, job.asked, Effort(started + instance.timeout_s))
        outcome, solve_s = settled.outcome, settled.solve_s
        if job.with_evidence and problem and not isinstance(outcome, Unknown):
            evidence = evidence_bytes(problem, outcome)
    except InputError as refusal:
        error = str(refusal)
        outcome, solve_s = Unknown(error, "reading the files"), 0.0
    facts = outcome_facts(outcome) | {"solve_s": solve_s, "seconds": time.monotonic() - started}
    return _Checked(facts | {"error": error}, result_file_text(outcome), evidence)


def _store(out: Path, stem: str, facts: dict[str, Any], checked: _Checked) -> None:
    if checked.evidence:
        write_new(out / f"{stem}.proof", checked.evidence)
    write_new(out / f"{stem}.result", checked.result_text.encode())
    cells = facts | {"seconds": round(facts["seconds"], 3)}
    with (out / "results.csv").open("ab") as table:
        table.write(_line([cells[column] for column in COLUMNS]))


def _line(cells: Sequence[Any]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow([FORMULA_START.sub("'", c) if isinstance(c, str) else c for c in cells])
    return line.getvalue().encode()
