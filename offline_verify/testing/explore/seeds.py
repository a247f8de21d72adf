"""The inputs that a search starts from, in a seeded random order."""

from __future__ import annotations

import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lapproof.errors import InputError
from lapproof.offline_verify.testing.explore.models import ModelUnderTest, NetworkInput
from lapproof.progress import Progress
from lapproof.vehicle.recordings import Frame, Recording
from lapproof.vehicle.recordings.image_files import ImageFiles

HELD_BYTES = 256 << 20  # of a recording that can only be read from its start


@dataclass(frozen=True, eq=False)
class Seed:
    """An input that a search starts from."""

    number: int  # of its frame or row
    item: NetworkInput
    place: float  # along the recording, from 0 to 1
    label: float | None = None


def row_seeds(rows: NetworkInput, random_seed: int) -> Iterator[Seed]:
    for number in np.random.default_rng(random_seed).permutation(len(rows)).tolist():
        yield Seed(number, rows[number], (number + 1) / len(rows))


def frame_seeds(
    recording: Recording, tested: ModelUnderTest, random_seed: int, deadline: float, progress: Progress
) -> Iterator[Seed]:
    """A recording's frames as seeds, but for those near a crash or a fault.

    Labels of another kind than the model's are left out. `deadline` is a reading of `time.monotonic`.
    """
    count = len(recording) or sum(1 for _ in recording)
    order = np.random.default_rng(random_seed).permutation(count).tolist()
    labelled = tested.model is not None and recording.label_kind == tested.model.label_kind
    frames = (
        zip(((position + 1) / count for position in order), recording.frames_at(order), strict=True)
        if isinstance(recording, ImageFiles)
        else _in_passes(recording, order, deadline, progress)
    )
    for place, frame in frames:
        recording.damaged += frame is None
        if frame and frame.generated:
            raise InputError(
                f"{recording.path}: frame {frame.number} was generated, and changes would add up past their "
                "limits. Give a camera's frames as seeds."
            )
        if frame and not frame.troubled:
            yield Seed(frame.number, frame.image, place, frame.label if labelled else None)


def _in_passes(
    recording: Recording, order: Sequence[int], deadline: float, progress: Progress
) -> Iterator[tuple[float, Frame]]:
    """Each frame with its place, in this order, from a recording that can only be read from its start.

    Tuning holds out the last of the labelled frames, so their places are counted among themselves.
    """
    per_pass = max(1, HELD_BYTES // next(iter(recording)).image.nbytes)
    for start in range(0, len(order), per_pass):
        held: dict[int, Frame | None] = dict.fromkeys(order[start : start + per_pass])
        labelled: list[int] = []
        for position, frame in enumerate(recording):
            if frame.label is not None:
                labelled.append(position)
            if position in held:
                held[position] = frame
            progress("Reading the seeds", position + 1, len(order))
            if time.monotonic() > deadline:
                return
        for position, kept in held.items():
            if kept:
                among = range(len(order)) if kept.label is None else labelled
                yield bisect_right(among, position) / len(among), kept
