"""The inputs that a search starts from, in a seeded random order."""

from __future__ import annotations

import csv
import itertools
import math
import time
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lapproof.errors import InputError
from lapproof.files import require_file
from lapproof.offline_verify.testing.explore.models import Item, ModelUnderTest
from lapproof.progress import Progress
from lapproof.vehicle.recordings import Frame, Recording, open_recording
from lapproof.vehicle.recordings.image_files import ImageFiles

MAX_BYTES = 1 << 30
LARGEST = float(np.finfo(np.float32).max)
_TRUTHS = {"false": 0.0, "true": 1.0}  # as pandas and spreadsheets write binary features


def read_rows(path: Path, subject: ModelUnderTest) -> Item:
    """A header is optional, and empty rows are passed over."""
    size, values = math.prod(subject.shape), array("f")
    if not path.is_file():
        raise InputError(
            f"{path}: is no file. {subject.path} takes {size} features: give a CSV file of them."
        )
    require_file(path, MAX_BYTES, "Give fewer rows.")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for count, (line, cells) in enumerate(_cells(file, size)):
                if len(cells) != size:
                    raise InputError(
                        f"line {line} has {len(cells)} column{'s' * (len(cells) > 1)}, and {subject.path} "
                        f"takes {size} features. Give a column for each, and no title, row numbers or labels"
                    )
                if count or not _is_header(cells):
                    values.extend(_numbers(cells, line))
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Save it as CSV in UTF-8.") from None
    except (csv.Error, InputError) as error:
        raise InputError(f"{path}: {error}.") from None
    if not values:
        raise InputError(f"{path}: has no row of numbers. Give one input of {subject.path} to a row.")
    return np.frombuffer(values, np.float32).reshape(-1, size)


def _cells(lines: Iterable[str], size: int) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its line, and without the empty cells beyond `size`."""
    lines, ahead = itertools.tee(lines)
    separator = max(",;\t", key=next(filter(str.strip, ahead), "").count)
    del ahead  # or it would keep every line
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    for cells in reader:
        if "".join(cells).strip():
            yield reader.line_num, cells if "".join(cells[size:]).strip() else cells[:size]


def _is_header(cells: Sequence[str]) -> bool:
    """Mostly names, or the columns' numbers, which pandas writes for columns that have no names."""
    values = [_value(cell) for cell in cells]
    counts = len(values) > 2 and values in (list(range(len(values))), list(range(1, len(values) + 1)))
    return counts or 2 * values.count(None) > len(values)


def _numbers(cells: Sequence[str], line: int) -> Iterator[float]:
    for cell in cells:
        if (value := _value(cell)) is None or not abs(value) <= LARGEST:
            raise InputError(
                f"line {line} has {cell[:40]!r}, which is no finite number. "
                "Write numbers like 0, 1 or -12.5, under one row of names at most"
            )
        yield value


def _value(cell: str) -> float | None:
    try:
        return float(cell)
    except ValueError:
        return _TRUTHS.get(cell.strip().lower())


HELD_BYTES = 256 << 20  # of a recording that can only be read from its start


@dataclass(frozen=True, eq=False)
class Seed:
    number: int
    item: Item
    place: float  # along the recording, from 0 to 1
    label: float | None = None


def addable_columns(rows: Item, asked: Sequence[int], path: Path) -> tuple[int, ...]:
    binary = np.flatnonzero(((rows == 0) | (rows == 1)).all(axis=0)).tolist()
    if not binary:
        raise InputError(
            f"{path}: no column holds only 0 and 1, so nothing can be added. Give binary features."
        )
    if wrong := set(asked) - set(binary):
        raise InputError(f"{path}: has no column {min(wrong)} of only 0 and 1. --addable counts them from 0.")
    return tuple(asked or binary)


def row_seeds(rows: Item, seed: int) -> Iterator[Seed]:
    for number in np.random.default_rng(seed).permutation(len(rows)).tolist():
        yield Seed(number, rows[number], (number + 1) / len(rows))


def frame_seeds(
    path: Path, subject: ModelUnderTest, seed: int, deadline: float, progress: Progress
) -> Iterator[Seed]:
    """Frames near a crash or a fault are passed over, and so are labels of another kind than the model's."""
    recording = open_recording(path)
    count = len(recording) or sum(1 for _ in recording)
    order = np.random.default_rng(seed).permutation(count).tolist()
    labelled = subject.model is not None and recording.label_kind == subject.model.label_kind
    frames = (
        zip(((each + 1) / count for each in order), recording.frames_at(order), strict=True)
        if isinstance(recording, ImageFiles)
        else _in_passes(recording, order, deadline, progress)
    )
    for place, frame in frames:
        if frame and frame.generated:
            raise InputError(
                f"{path}: frame {frame.number} was generated, and changes would add up past their limits. "
                "Give a camera's frames as seeds."
            )
        if frame and not frame.troubled:
            yield Seed(frame.number, frame.image, place, frame.label if labelled else None)


def _in_passes(
    recording: Recording, order: Sequence[int], deadline: float, progress: Progress
) -> Iterator[tuple[float, Frame]]:
    """Each frame with its place. Tuning holds out the last of the labelled frames, so those count apart."""
    most = max(1, HELD_BYTES // next(iter(recording)).image.nbytes)
    for start in range(0, len(order), most):
        held: dict[int, Frame | None] = dict.fromkeys(order[start : start + most])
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
