"""Arguments that are lists of numbers."""

from __future__ import annotations

import argparse
import math
import re
from pathlib import Path

from monitor.files import read_file


def numbers(text: str) -> list[float]:
    """An argument type: finite numbers with commas between, or @FILE for a file that holds them."""
    if text.startswith("@"):
        text = (
            read_file(Path(text[1:]), 64 << 20, "Give fewer numbers.").decode("utf-8-sig", "replace").strip()
        )
    try:
        values = [float(word) for word in re.split("[,\n]", text)]
    except ValueError:
        values = [math.nan]
    if not all(map(math.isfinite, values)):
        raise argparse.ArgumentTypeError(f"must be finite numbers with commas between, not {text[:60]!r}")
    return values


def allow_negative_lists(parser: argparse.ArgumentParser) -> None:
    """argparse would take -1,2 and -1e3 for options."""
    parser._negative_number_matcher = re.compile(r"-\.?\d")


def shortened(values: list[float], between: str = ",") -> str:
    return between.join(f"{value:.9g}" for value in values[:12]) + " ... (--json lists all)" * (
        len(values) > 12
    )
