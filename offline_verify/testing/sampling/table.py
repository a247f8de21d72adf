"""Samples from a CSV file, one to a row."""

from __future__ import annotations

import csv
import itertools
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from lapproof.errors import InputError
from lapproof.files import require_file
from lapproof.offline_verify.spec.network import Array

MAX_BYTES = 1 << 30
_FIRST_ROWS = 100  # in which the separator and the header are looked for
_FAILED = re.compile(  # what is written in place of a result, unlike a column's name
    r"^(?!#$)[^\w(\[]|^\d|^(?-i:ERR(OR)?)$|^err(or)?\s*:|!|^(n\.?[ad]\.?|n/[ad]|x{2,})$|(?<![\w.])\d+[.,]\d|"
    r"(?-i:\w(Error|Exception)\b)|:$|^(true|false)$|^(collided|errored|terminated|exited)$|"
    r"(?<![^\W_])(n/a|nan|nat|null|nil|none|no[ _-]?(data|result|value)|not|missing|empty|void|invalid|"
    r"undefined|unknown|tbd|dn[fs]|fail(ed|ure)?|crash(ed)?|abort(ed)?|time(d[ _-]| |-|_)?out|cancell?ed|"
    r"killed|skipped|lost|stuck|stopped|diverged|exception|overflow|collision|off[ _-]?(track|road)|"
    r"traceback|fault)(?![^\W_])",
    re.IGNORECASE,
)
_THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*")
_NO_LOGIT = re.compile(  # a header's name for a row's number or its answer
    r"#|(run|row|sample|trial|episode|frame|image|step|test|case)"
    r"[ _.-]?(#|n|no|nr|num|number|id|idx|index)?\.?"
    r"|id|idx|index|no\.?|nr\.?|number|seed|time|timestamp|label|target|class|unnamed: \d+",
    re.IGNORECASE,
)
_COUNTING_ROWS = 3  # in fewer, a column may count by chance

_Row = tuple[int, list[str]]  # a line number and its cells


def read_table(
    path: Path,
    columns: Sequence[str] = (),
    width: int | None = None,
    note: Callable[[str], None] = lambda _: None,
) -> Array:
    """The named columns, or else all of them, which must then be `width`. A header is optional without names.

    No row that could be a run is skipped, since leaving out failed runs would bias the result. `note` is
    told what was assumed about the file.
    """
    require_file(path, MAX_BYTES, "Give fewer rows or columns.")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return _table(file, columns, width, note)
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Save it as CSV in UTF-8.") from None
    except (csv.Error, InputError) as error:
        raise InputError(f"{path}: {error}.") from None


def _table(
    file: Iterable[str], columns: Sequence[str], width: int | None, note: Callable[[str], None]
) -> Array:
    # A line of spaces is a blank one. One of tabs may be a row of empty cells.
    cleaned = (line if line.strip(" \N{NO-BREAK SPACE}\r\n") else "\n" for line in file)
    lines, ahead = itertools.tee(cleaned)
    delimiter = _delimiter(list(itertools.islice(filter(None, map(str.strip, ahead)), _FIRST_ROWS)))
    del ahead  # or it would keep every line
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = ((reader.line_num, cells) for cells in reader if cells)
    first = list(itertools.islice(rows, _FIRST_ROWS))
    if all(map(_is_blank, first)):
        raise InputError("is empty. Give one sample to a row")
    header = _named_header(first, columns) if columns else _assumed_header(first)
    line, cells = next(row for row in first if not _is_blank(row)) if header is None else first[header]
    names = _trimmed(cells)
    chosen = [_find(column, names) for column in columns] or _every_column(line, names, width)
    if header is not None:
        if titles := [str(row[0]) for row in first[:header] if not _is_blank(row)]:
            note(f"Left out as a title: line {', '.join(titles)}.")
        if not columns:
            note(f"Line {line} was taken for the header, and is no sample: {_listed(names)}.")
    samples = itertools.chain(first[0 if header is None else header + 1 :], rows)
    table = _numbers(_without_blanks(samples, len(names), note), names, chosen, delimiter)
    if not columns and width is None:
        _require_only_outputs(table, names)
    return table


def _delimiter(lines: list[str]) -> str:
    """The first that half of these lines have, so that neither a title nor a decimal comma decides."""
    return next(
        (each for each in "\t;|" if 2 * sum(each in line for line in lines) >= max(len(lines), 1)), ","
    )


def _named_header(rows: list[_Row], columns: Sequence[str]) -> int:
    """The place of the first row that has these names. No sample may stand above it."""
    wanted = {column.strip().casefold() for column in columns}
    found = [len(wanted & {cell.strip().casefold() for cell in cells}) for _, cells in rows]
    if not max(found):  # the likeliest, for the message
        return max(range(len(rows)), key=lambda place: len(_trimmed(rows[place][1])))
    header = found.index(max(found))
    places = [index for index, cell in enumerate(rows[header][1]) if cell.strip().casefold() in wanted]
    for line, cells in rows[:header]:
        if any(_is_number(cell) for index, cell in enumerate(cells) if index in places):
            raise InputError(f"line {line} has a number above the header. Move it below, or remove it")
    return header


