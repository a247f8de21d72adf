"""VNN-COMP's instances.csv: a network, a property and a time limit in each row."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lapproof.errors import InputError
from lapproof.files import read_file
from lapproof.monitor.folders import what_was_given
from lapproof.tables import NumberReader, open_csv, split_heading, trimmed

MAX_BYTES = 16 << 20
MAX_INSTANCES = 100_000
NO_PROOF = "no-proof.txt"  # beside the instances of an export: why they cannot prove their model
_TIME_LIMIT = "Give a number of seconds above 0"


@dataclass(frozen=True)
class Instance:
    """One row of a suite."""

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
    """The instances of a suite, given as its file or its folder.

    `timeout_s` overrules each row's limit, and `default_s` is for a row without one. No row that could be an
    instance is skipped, since the suite might then pass for proved.
    """
    if path.is_dir():
        if not (path / "instances.csv").exists():
            cause = what_was_given(path, "it has no instances.csv")
            raise InputError(f"{path}: not a suite: {cause}. A model is proved by 'lapproof verify'.")
        path /= "instances.csv"
    folder = path.parent
    with open_csv(
        path, MAX_BYTES, "Split the suite.", is_data=partial(_is_instance, folder), strict_quotes=False
    ) as file:
        rows = list(file.rows)
        if any("\0" in "".join(cells) for _, cells in rows):
            raise InputError("has zero bytes, so it is damaged or not UTF-8 text. Save it as 'CSV UTF-8'")
        rows = list(split_heading(rows, partial(_may_name_files, folder)).body)
        if len(rows) > MAX_INSTANCES or not (rows or (folder / NO_PROOF).exists()):
            raise InputError(f"has {len(rows):,} instances. Give from 1 to {MAX_INSTANCES:,}")
        instances, numbers = [], NumberReader(file.separator, _TIME_LIMIT)
        for line, padded in rows:
            cells = trimmed(padded)
            if len(cells) not in (2, 3):
                count = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
                raise InputError(f"line {line}: has {count}. Write each row as NETWORK,PROPERTY,SECONDS")
            network, vnnlib = (_require_found(folder, name, line) for name in cells[:2])
            own_s = _seconds(numbers, cells[2], line) if cells[2:] else default_s
            instances.append(Instance(network, vnnlib, timeout_s or own_s, (cells[0], cells[1])))
        numbers.require_certain()
    return instances


def _is_instance(folder: Path, cells: list[str]) -> bool:
    names = trimmed(cells)[:2]
    return len(names) == 2 and all(_find(folder, name) for name in names)


def _may_name_files(folder: Path, cells: list[str]) -> bool:
    return any("." in name or os.path.exists(folder / name) for name in trimmed(cells)[:2])


def _find(folder: Path, name: str) -> Path | None:
    """The file of this name, or its packed form: VNN-COMP's suites list x.onnx, and hold x.onnx.gz."""
    for candidate in (name, f"{name}.gz"):
        if os.path.isfile(path := folder / candidate):
            return path
    return None


def _require_found(folder: Path, name: str, line: int) -> Path:
    path = _find(folder, name)
    if path is None:
        raise InputError(
            f"line {line}: there is no file {folder / name}. Paths start from this file's folder"
        )
    return path


def _seconds(numbers: NumberReader, cell: str, line: int) -> float:
    (seconds,) = numbers.read(line, [cell])
    if not 0 < seconds < math.inf:
        raise InputError(f"line {line}: the time limit is {cell[:40]!r}. {_TIME_LIMIT}")
    return seconds
