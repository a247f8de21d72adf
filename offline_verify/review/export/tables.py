"""Logs as one table with a row for each frame: CSV for a spreadsheet, NPZ with the activations too."""

from __future__ import annotations

import csv
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lapproof.errors import InputError
from lapproof.monitor.log.reader import Log
from lapproof.monitor.monitor import FLATTEN, is_hazard
from lapproof.offline_verify.review.drive_table import DriveTable, layer_activations, read_table
from lapproof.progress import Progress, silent
from lapproof.staging import staged_file
from lapproof.tables import spreadsheet_text

VERSION = 1


def export_csv(logs: Sequence[Path], out: Path, progress: Progress = silent) -> list[DriveTable]:
    """Write the logs as CSV, and return their tables."""
    with staged_file(out) as draft, draft.open("w", newline="", encoding="utf-8", errors="replace") as file:
        drives = [read_table(log, progress) for log in logs]
        columns = _columns(drives)
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(zip(*(map(_cell, column) for column in columns.values()), strict=True))
    return drives


def export_npz(logs: Sequence[Path], out: Path, progress: Progress = silent) -> list[DriveTable]:
    """Write the logs as NPZ, and return their tables."""
    with staged_file(out) as draft:
        activations = _activations([Log(log) for log in logs])
        drives = [read_table(log, progress) for log in logs]
        arrays: dict[str, Any] = {name: np.array(column) for name, column in _columns(drives).items()}
        arrays.update(activations, version=VERSION)
        np.savez(draft, **arrays)
    return drives


def _columns(drives: Sequence[DriveTable]) -> dict[str, list[Any]]:
    """The columns of docs/export.md, with one drive's rows after another's."""
    readings = sorted({name for drive in drives for name in drive.telemetry})
    columns: dict[str, list[Any]] = {}
    for drive in drives:
        count = len(drive.numbers)
        incidents = [""] * count
        for incident in drive.summary.incidents:
            rows = drive.rows(incident.first, incident.last)
            incidents[rows] = [incident.id] * len(incidents[rows])
        events = [""] * count
        for event in drive.summary.events if count else ():
            row = min(drive.rows(event.frame, event.frame).start, count - 1)
            said = f"{event.kind}: {event.detail}" if event.detail else event.kind
            events[row] = f"{events[row]}; {said}" if events[row] else said
        part = {
            "log": [drive.name] * count,
            "frame": drive.numbers.tolist(),
            "time_s": drive.times_s.tolist(),
            "flagged": [bool(alarms) for alarms in drive.alarms],
            "outside_domain": [FLATTEN in alarms for alarms in drive.alarms],
            "alarms": [" ".join(alarms) for alarms in drive.alarms],
            "incident": incidents,
            "mode": drive.modes,
            "events": events,
            **{name: values.tolist() for name, values in drive.measures.items()},
            **{f"telemetry_{n}": drive.telemetry.get(n, np.full(count, np.nan)).tolist() for n in readings},
            "hazard": [is_hazard(alarms) for alarms in drive.alarms],
            "cause": drive.causes,
        }
        for name, values in part.items():
            columns.setdefault(name, []).extend(values)
    return columns


def _cell(value: object) -> object:
    if isinstance(value, str):  # a spreadsheet would run it
        return spreadsheet_text(value)
    if isinstance(value, bool):
        return int(value)
    return "" if isinstance(value, float) and math.isnan(value) else value


def _activations(logs: Sequence[Log]) -> dict[str, NDArray[np.float32]]:
    """Each monitored layer's activations in all the logs, (frames, neurons)."""
    for log in logs:
        if log.backbone_digest != logs[0].backbone_digest:
            raise InputError(
                f"{log.folder}: made with another backbone than {logs[0].folder}, so their activations "
                "do not fit in one array. Export them one by one."
            )
    frames = (frame for log in logs for frame in log.frames())
    features, early = layer_activations(frames, [log.folder for log in logs])
    return {"features": features, "early": early}
