"""VNN-COMP's instances.csv: a network, a property and a time limit in each row."""

from __future__ import annotations

import csv
import math
from dataclasses import dataclass
from pathlib import Path

from lapproof.errors import InputError
from lapproof.files import read_file
from lapproof.monitor.folders import what_was_given

MAX_BYTES = 16 << 20
MAX_INSTANCES = 100_000
NO_PROOF = "no-proof.txt"  # beside the instances of an export: why they cannot prove their model
_FORM = "Write each row as NETWORK,PROPERTY,SECONDS"


@dataclass(frozen=True)
class Instance:
    network: Path
    property: Path
    timeout_s: float
    names: tuple[str, str]  # the two files, as the row gives them


def why_no_proof(path: Path) -> str | None:
    """Why this suite is not proved even if each instance is, if the export that wrote it said so."""
    note = (path if path.is_dir() else path.parent) / NO_PROOF
    if not note.exists():
        return None
    return read_file(note, 1 << 20, "Export it again.").decode(errors="replace").strip() or f"see {note}"


def read_instances(path: Path, timeout_s: float | None, default_s: float) -> list[Instance]:
    """`timeout_s` overrules each row's limit, and `default_s` is for a row without one."""
    if path.is_dir():
        if not (path / "instances.csv").exists():
            cause = what_was_given(path, "it has no instances.csv")
            raise InputError(f"{path}: not a suite: {cause}. A model is proved by 'lapproof verify'.")
        path /= "instances.csv"
    rows = _rows(path)
    if rows and _is_header(rows[0][1], path.parent):
        del rows[0]
    if len(rows) > MAX_INSTANCES or not (rows or why_no_proof(path)):
        raise InputError(f"{path}: has {len(rows):,} instances. Give from 1 to {MAX_INSTANCES:,}.")
    instances = []
    for line, cells in rows:
        place = f"{path}, line {line}"
        if len(cells) not in (2, 3):
            raise InputError(
                f"{place}: has {len(cells)} cell{'s' * (len(cells) > 1)}. {_FORM}, with no title."
            )
        network, vnnlib = (_find(path.parent, name, place) for name in cells[:2])
        own_s = _seconds(cells[2], place) if cells[2:] else default_s
        instances.append(Instance(network, vnnlib, timeout_s or own_s, (cells[0], cells[1])))
    return instances


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    content = read_file(path, MAX_BYTES, "Split the suite.")
    try:
        lines = content.decode("utf-8-sig").splitlines()
        first = next((line for line in lines if line.strip()), "")
        reader = csv.reader(
            lines, delimiter=next((d for d in "\t;" if d in first), ","), skipinitialspace=True
        )
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except (UnicodeDecodeError, csv.Error):
        content = b"\0"
    if b"\0" in content:
        raise InputError(f"{path}: is no CSV file in UTF-8. {_FORM}.")
    for _, cells in rows:
        while cells and not cells[-1]:
            cells.pop()
    return [row for row in rows if row[1]]


def _is_header(cells: list[str], folder: Path) -> bool:
    return len(cells) > 1 and not any("." in cell or (folder / cell).exists() for cell in cells[:2])


def _find(folder: Path, name: str, place: str) -> Path:
    """VNN-COMP's suites list x.onnx, and hold x.onnx.gz."""
    for path in (folder / name, folder / f"{name}.gz"):
        if path.is_file():
            return path
    raise InputError(f"{place}: there is no file {folder / name}. Paths start from this file's folder.")


def _seconds(cell: str, place: str) -> float:
    try:
        seconds = float(cell)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise InputError(f"{place}: the time limit is {cell[:40]!r}. Give a number of seconds above 0.")
    return seconds
