"""A CSV file of image paths and labels, such as the `driving_log.csv` of Udacity's simulator."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from lapproof.errors import InputError
from lapproof.files import require_file
from lapproof.vehicle.model.model import WAYPOINT_WIDTH_PX, LabelKind
from lapproof.vehicle.recordings.cells import clocks_s, date_s, number_in
from lapproof.vehicle.recordings.decoding import read_image
from lapproof.vehicle.recordings.image_files import IMAGE_SUFFIXES, Entry, ImageFiles
from lapproof.vehicle.recordings.recording import AUTOPILOT, MAX_FRAMES, PERSON, person_steered, throttle_sent

SUFFIXES = (".csv", ".tsv")
MAX_BYTES = 256 << 20
MAX_CELLS = 20_000_000
MAX_LINE = 1 << 20  # characters
DEEPEST_TAIL = 32  # folders of a path from another machine
LONGEST_NAME = 200  # of a column; the rest is ignored
UDACITY = ("center", "left", "right", "steering", "throttle", "brake", "speed")
UDACITY_CLOCK = re.compile(r"\d{4}(_\d\d){5}_\d{3}$")
IMAGE_FOLDERS = ("IMG", "images")
SLACK = 0.1  # of a label's range; a click may land just outside the picture
CAPTION = re.compile(r"[^\W\d_]+[:.]?([ -][^/\\]*)?")  # starts with a word, and is no path

# Column names, in lower case and without spaces or punctuation.
_CENTRE = ("center", "centre", "centercam", "centerimage")
_STEERING = ("steering", "steeringangle", "steer", "angle", "userangle", "usersteering")
_LABELS = (*_STEERING, "waypoint", "v", "x", "label")
_CLOCKS = ("time", "timestamp", "times", "timems", "timestampms", "timens", "timestampns", "t")
_MODES = ("usermode", "mode", "drivemode", "drivingmode", "controlmode")
_THROTTLES, _PILOT_THROTTLES = ("userthrottle", "throttle"), ("pilotthrottle",)
_NO_VALUE = ("", "nan", "na", "n/a", "#n/a", "null", "none")


@dataclass(frozen=True, slots=True)
class _Row:
    line: int
    cells: list[str]


def lists_images(file: Path) -> bool:
    with file.open("rb") as content:
        start = content.read(1 << 16).replace(b"\0", b"").lower()
    return any(suffix.encode() in start for suffix in IMAGE_SUFFIXES)


def open_table(path: Path) -> ImageFiles:
    names, rows, captions = _read_rows(path)
    pictures = [index for index in range(len(names)) if any(_is_picture(row.cells[index]) for row in rows)]
    column = next((index for index in pictures if names[index] in _CENTRE), pictures[0])
    files = _locate(path, [row.cells[column] for row in rows])
    if not any(files):
        raise InputError(
            f"{path}: none of its pictures, such as {rows[0].cells[column]!r}, is there. "
            "Keep the file beside its pictures, or beside their folder."
        )
    kind, labels, notes = _labels(path, names, rows, files)
    clocks = _clocks(names, rows, column)
    if set(names) & set(_CLOCKS) and set(clocks) == {None}:
        notes.append("its times are neither numbers nor times of day, so they are left out")
    if captions:
        notes.append(f"rows that are no frames: {len(captions)}, such as line {captions[0].line}")
    modes = _modes(names, rows, notes)
    users, pilots = (_throttles(names, rows, wanted, notes) for wanted in (_THROTTLES, _PILOT_THROTTLES))
    throttles, autopilot = map(throttle_sent, modes, users, pilots), (not person_steered(m) for m in modes)
    entries = map(Entry, range(len(rows)), files, clocks, labels, throttles, autopilot)
    recording = ImageFiles(path, "Udacity" if tuple(names) == UDACITY else "CSV", kind, list(entries))
    recording.notes += notes
    return recording


def _read_rows(path: Path) -> tuple[list[str], list[_Row], list[_Row]]:
    """The columns' names, each frame's row, and rows such as totals. Titles above are passed over."""
    rows = _split(path)
    start = next(index for index, row in enumerate(rows) if any(map(_is_picture, row.cells)))
    headers = [row.cells for row in reversed(rows[:start]) if _is_header(row, rows[start])]
    # A row of units may stand between the header and the data.
    header = max(headers, key=lambda cells: any(name in _LABELS for name in _plain(cells)), default=None)
    names = _plain(header) if header else _guess(rows[start].cells)
    _require_room(path, len(names) * len(rows))
    kept: list[_Row] = []
    captions = []
    for row in rows[start:]:
        if not any(map(_is_picture, row.cells)):
            if row.cells == header or row.cells[0].startswith("#"):
                continue
            if _is_caption(row, kept[-1]):
                captions.append(row)
                continue
        if any(row.cells[len(names) :]):
            raise InputError(
                f"{path}: line {row.line} has {len(row.cells)} cells, and {len(names)} were expected. Write "
                "decimals with a point, and name the columns in a first row, as in 'image,steering'."
            )
        row.cells.extend([""] * (len(names) - len(row.cells)))
        kept.append(row)
    return names, kept, captions


def _is_caption(row: _Row, before: _Row) -> bool:
    """Whether it starts with words such as "Total", and is not a frame's row that has lost its picture."""
    index, cell = next((index, cell) for index, cell in enumerate(row.cells) if cell)
    above = before.cells[index] if index < len(before.cells) else ""
    is_value = above.startswith(cell) or cell.lower() in _NO_VALUE or _is_known_mode(cell)
    return not is_value and CAPTION.fullmatch(cell) is not None


