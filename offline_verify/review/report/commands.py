"""Command lines for the user to copy."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path


def report_command(logs: Sequence[Path], model: Path) -> str:
    out = _first_free("report", ".html")
    return f"lapproof report {words(*logs)} --model {words(model)} --out {out}"


def labelling_command(logs: Sequence[Path]) -> str:
    out = _first_free("to-label")
    return f"lapproof export {words(*logs)} --select 50 --out {out} && lapproof label {out}"


def gallery_command(explored: Path) -> str:
    return f"lapproof report {words(explored)} --out {_first_free('report', '.html')}"


def tuning_command(model: Path, *explored: Path) -> str:
    return f"lapproof tune {words(model, *explored)} --out {words(next_name(model))}"


def words(*paths: Path) -> str:
    """Text that neither a shell nor our own parser takes for anything but these paths."""
    return shlex.join(f"./{path}" if str(path).startswith("-") else str(path) for path in paths)


def next_name(model: Path) -> Path:
    """The first free one of m2, m3... after m1, or of best-2, best-3... after best."""
    model = model if model.name not in ("", "..") else model.resolve()
    match = re.fullmatch(r"(.*?)([0-9]{1,6})", model.name, re.DOTALL)
    stem, digits = match.groups() if match else (f"{model.name}-", "1")
    names = (model.with_name(f"{stem}{n:0{len(digits)}}") for n in itertools.count(int(digits) + 1))
    return next(name for name in names if not os.path.lexists(name))


def _first_free(stem: str, suffix: str = "") -> str:
    names = (f"{stem}{f'-{n}' if n > 1 else ''}{suffix}" for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
