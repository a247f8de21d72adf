"""`export --select`: flagged frames that are as unlike each other as can be, for a person to label.

They are chosen by farthest-point sampling: Gonzalez, "Clustering to Minimize the Maximum Intercluster
Distance", 1985.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lapproof.errors import InputError
from lapproof.files import PathName, as_path
from lapproof.monitor.log.reader import Log, Pictures
from lapproof.monitor.log.records import FrameRecord
from lapproof.monitor.log.summary import summarise_log
from lapproof.monitor.monitor import NON_FINITE
from lapproof.offline_verify.review.drive_table import layer_activations
from lapproof.offline_verify.review.export.labels import SelectedFrame, Selection
from lapproof.offline_verify.review.export.logs import WRITERS, LogExport, log_folders
from lapproof.offline_verify.testing.option_checks import checked_int
from lapproof.progress import Progress, silent
from lapproof.staging import require_new, staged_folder
from lapproof.vehicle.recordings.decoding import decode_image
from lapproof.vehicle.recordings.formats import SELECTION

MAX_SELECTED = 2000


@dataclass(frozen=True)
class SelectionExport(LogExport):
    """The selection that was written."""

    candidates: int  # the flagged frames with an image, from which its `frames` were chosen


def export_selection(
    logs: PathName | Iterable[PathName], out: PathName, select: int, *, progress: Progress = silent
) -> SelectionExport:
    """Write varied flagged frames into a folder, to be labelled, as `lapproof export --select` does.

    Args:
        logs: The logs' folders. They must share a backbone and a kind of label.
        out: The folder to create.
        select: The most frames to take, up to 2,000.
        progress: Called with a stage's name, the steps done and the steps in all.

    Returns:
        The number of `frames` that were taken, and of `candidates`.

    Example:
        >>> export_selection(["crash", "day2"], "to-label", 50).frames
        50
    """
    select = checked_int("select", select, 1, MAX_SELECTED)
    folders = log_folders(logs)
    path = as_path(out)
    if path.suffix.lower() in WRITERS:
        raise InputError(
            f"{path}: a selection is a folder. For this file, leave out --select (`export_logs`)."
        )
    require_new(path)
    opened = [Log(folder) for folder in folders]
    _require_alike(opened)
    candidates: list[tuple[Log, FrameRecord]] = []
    incomplete = []
    for log in opened:
        flagged, complete = _read_candidates(log, progress)
        candidates += [(log, frame) for frame in flagged]
        if not complete:
            incomplete.append(log.folder)
    if not candidates:
        raise InputError(
            f"{', '.join(map(str, folders))}: no flagged frame has an image, so there is nothing to label. "
            "Give a log with incidents, recorded without '--record none'."
        )
    frames = [frame for _, frame in candidates]
    worst = int(np.argmax([frame.score for frame in frames]))
    picked = farthest_points(np.hstack(layer_activations(frames, folders)), worst, select)
    written = _write([candidates[index] for index in sorted(picked)], path)
    return SelectionExport(path, "selection", written, incomplete, len(candidates))


def farthest_points(points: NDArray[np.float32], first: int, limit: int) -> list[int]:
    """Up to `limit` rows from `first` on, each the furthest from those before. A copy is never chosen."""
    scaled = points / np.maximum(points.std(axis=0), 1e-6)  # so that every neuron counts alike
    picked = [first]
    nearest = np.full(len(points), np.inf)  # each point's squared distance to those picked
    while len(picked) < limit:
        offsets = scaled - scaled[picked[-1]]
        nearest = np.minimum(nearest, np.einsum("ij,ij->i", offsets, offsets))
        if not nearest.max() > 0:
            break
        picked.append(int(nearest.argmax()))
    return picked


def _require_alike(logs: Sequence[Log]) -> None:
    for log in logs:
        kind = log.header.get("label_kind")
        if kind not in ("waypoint", "steering"):
            raise InputError(f"{log.folder}: it names no model. Replay it with one, and give that log.")
        if (log.backbone_digest, kind) != (logs[0].backbone_digest, logs[0].header["label_kind"]):
            raise InputError(
                f"{log.folder}: made with another backbone or kind of label than {logs[0].folder}. "
                "Select from each by itself."
            )


def _read_candidates(log: Log, progress: Progress) -> tuple[list[FrameRecord], bool]:
    """The flagged frames that a camera took and that have an image, and whether the log is complete."""
    pictures = Pictures(Log(log.folder))  # a second reader of `log` itself would upset its counts of drops
    frames = []

    def consider(frame: FrameRecord) -> None:
        flagged = frame.alarms and NON_FINITE not in frame.alarms
        if flagged and not frame.generated and pictures.at(frame.number):
            frames.append(frame)

    summary = summarise_log(log, progress, consider)
    return frames, summary.complete


def _write(frames: Sequence[tuple[Log, FrameRecord]], out: Path) -> int:
    """Write the frames' images and their list. Returns how many: a damaged image is left out."""
    pictures = {log: Pictures(log) for log in {log for log, _ in frames}}
    chosen: list[SelectedFrame] = []
    with staged_folder(out) as draft:
        for log, frame in frames:
            picture = pictures[log].at(frame.number)
            if picture and decode_image(picture.data) is not None:
                file = f"{len(chosen):04}.{'png' if picture.format == 'png' else 'jpg'}"
                (draft / file).write_bytes(picture.data)
                name = log.folder.resolve().name.encode(errors="replace").decode()
                v = frame.v if frame.v is not None and math.isfinite(frame.v) else None
                chosen.append(SelectedFrame(file=file, log=name, frame=frame.number, v=v))
        selection = Selection(label_kind=frames[0][0].header["label_kind"], frames=chosen)
        (draft / SELECTION).write_text(selection.model_dump_json(indent=1), "utf-8")
    return len(chosen)
