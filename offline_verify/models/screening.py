"""Screening recordings for crashes, before anything is learnt from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from lapproof.monitor.box import Activations
from lapproof.monitor.outliers import find_outliers, runs
from lapproof.offline_verify.review.export.labels import FILE as SELECTION
from lapproof.vehicle.inference.networks import LayerOutputs
from lapproof.vehicle.model.preprocessing import Image
from lapproof.vehicle.recordings import Recording

SIDE_PX = 96
SCALES = 4
LEVEL_UNIT = 32  # grey levels that count as much as a factor of e in detail


@dataclass(frozen=True)
class LeftOut:
    """A stretch of a recording from which nothing is learnt. Frames are numbered as `replay` does."""

    data: str
    first: int
    last: int
    frames: int
    outliers: list[list[int]]  # the first and last frame of each run of them


@dataclass(frozen=True, eq=False)
class Seen:
    """One frame, after the backbone."""

    recording: int  # its place among those given
    number: int
    time_s: float  # on one clock for all the recordings, with a pause between two
    label: float  # NaN if it has none
    taps: LayerOutputs
    statistics: Activations  # of its picture
    reversing: bool


def picture_statistics(image: Image) -> Activations:
    """Each colour's level and contrast, and its mean gradient in four directions at four scales.

    In logarithms, a picture with too little detail, such as a wall, is as far out as one with too much.
    """
    small = cv2.resize(image, (SIDE_PX, SIDE_PX), interpolation=cv2.INTER_AREA)
    planes = np.asarray(cv2.cvtColor(small, cv2.COLOR_BGR2YCrCb), np.float32)
    level, contrast = cv2.meanStdDev(planes)
    detail = [contrast.ravel()]
    for _ in range(SCALES):
        top, bottom = planes[:-1], planes[1:]
        pairs = [(planes[:, :-1], planes[:, 1:]), (top, bottom)]
        pairs += [(top[:, :-1], bottom[:, 1:]), (top[:, 1:], bottom[:, :-1])]
        detail += [np.array(cv2.mean(cv2.absdiff(one, other))[:3]) for one, other in pairs]
        planes = np.asarray(cv2.pyrDown(planes))
    return np.concatenate([level.ravel() / LEVEL_UNIT, *np.log1p(detail)], dtype=np.float32)


def screen(recordings: Sequence[Recording], seen: Sequence[Seen]) -> tuple[tuple[LeftOut, ...], list[str]]:
    """The stretches to leave out, in order, and a note on any outliers that are kept."""
    times_s = np.array([frame.time_s for frame in seen])
    layers = [np.array([frame.taps.features for frame in seen])]
    if seen[0].taps.early is not None:
        layers.append(np.array([frame.taps.early for frame in seen]))
    reversing = np.array([frame.reversing for frame in seen])
    outliers = find_outliers(np.array([frame.statistics for frame in seen]), layers, times_s, reversing)
    stretches = []
    for start, end in runs(outliers.left_out, times_s):
        frames, recording = seen[start : end + 1], recordings[seen[start].recording]
        rows = runs(outliers.found[start : end + 1], times_s[start : end + 1])
        labelled_on_purpose = recording.label_kind and (recording.path / SELECTION).exists()
        if rows and not labelled_on_purpose:
            far = [[frames[first].number, frames[last].number] for first, last in rows]
            stretches.append(
                LeftOut(str(recording.path), frames[0].number, frames[-1].number, len(frames), far)
            )
    kept = [
        f"{recordings[seen[first].recording].path} {seen[first].number}-{seen[last].number}"
        for first, last in runs(outliers.recurring, times_s)
    ]
    note = f"unusual frames that recur on every lap, and were learnt as part of the track: {', '.join(kept)}"
    return tuple(stretches), [note] if kept else []
