"""The inputs of a network on features, from a CSV file with one to a row."""

from __future__ import annotations

import csv
import itertools
import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from monitor.errors import InputError
from monitor.files import require_file
from offline_verify.exploring.subjects import Item, Subject

MAX_BYTES = 1 << 30
LARGEST = float(np.finfo(np.float32).max)
_TRUTHS = {"false": 0.0, "true": 1.0}  # as pandas and spreadsheets write binary features


def read_rows(path: Path, subject: Subject) -> Item:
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
