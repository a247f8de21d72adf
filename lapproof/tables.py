"""The one CSV reader: separators, empty rows, titles, headers and numbers, as people and programs write them.

A caller chooses its columns, and decides which of the rows above its data it may pass over.
"""

from __future__ import annotations

import csv
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import TextIO

from lapproof.errors import InputError
from lapproof.files import require_file

SEPARATORS = "\t;|,"  # the comma is last, since it may also be a decimal mark
FIRST_ROWS = 100  # in which the separator and the header are looked for
_FIRST_CHARACTERS = 1 << 16  # in which a row of data is looked for too, if those rows are shorter
_BLOCK_LINES = 100
_ZEROED_SECTOR = "\0" * 512  # as a power cut leaves it
_MINUS = "\N{MINUS SIGN}"
_MAYBE_THOUSANDS = re.compile(rf"\s*[+{_MINUS}-]?[1-9]\d{{0,2}},\d{{3}}\s*")
_GROUPED = re.compile(r"\d{1,3}(?P<mark>[,.'\s])\d{3}((?P=mark)\d{3})*(?!(?P=mark))([,.]\d+)?")
# Where a formula could start. In many countries a spreadsheet splits the line at semicolons, and not commas.
_FORMULA_START = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[=+@-])")

CsvRow = tuple[int, list[str]]  # the line on which it ends, and its cells, which may end in spaces
RowTest = Callable[[list[str]], bool]


@dataclass(frozen=True)
class CsvFile:
    """An open CSV file."""

    separator: str
    rows: Iterator[CsvRow]


@contextmanager
def open_csv(
    path: Path,
    max_bytes: int,
    remedy: str,
    *,
    is_data: RowTest | None = None,
    keep_empty: bool = False,
    strict_quotes: bool = True,
    drop_zero_bytes: bool = False,
    spaced_commas: bool = False,
    max_lines: int = sys.maxsize,
    max_line_length: int | None = None,
) -> Iterator[CsvFile]:
    """Open a CSV file in UTF-8. An `InputError` raised in the block gets the path and a full stop added.

    Args:
        remedy: what to do about a file of over `max_bytes` or `max_lines`.
        is_data: whether a row is data that was split at the right separator, for a caller who can tell.
        keep_empty: also yield rows of empty cells. Blank lines and lines of spaces are never rows.
        strict_quotes: refuse a quote that is never closed, and text after one that is.
        drop_zero_bytes: read past them. By default a zeroed disk sector is refused, since it may hide rows.
        spaced_commas: where a comma and a space part the cells, a comma between digits is a decimal one.
    """
    require_file(path, max_bytes, remedy)

    def lines() -> Iterator[str]:
        file.seek(0)
        read = chain.from_iterable(
            _blocks_of_lines(file, max_line_length or max_bytes, max_lines, remedy, drop_zero_bytes)
        )
        return map(_with_decimal_points, read) if spaced_commas else read

    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            separator = _choose_separator(_first_lines(lines()), is_data)
            yield CsvFile(separator, _rows(lines(), separator, keep_empty, strict_quotes))
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}.") from None


def _blocks_of_lines(
    file: TextIO, max_line_length: int, max_lines: int, remedy: str, drop_zero_bytes: bool
) -> Iterator[list[str]]:
    """The file's lines, checked a block at a time, which is much quicker than one by one."""
    unread = iter(partial(file.readline, max_line_length + 1), "")
    count = 0
    while lines := list(islice(unread, _BLOCK_LINES)):
        block = "".join(lines)
        if len(block) > max_line_length and len(longest := max(lines, key=len)) > max_line_length:
            number = count + lines.index(longest) + 1
            raise InputError(f"line {number} is over {max_line_length >> 20} MB long. Correct it")
        count += len(lines)
        if count > max_lines:
            raise InputError(f"has more than {max_lines:,} lines. {remedy.removesuffix('.')}")
        if drop_zero_bytes:
            lines = [line.replace("\0", "") for line in lines]
        elif _ZEROED_SECTOR in block:
            raise InputError("is damaged: zero bytes stand in place of some rows. Write it again")
        # csv gives one empty cell for a line of spaces, as it does for "", which is a missing value.
        yield [line if line.strip(" \N{NO-BREAK SPACE}\r\n") else "\n" for line in lines]


def _with_decimal_points(line: str) -> str:
    """`a, -0.5, 1` for `a, -0,5, 1`. A line with any other comma that no space follows stays as it is."""
    cells = [cell.replace(",", ".") if is_number(cell) else cell for cell in line.rstrip(",\r\n").split(", ")]
    return line if len(cells) < 2 or any("," in cell for cell in cells) else ", ".join(cells)


def _rows(lines: Iterable[str], separator: str, keep_empty: bool, strict_quotes: bool) -> Iterator[CsvRow]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict_quotes)
    try:
        for cells in reader:
            if cells and (keep_empty or cells[0].strip() or not is_empty(cells)):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} cannot be read ({error}). Correct it") from None


def _first_lines(lines: Iterable[str]) -> list[str]:
    first, characters = [], 0
    for line in filter(str.strip, lines):
        first.append(line)
        characters += len(line)
        if len(first) >= FIRST_ROWS and characters >= _FIRST_CHARACTERS:
            break
    return first


