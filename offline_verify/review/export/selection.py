"""Choosing flagged frames that are as unlike each other as can be, for a person to label."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lapproof.errors import InputError
from lapproof.monitor.log.reader import Log, Pictures
from lapproof.monitor.log.records import FrameRecord
from lapproof.monitor.monitor import NON_FINITE
from lapproof.offline_verify.review.drive_table import taps_of
from lapproof.offline_verify.review.export.labels import FILE, Chosen, Selection
from lapproof.progress import Progress, silent
from lapproof.staging import require_new, staged_folder
from lapproof.vehicle.recordings.decoding import decode_image


def export_selection(
    folders: Sequence[Path], out: Path, most: int, progress: Progress = silent
) -> tuple[int, int]:
    """Returns how many frames were chosen, and from how many."""
    require_new(out)
    logs = [Log(folder) for folder in folders]
    _require_alike(logs)
    candidates = [(log, frame) for log in logs for frame in _flagged_with_image(log, progress)]
    if not candidates:
        raise InputError(
            f"{', '.join(map(str, folders))}: no flagged frame has an image, so there is nothing to label. "
            "Give a log with incidents, recorded without '--record none'."
        )
    points = np.hstack(taps_of([frame for _, frame in candidates], folders))
    picked = sorted(spread_out(points, int(np.argmax([frame.score for _, frame in candidates])), most))
    pictures = {log: Pictures(log) for log in logs}
    chosen: list[Chosen] = []
    with staged_folder(out) as draft:
        for log, frame in (candidates[index] for index in picked):
            picture = pictures[log].at(frame.number)
            if picture and decode_image(picture.data) is not None:
                file = f"{len(chosen):04}.{'png' if picture.format == 'png' else 'jpg'}"
                (draft / file).write_bytes(picture.data)
                name = log.folder.resolve().name.encode(errors="replace").decode()
                v = frame.v if frame.v is not None and math.isfinite(frame.v) else None
                chosen.append(Chosen(file=file, log=name, frame=frame.number, v=v))
        selection = Selection(label_kind=logs[0].header["label_kind"], frames=chosen)
        (draft / FILE).write_text(selection.model_dump_json(indent=1), "utf-8")
    return len(chosen), len(candidates)


def spread_out(points: NDArray[np.float32], first: int, most: int) -> list[int]:
    """Farthest-point sampling (Gonzalez, 1985), with every neuron scaled alike. Copies are never chosen."""
    scaled = points / np.maximum(points.std(axis=0), 1e-6)
    picked, nearest = [first], np.full(len(points), np.inf)
    while len(picked) < most:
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


def _flagged_with_image(log: Log, progress: Progress) -> list[FrameRecord]:
    pictures = Pictures(log)
    flagged = (frame for frame in log.frames(progress) if frame.alarms and NON_FINITE not in frame.alarms)
    return [frame for frame in flagged if not frame.generated and pictures.at(frame.number)]
