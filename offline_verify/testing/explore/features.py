"""The inputs of a network on feature vectors, from a CSV file with one in each row."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from lapproof.errors import InputError
from lapproof.offline_verify.testing.explore.models import ModelUnderTest, NetworkInput
from lapproof.tables import NumberReader, is_empty, open_csv, parse_number, split_heading, trimmed

MAX_BYTES = 1 << 30
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_TRUTHS = {"false": 0.0, "true": 1.0}  # as pandas and spreadsheets write binary features
_ADVICE = "Write numbers like 0, 1 or -12.5, under one row of names at most"


def read_features(path: Path, tested: ModelUnderTest) -> NetworkInput:
    """A float32 row for each input in the file, which has a column for each feature and no other."""
    size, values = math.prod(tested.shape), array("f")
    if not path.is_file():
        raise InputError(f"{path}: is no file. {tested.path} takes {size} features: give a CSV file of them.")

    def feature_cells(line: int, cells: list[str]) -> list[str]:
        if len(cells) < size or not is_empty(cells[size:]):
            count = "1 column" if len(cells) == 1 else f"{len(cells)} columns"
            raise InputError(
                f"line {line} has {count}, and {tested.path} takes {size} features. "
                "Give a column for each, and no row numbers or labels"
            )
        return cells[:size]

    with open_csv(path, MAX_BYTES, "Give fewer rows.", is_data=partial(_is_plain_input, size)) as file:
        heading = split_heading(file.rows, lambda cells: not _is_header(cells[:size]))
        if heading.header:
            feature_cells(*heading.header)
        numbers = NumberReader(file.separator, _ADVICE, _TRUTHS)
        for line, cells in heading.body:
            features = numbers.read(line, cells if len(cells) == size else feature_cells(line, cells))
            if not math.hypot(*features) <= _FLOAT32_MAX:  # far quicker than a test of each
                _require_finite(line, cells, features)
            values.fromlist(features)
        numbers.require_certain()
        if not values:
            raise InputError(f"has no row of numbers. Give one input of {tested.path} to a row")
    return np.frombuffer(values, np.float32).reshape(-1, size)


def addable_columns(rows: NetworkInput, asked: Sequence[int], path: Path) -> tuple[int, ...]:
    """The columns that a search may set to 1: those asked for, or else all that hold only 0 and 1."""
    binary = np.flatnonzero(((rows == 0) | (rows == 1)).all(axis=0)).tolist()
    if not binary:
        raise InputError(
            f"{path}: no column holds only 0 and 1, so nothing can be added. Give binary features."
        )
    if wrong := set(asked) - set(binary):
        raise InputError(f"{path}: has no column {min(wrong)} of only 0 and 1. Addable columns count from 0.")
    return tuple(asked or binary)


def _is_plain_input(size: int, cells: list[str]) -> bool:
    """Whether a row was split into `size` numbers, and no comma is left that could be the true separator."""
    numbers = trimmed(cells)
    if len(cells) == 1 or len(numbers) != size:
        return False
    return all("," not in cell and _value(cell) is not None for cell in numbers)


def _is_header(cells: list[str]) -> bool:
    """Whether a row is mostly names, or the columns' numbers, which pandas writes in place of names."""
    values = [_value(cell) for cell in cells]
    counts = len(values) > 2 and values in (list(range(len(values))), list(range(1, len(values) + 1)))
    return counts or 2 * values.count(None) > len(values)


def _value(cell: str) -> float | None:
    return _TRUTHS.get(cell.strip().lower(), parse_number(cell))


def _require_finite(line: int, cells: list[str], features: list[float]) -> None:
    for cell, value in zip(cells, features, strict=False):
        if not abs(value) <= _FLOAT32_MAX:
            raise InputError(f"line {line} has {cell[:40]!r}, which is no finite number. {_ADVICE}")