def _choose_separator(lines: list[str], is_data: RowTest | None) -> str:
    """The first separator that splits the first row of data or, if none is known, that half the lines have.

    So neither a title nor a decimal comma decides.
    """
    of_one_column = None
    for separator in SEPARATORS:
        if is_data and (cells := _first_data(lines, separator, is_data)):
            if len(cells) > 1:
                return separator
            of_one_column = of_one_column or separator
    voters = [line.strip() for line in lines[:FIRST_ROWS]]
    usual = (mark for mark in SEPARATORS if 2 * sum(mark in line for line in voters) >= max(len(voters), 1))
    return of_one_column or next(usual, ",")


def _first_data(lines: list[str], separator: str, is_data: RowTest) -> list[str] | None:
    with suppress(InputError):  # at the wrong separator, a long row is one cell that is too long
        rows = _rows(lines, separator, keep_empty=False, strict_quotes=False)
        return next((cells for _, cells in rows if is_data(cells)), None)
    return None


def is_empty(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()


def filled(cells: Sequence[str]) -> list[str]:
    """The cells that are not empty, without the spaces around them."""
    return [cell.strip() for cell in cells if cell.strip()]


def trimmed(cells: Sequence[str]) -> list[str]:
    """The cells without the spaces around them, and without the empty ones that end the row."""
    stripped = [cell.strip() for cell in cells]
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped


@dataclass(frozen=True)
class Heading:
    """The top of a table."""

    titles: list[CsvRow]  # the rows above the header or, with no header, above the data
    header: CsvRow | None
    body: Iterator[CsvRow]  # every row below those, whether or not it is data


def _is_no_title(cells: list[str]) -> bool:
    """Whether a row is more than a title, which is one cell of text."""
    first, *others = filled(cells)
    return bool(others) or is_number(first)


def split_heading(
    rows: Iterable[CsvRow],
    is_data: RowTest,
    rank: Callable[[list[str]], int] = _is_no_title,
    *,
    last_wins: bool = False,
    within: int | None = FIRST_ROWS,
) -> Heading:
    """Part the titles and the header from the rest. They lie above the first row of data, `within` the first.

    The header is the first row of the highest `rank`, or the last if `last_wins`. A row of rank 0 is none.
    """
    rows = iter(rows)
    first = list(islice(rows, within))
    written = (row for row in first if not is_empty(row[1]))
    above = list(takewhile(lambda row: not is_data(row[1]), written))
    candidates = [row for row in above if rank(row[1])]
    if last_wins:
        candidates.reverse()
    header = max(candidates, key=lambda row: rank(row[1]), default=None)
    if header:
        titles, end = above[: above.index(header)], first.index(header) + 1
    else:
        titles, end = above, first.index(above[-1]) + 1 if above else 0
    return Heading(titles, header, chain(islice(first, end, None), rows))


def parse_number(cell: str) -> float | None:
    """A cell's number, in which a comma is a decimal mark, or None. NaN and infinity are numbers."""
    try:
        return float(cell.replace(",", ".").replace(_MINUS, "-"))
    except ValueError:
        return None


def is_number(cell: str) -> bool:
    return parse_number(cell) is not None


def parse_finite(cell: str) -> float | None:
    value = parse_number(cell)
    return value if value is not None and math.isfinite(value) else None


def parse_grouped(cell: str) -> float | None:
    """A finite number that may have marks between its thousands. A single comma or point is a decimal one."""
    value = parse_finite(cell)
    if value is None and (grouped := _GROUPED.fullmatch(cell)):
        return parse_finite(cell.replace(grouped["mark"], ""))
    return value


def spreadsheet_text(text: str) -> str:
    """The text of a cell to write, with an apostrophe wherever a spreadsheet would start a formula."""
    return _FORMULA_START.sub("'", text)


class NumberReader:
    """Reads the numbers of one file, where they may be large enough for 1,234 to have two meanings.

    Call `require_certain` after the last. `advice` ends the message about a cell that is no number, and
    `words`, in lower case, stand for numbers.
    """

    def __init__(self, separator: str, advice: str, words: Mapping[str, float] | None = None) -> None:
        self._advice, self._words = advice, words or {}
        self._point_line: int | None = None  # the first that has a point
        self._first_comma: tuple[int, str] | None = None  # its line and its cell
        self._comma_is_decimal = separator == ";"  # spreadsheets use semicolons just where it is

    def read(self, line: int, cells: Sequence[str]) -> list[float]:
        if self._point_line is None and "." in "".join(cells):
            self._point_line = line
        try:
            return [*map(float, cells)]
        except ValueError:
            return [self._read_cell(line, cell) for cell in cells]

    def _read_cell(self, line: int, cell: str) -> float:
        if self._words and (word := cell.strip().lower()) in self._words:
            return self._words[word]
        value = parse_number(cell)
        if value is None:
            raise InputError(f"line {line} has {cell[:40]!r} where a number belongs. {self._advice}")
        if "," in cell:
            self._first_comma = self._first_comma or (line, cell)
            self._comma_is_decimal = self._comma_is_decimal or not _MAYBE_THOUSANDS.fullmatch(cell)
        return value

    def require_certain(self) -> None:
        """Refuse the file if a comma or a point that was read could mark thousands."""
        if self._first_comma and (self._point_line or not self._comma_is_decimal):
            line, cell = self._first_comma
            other = f", and line {self._point_line} a point" if self._point_line else ""
            raise InputError(
                f"line {line} has {cell[:40]!r}{other}, so a mark could be one of decimals or of thousands. "
                "Write numbers like -1234.5"
            )