def _split(path: Path) -> list[_Row]:
    """By the first separator that finds a picture beside other cells, or else one that finds it alone."""
    require_file(path, MAX_BYTES, "Split the recording.")
    chosen = None
    for delimiter in "\t;|,":
        first = next((row for row in _rows(path, delimiter) if any(map(_is_picture, row.cells))), None)
        if first and len(first.cells) > 1:
            return list(_rows(path, delimiter))
        chosen = chosen or (delimiter if first else None)
    if not chosen:
        raise InputError(f"{path}: no cell names a picture. List a path such as images/0.jpg in each row.")
    return list(_rows(path, chosen))


def _rows(path: Path, delimiter: str) -> Iterator[_Row]:
    reader, cells = csv.reader(_lines(path), delimiter=delimiter, skipinitialspace=True), 0
    try:
        for row in reader:
            _require_room(path, cells := cells + len(row))
            if any(stripped := [cell.strip() for cell in row]):
                yield _Row(reader.line_num, stripped)
    except csv.Error as error:
        raise InputError(f"{path}: line {reader.line_num} cannot be read ({error}). Correct it.") from None


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise InputError(f"{path}: line {number} is over {MAX_LINE >> 20} MB long. Correct it.")
                if number > MAX_FRAMES:
                    raise InputError(f"{path}: has more than {MAX_FRAMES:,} lines. Split the recording.")
                yield line.replace("\0", "")
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Save it as 'CSV UTF-8'.") from None


def _require_room(path: Path, cells: int) -> None:
    if cells > MAX_CELLS:
        raise InputError(f"{path}: has more than {MAX_CELLS:,} cells. Remove the columns that are not read.")


def _plain(names: Sequence[str]) -> list[str]:
    return [re.sub(r"\(.*\)|\[.*\]|[\W_]", "", name[:LONGEST_NAME].lower()) for name in names]


def _is_header(row: _Row, first: _Row) -> bool:
    """Words and no numbers, in more cells than a title fills."""
    named = [index for index, cell in enumerate(row.cells) if cell]
    filled = [index for index, cell in enumerate(first.cells) if cell]
    return len(named) >= min(2, len(filled)) and all(number_in(row.cells[index]) is None for index in named)


def _guess(cells: Sequence[str]) -> list[str]:
    """The names for a file that gives none."""
    pictures = [_is_picture(cell) for cell in cells]
    if pictures[1:3] == [True] * 2 or (pictures[0] and cells[1:3] == ["", ""]):
        return list(UDACITY)
    return ["image", "label"] if pictures[0] else ["label", "image"]


def _is_picture(cell: str) -> bool:
    return cell[cell.rfind(".") :].lower() in IMAGE_SUFFIXES


def _locate(path: Path, names: list[str]) -> list[Path | None]:
    """Each row's picture. Paths are shortened only if the table was written somewhere else."""
    given = [path.parent / name.replace("\\", "/") for name in names]
    files = [file if os.path.isfile(file) else None for file in given]
    moved, listed_as = not any(files), {file: file for file in files}
    for index, name in enumerate(names):
        # Udacity's names are unique, and its users join logs from several machines.
        if files[index] is None and (moved or UDACITY_CLOCK.search(PureWindowsPath(name).stem)):
            file = files[index] = _search(path.parent, PureWindowsPath(name))
            if file and moved and listed_as.setdefault(file, given[index]) != given[index]:
                raise InputError(
                    f"{path}: {name!r} is not there, and {file} could be another row's picture. "
                    "Make the paths relative to this file."
                )
    return files


