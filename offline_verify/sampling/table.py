"""Samples from a CSV file, one to a row."""

from __future__ import annotations

import csv
import itertools
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from monitor.errors import InputError
from monitor.files import require_file
from offline_verify.network import Array

MAX_BYTES = 1 << 30
_DELIMITERS = "\t;,"
_NO_LOGIT = re.compile(  # a header's name for a row's number or its answer
    r"#|(run|row|sample|trial|episode|frame|image|step|test|case)"
    r"[ _.-]?(#|n|no|nr|num|number|id|idx|index)?\.?"
    r"|id|idx|index|no\.?|nr\.?|number|seed|time|timestamp|label|target|class|unnamed: \d+",
    re.IGNORECASE,
)
_COUNTING_ROWS = 3  # in fewer, a column may count by chance

_Row = tuple[int, list[str]]  # a line number and its cells


def read_table(path: Path, columns: Sequence[str] = (), width: int | None = None) -> Array:
    """The named columns, or else all of them, which must then be `width`. A header is optional without names.

    No row with content is ever skipped, since leaving out failed runs would bias the result.
    """
    require_file(path, MAX_BYTES, "Give fewer rows or columns.")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return _numbers(_rows(file), columns, width)
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Save it as CSV in UTF-8.") from None
    except (csv.Error, InputError) as error:
        raise InputError(f"{path}: {error}.") from None


def _rows(lines: Iterable[str]) -> Iterator[_Row]:
    lines, ahead = itertools.tee(lines)
    first = next((line for line in ahead if line.strip()), "")
    del ahead  # or it would keep every line
    delimiter = next((each for each in _DELIMITERS if each in first.strip()), ",")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = itertools.dropwhile(_is_blank, ((reader.line_num, cells) for cells in reader))
    gap = None
    for row in rows:
        # In a file of one column, a row that holds only "" is how pandas writes a missing value.
        if _is_blank(row) and (delimiter in first or row[1] != [""]):
            gap = gap or (row[0] if len(row[1]) > 1 else None)
        elif gap:  # in a file of several it writes only the separators. Spreadsheets put those at the end
            raise InputError(
                f"line {gap} is an empty row among the samples. Write nan if that run failed, or remove it"
            )
        else:
            yield row


def _is_blank(row: _Row) -> bool:
    return not "".join(row[1]).strip()


def _numbers(rows: Iterator[_Row], columns: Sequence[str], width: int | None) -> Array:
    line, first = next(rows, (0, []))
    if not first:
        raise InputError("is empty. Give one sample to a row")
    names = [cell.strip() for cell in first]
    while not names[-1]:
        names.pop()
    # A first row in which any cell is a number is data, unless names were asked for.
    if not columns and any(_is_number(name.replace(",", ".")) for name in names):
        rows = itertools.chain([(line, first)], rows)
    chosen = [_find(column, names) for column in columns] or list(range(len(names)))
    if not columns and width not in (None, len(names)):
        raise InputError(
            f"line {line} has {len(names)} columns ({_listed(names)}) and the set {width}. "
            "Choose with --column NAME"
        )
    if not columns and "" in names:
        raise InputError(
            f"line {line} has an empty cell, as above a column of row numbers. Choose with --column NAME"
        )
    values = array("d")
    for line, cells in rows:
        if len(cells) > len(names) and "".join(cells[len(names) :]).strip():
            raise InputError(
                f"line {line} has more cells than the first row. Write decimals with a point, "
                "and remove any title above the header"
            )
        try:
            values.extend([float(cells[index]) for index in chosen])
        except (ValueError, IndexError):
            found = next(c for c in ([*cells, ""][min(i, len(cells))] for i in chosen) if not _is_number(c))
            raise InputError(
                f"line {line} has {found[:40]!r} where a number belongs. Write numbers like -1234.5, "
                "and nan for a run that failed"
            ) from None
    if not values:
        raise InputError("has a header and no samples. Give one sample to a row")
    table = np.frombuffer(values, np.float64).reshape(-1, len(chosen))
    if not columns and width is None:
        _require_only_outputs(table, names)
    return table


def _require_only_outputs(table: Array, names: list[str]) -> None:
    """Where the set has no size of its own to compare with, a run's number would pass for an output."""
    for index, (name, column) in enumerate(zip(names, table.T, strict=True)):
        counts = len(column) >= _COUNTING_ROWS and _is_numbering(column)
        if len(names) > 1 and (counts or _NO_LOGIT.fullmatch(name)):
            which = f"{index + 1}" if _is_number(name) else repr(name[:40])
            raise InputError(
                f"column {which} looks like a run's number or label, and not a logit. "
                "Name each logit with --column NAME, or remove that column"
            )


def _is_numbering(column: Array) -> bool:
    """Whole numbers that only rise, or a shuffled run of them."""
    if not (np.isfinite(column).all() and np.all(column == np.rint(column))):
        return False
    return bool(np.all(np.diff(column) > 0) or np.all(np.diff(np.sort(column)) == 1))


def _find(column: str, names: list[str]) -> int:
    found = [index for index, name in enumerate(names) if name == column] or [
        index for index, name in enumerate(names) if name.casefold() == column.strip().casefold()
    ]
    if len(found) != 1:
        raise InputError(
            f"its first row has {len(found) or 'no'} columns named {column!r}, among: {_listed(names)}. "
            "Name one of those, and remove any title above the header"
        )
    return found[0]


def _listed(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) + ", ..." * (len(names) > 12)


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
