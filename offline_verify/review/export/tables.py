"""Logs as one table with a row for each frame: CSV for a spreadsheet, NPZ with the activations too."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lapproof.errors import InputError
from lapproof.monitor.log.reader import Log
from lapproof.monitor.monitor import FLATTEN
from lapproof.offline_verify.review.drive_table import DriveTable, read_table, taps_of
from lapproof.progress import Progress, silent
from lapproof.staging import staged_file

VERSION = 1
# Where a formula could start. In many countries a spreadsheet splits the line at semicolons, and not commas.
FORMULA_START = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[=+@-])")


def export_csv(logs: Sequence[Path], out: Path, progress: Progress = silent) -> int:
    """Returns the number of frames, as the other exports do."""
    with staged_file(out) as draft, draft.open("w", newline="", encoding="utf-8", errors="replace") as file:
        columns = _columns([read_table(log, progress) for log in logs])
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(zip(*(map(_cell, column) for column in columns.values()), strict=True))
    return len(columns["frame"])


def export_npz(logs: Sequence[Path], out: Path, progress: Progress = silent) -> int:
    with staged_file(out) as draft:
        taps = _activations([Log(log) for log in logs])
        columns = _columns([read_table(log, progress) for log in logs])
        arrays: dict[str, Any] = {name: np.array(column) for name, column in columns.items()}
        arrays.update(taps, version=VERSION)
        np.savez(draft, **arrays)
    return len(columns["frame"])


def _columns(drives: Sequence[DriveTable]) -> dict[str, list[Any]]:
    readings = sorted({name for drive in drives for name in drive.telemetry})
    columns: dict[str, list[Any]] = {}
    for drive in drives:
        count = len(drive.numbers)
        incidents, events = [""] * count, [""] * count
        for incident in drive.summary.incidents:
            rows = drive.rows(incident.first, incident.last)
            incidents[rows] = [incident.id] * len(incidents[rows])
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
        }
        for name, values in part.items():
            columns.setdefault(name, []).extend(values)
    return columns


def _cell(value: object) -> object:
    if isinstance(value, str):  # a spreadsheet would run it
        return FORMULA_START.sub("'", value)
    if isinstance(value, bool):
        return int(value)
    return "" if isinstance(value, float) and math.isnan(value) else value


def _activations(logs: Sequence[Log]) -> dict[str, NDArray[np.float32]]:
    for log in logs:
        if log.backbone_digest != logs[0].backbone_digest:
            raise InputError(
                f"{log.folder}: made with another backbone than {logs[0].folder}, so their activations "
                "do not fit in one array. Export them one by one."
            )
    features, early = taps_of((frame for log in logs for frame in log.frames()), [log.folder for log in logs])
    return {"features": features, "early": early}