def _assumed_header(rows: list[_Row]) -> int | None:
    """The place of the first row if it has no number, or of the first row of several names below titles.

    A title fills one cell. In a file of one column it cannot be told from a header above a failed run.
    """
    filled = [place for place, row in enumerate(rows) if not _is_blank(row)]
    words = list(itertools.takewhile(lambda place: not any(map(_is_number, rows[place][1])), filled))
    if not words:
        return None
    header = next((place for place in words if len(_filled(rows[place][1])) > 1), words[0])
    names = [name.removeprefix("# ") for name in _filled(rows[header][1])]  # as numpy.savetxt writes it
    if header != words[-1] or len(set(names)) < len(names) or any(_FAILED.search(n[:200]) for n in names):
        line, cells = rows[words[-1]]
        raise InputError(
            f"line {line} ({_listed(_filled(cells))}) could be a run that failed. If it is, write nan for "
            "it. If it is the header, name its columns with --column NAME"
        )
    return header


def _every_column(line: int, names: list[str], width: int | None) -> list[int]:
    if width not in (None, len(names)):
        remedy = (
            "Name the columns in a first row" if any(map(_is_number, names)) else "Choose with --column NAME"
        )
        raise InputError(
            f"line {line} has {len(names)} columns ({_listed(names)}) and the set {width}. {remedy}"
        )
    if "" in names:
        raise InputError(
            f"line {line} has an empty cell, as above a column of row numbers. Choose with --column NAME"
        )
    return list(range(len(names)))


def _without_blanks(rows: Iterable[_Row], width: int, note: Callable[[str], None]) -> Iterator[_Row]:
    """Rows of empty cells are left out only at the end, where spreadsheets put them."""
    gap, previous, skipped = None, None, 0
    for row in rows:
        line, cells = row
        # For a missing value, pandas writes only the separators or, in a file of one column, "".
        if _is_blank(row) and (width > 1 or cells != [""]):
            gap = gap or (line if len(cells) > 1 else None)
            continue
        if gap:
            raise InputError(
                f"line {gap} is an empty row among the samples. Write nan if that run failed, or remove it"
            )
        skipped, previous = skipped + line - (previous or line - 1) - 1, line
        yield row
    if skipped and width == 1:
        note(f"Blank lines among the samples were left out: {skipped:,}. Write nan for a run that failed.")


def _numbers(rows: Iterable[_Row], names: list[str], chosen: list[int], delimiter: str) -> Array:
    values, marks = array("d"), _DecimalMarks(delimiter)
    unsplit = len(names) == 1 and delimiter == ","  # one column is saved with no quotes around 0,5
    split_rows = 0
    for line, cells in rows:
        if len(cells) > len(names) and "".join(cells[len(names) :]).strip():
            if not (unsplit and _is_number(whole := ",".join(cells))):
                raise InputError(
                    f"line {line} has more cells than the header or the first row. Write decimals with a "
                    "point, or put semicolons between the cells"
                )
            cells, split_rows = [whole], split_rows + 1
        try:
            values.extend([float(cells[index]) for index in chosen])
        except (ValueError, IndexError):
            values.extend([marks.read(line, cells[index] if index < len(cells) else "") for index in chosen])
        if marks.point is None and any("." in cells[index] for index in chosen):
            marks.point = line
    if not values:
        raise InputError("has a header and no samples. Give one sample to a row")
    marks.require_certain()
    table = np.frombuffer(values, np.float64).reshape(-1, len(chosen))
    if split_rows == len(table) >= _COUNTING_ROWS and _is_numbering(np.trunc(table[:, 0])):
        raise InputError("its rows could be decimals, or a run's number and a value. Name both columns if so")
    return table


class _DecimalMarks:
    """Reads decimal commas, and refuses a file in which a comma or a point may mark thousands."""

    def __init__(self, delimiter: str) -> None:
        self.point: int | None = None  # the first line that has one
        self._comma: tuple[int, str] | None = None
        self._certain = delimiter == ";"  # spreadsheets use it just where the comma is the decimal mark

    def read(self, line: int, cell: str) -> float:
        try:
            value = _number(cell)
        except ValueError:
            raise InputError(
                f"line {line} has {cell[:40]!r} where a number belongs. Write numbers like -1234.5, "
                "and nan for a run that failed"
            ) from None
        if "," in cell:
            self._comma = self._comma or (line, cell)
            self._certain = self._certain or not _THOUSANDS.fullmatch(cell.replace("\N{MINUS SIGN}", "-"))
        return value

    def require_certain(self) -> None:
        if self._comma and (self.point or not self._certain):
            line, cell = self._comma
            other = f", and line {self.point} a point" if self.point else ""
            raise InputError(
                f"line {line} has {cell[:40]!r}{other}, so a mark could be one of decimals or of thousands. "
                "Write numbers like -1234.5"
            )


def _is_blank(row: _Row) -> bool:
    return not "".join(row[1]).strip()


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _trimmed(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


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
            f"its header has {len(found) or 'no'} columns named {column!r}, among: {_listed(names)}. "
            "Name one of those"
        )
    return found[0]


def _listed(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) + ", ..." * (len(names) > 12)


def _number(text: str) -> float:
    return float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def _is_number(text: str) -> bool:
    try:
        _number(text)
    except ValueError:
        return False
    return True
