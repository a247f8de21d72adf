"""Real examples of what a car should stop for, and the frames that count as ordinary beside them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from lapproof.errors import InputError
from lapproof.offline_verify.testing.option_checks import checked_int
from lapproof.vehicle.recordings import Recording, RecordingSummary
from lapproof.vehicle.recordings.recording import frame_span, no_frames_in

MARGIN_S = 1.0  # frames this near to a bad example are not ordinary, and a stop in those before it counts


class Stretch(NamedTuple):
    """A bad example, as rows of its recording."""

    rows: range
    lead_up: range  # the rows just before them


@dataclass(frozen=True)
class FrameChoice:
    """Which of a recording's frames are to be run, by their rows in it."""

    ordinary: frozenset[int]
    bad: Sequence[Stretch]
    read: RecordingSummary  # of the whole pass; later ones end early

    @property
    def rows(self) -> frozenset[int]:
        return self.ordinary.union(*(part for stretch in self.bad for part in stretch))


def checked_ranges(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """A caller's `bad_frames`, as pairs of first and last."""
    try:
        pairs = [(checked_int("bad_frames", one), checked_int("bad_frames", other)) for one, other in ranges]
    except (TypeError, ValueError):
        raise InputError("bad_frames: must be pairs of frame numbers, such as [(1016, 1049)].") from None
    for first, last in pairs:
        if first > last:
            raise InputError(f"bad_frames/--bad-frames: {first} is after {last}. Give the first frame first.")
    return pairs


def choose_frames(
    recording: Recording,
    first: int = 0,
    last: int | None = None,
    bad_frames: Sequence[tuple[int, int]] = (),
    bad_deleted: bool = False,
) -> FrameChoice:
    """The bad examples, wherever they lie, and the ordinary frames from `first` to `last`.

    Each range is one example. With `bad_deleted`, so is each run of deleted records that no range touches.
    """
    listed = [(frame.number, frame.time_s, frame.deleted) for frame in recording]
    numbers, times_s, deleted = (np.array([frame[part] for frame in listed]) for part in range(3))
    runs = []
    for low, high in dict.fromkeys(bad_frames):
        rows = np.flatnonzero((low <= numbers) & (numbers <= high))
        if not len(rows):
            raise InputError(
                f"{recording.path}: has no frames from {low} to {high}. Correct --bad-frames: "
                f"its frames are numbered {numbers.min()} to {numbers.max()}."
            )
        runs.append(range(rows[0], rows[-1] + 1))
    if bad_deleted:
        if not deleted.any():
            raise InputError(
                f"{recording.path}: has no deleted records whose images remain. Leave out --bad-deleted."
            )
        given = set[int]().union(*runs)
        groups = (list(run) for gone, run in groupby(range(len(listed)), deleted.__getitem__) if gone)
        runs += [range(run[0], run[-1] + 1) for run in groups if given.isdisjoint(run)]
    ordinary = (first <= numbers) & (last is None or numbers <= last)
    if not ordinary.any():
        raise no_frames_in(frame_span(first, last), recording.path)
    ordinary &= ~deleted
    stretches = []
    for run in sorted(runs, key=lambda run: run.start):
        start = int(np.searchsorted(times_s, times_s[run[0]] - MARGIN_S))
        ordinary[start : np.searchsorted(times_s, times_s[run[-1]] + MARGIN_S, side="right")] = False
        stretches.append(Stretch(run, range(start, run.start)))
    if not ordinary.any():
        raise InputError(
            f"{recording.path}: has no ordinary frames beside the bad examples. Give a recording that has, "
            "and this one with --bad."
        )
    return FrameChoice(frozenset(np.flatnonzero(ordinary).tolist()), stretches, recording.summary())