def _search(folder: Path, name: PureWindowsPath) -> Path | None:
    tails = [folder.joinpath(*name.parts[start:]) for start in range(1, len(name.parts))[-DEEPEST_TAIL:]]
    return next(
        filter(os.path.isfile, [*tails, *(folder / each / name.name for each in IMAGE_FOLDERS)]), None
    )


def _labels(
    path: Path, names: list[str], rows: list[_Row], files: list[Path | None]
) -> tuple[LabelKind | None, list[float | None], list[str]]:
    name = next((each for each in _LABELS if each in names), None)
    if name is None:
        return None, [None] * len(rows), ["no column is named steering, v or x, so its frames have no labels"]
    if names.count(name) > 1:
        raise InputError(f"{path}: two columns are named '{name}'. Rename or remove one.")
    cells = [row.cells[names.index(name)] if any(map(_is_picture, row.cells)) else "" for row in rows]
    values = [number_in(cell) for cell in cells]
    steers = name in _STEERING or (name == "label" and any(value and value < -SLACK for value in values))
    left, right = (-1, 1) if steers else (0, _width_px(files) if name == "x" else 1)
    if name == "x" and all(abs(value or 0) <= 1 for value in values) and any(values):
        raise InputError(
            f"{path}: x is in pixels, and none is above 1. Name the column 'v' if it runs from 0 to 1, "
            "or 'steering' if it runs from -1 to 1."
        )
    labels = [None if value is None else (value - left) / (right - left) for value in values]
    for row, cell, label in zip(rows, cells, labels, strict=True):
        if cell.lower() not in _NO_VALUE and not (label is not None and -SLACK <= label <= 1 + SLACK):
            raise InputError(
                f"{path}: line {row.line} has {cell!r} for {name}, which must be a number from "
                f"{left} to {right}. Correct it, or name the column 'steering' (-1 to 1), 'v' (0 to 1) or "
                "'x' (pixels)."
            )
    kind: LabelKind = "steering" if steers else "waypoint"
    # Beside other measurements, v may as well be a speed and x a place on the floor.
    others = set(names) - {name, "", "y", *_CLOCKS}
    if name == "label" or (name in ("v", "x") and len(others) > 1):
        advice = "to choose, name the labels' column 'steering' or 'waypoint'"
        return kind, labels, [f"column '{name}' is read as {kind}, {left} (left) to {right}; {advice}"]
    return kind, labels, []


def _width_px(files: list[Path | None]) -> int:
    images = (read_image(file) for file in files if file)
    return next((image.shape[1] for image in images if image is not None), WAYPOINT_WIDTH_PX)


def _column(names: list[str], rows: list[_Row], wanted: Sequence[str]) -> tuple[str | None, list[str]]:
    """The first of these names that a column has, and its cells, which are empty where they hold no value."""
    name = next((each for each in wanted if each in names), None)
    if name is None:
        return None, [""] * len(rows)
    cells = (row.cells[names.index(name)] for row in rows)
    return name, ["" if cell.lower() in _NO_VALUE else cell for cell in cells]


def _modes(names: list[str], rows: list[_Row], notes: list[str]) -> list[str]:
    """Who drove each row. A column called mode may as well hold a gear, or 'train' and 'test'."""
    name, cells = _column(names, rows, _MODES)
    if name == "usermode" or not any(cells) or any(map(_is_known_mode, set(cells))):
        return cells
    notes.append(f"column '{name}' holds neither 'user' nor 'auto', so a person is taken to have steered")
    return [""] * len(rows)


def _is_known_mode(cell: str) -> bool:
    return bool(PERSON.fullmatch(cell) or AUTOPILOT.fullmatch(cell))


def _throttles(
    names: list[str], rows: list[_Row], wanted: Sequence[str], notes: list[str]
) -> list[float | None]:
    name, cells = _column(names, rows, wanted)
    values = [number_in(cell) if cell else None for cell in cells]
    # Percent or microseconds. An autopilot may ask for a little over 1.
    if any(cell and (value is None or abs(value) > 2) for cell, value in zip(cells, values, strict=True)):
        notes.append(f"column '{name}' is not all numbers from -1 to 1, so it is left out")
        return [None] * len(rows)
    return values


def _clocks(names: list[str], rows: list[_Row], pictures: int) -> list[float | None]:
    """In seconds."""
    name, cells = _column(names, rows, _CLOCKS)
    if name is None:
        stamps = (UDACITY_CLOCK.search(PureWindowsPath(row.cells[pictures]).stem) for row in rows)
        return [stamp and date_s(stamp[0], "%Y_%m_%d_%H_%M_%S_%f") for stamp in stamps]
    return clocks_s(cells)
