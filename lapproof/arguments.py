"""Argument types, and the arguments that mean the same in several commands."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from pathlib import Path

MOST_THREADS = 256


def number(allowed: Callable[[float], bool], wanted: str) -> Callable[[str], float]:
    """The type of a finite number for which `allowed` holds."""

    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and allowed(value)):
            raise argparse.ArgumentTypeError(f"must be {wanted}, not {text[:60]!r}")
        return value

    return parse


def whole(least: int = 0, most: int = 2**63 - 1) -> Callable[[str], int]:
    """The type of a whole number in a range."""

    def parse(text: str) -> int:
        if text.isdecimal() and len(text) < 30 and least <= int(text) <= most:
            return int(text)
        upto = f" to {most}" if most < 2**63 - 1 or len(text) > 18 else ""
        raise argparse.ArgumentTypeError(f"must be a whole number from {least}{upto}, not {text[:60]!r}")

    return parse


def finite(text: str) -> float:
    return number(lambda value: True, "a finite number")(text)


def positive(text: str) -> float:
    return number(lambda value: value > 0, "a number above 0")(text)


def seconds(text: str) -> float:
    """Timers overflow long before floats do."""
    return number(lambda value: 0 < value <= 1e8, "a number of seconds above 0, and at most 1e8")(text)


def add_model(parser: argparse.ArgumentParser, meaning: str = "a model's folder") -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help=meaning)


def add_seed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=whole(), default=0, metavar="N", help="the random seed (default: 0)")


def add_timeout(
    parser: argparse.ArgumentParser, default_s: float, of: str = "each property's search"
) -> None:
    meaning = f"seconds for {of} (default: {default_s:g})"
    parser.add_argument("--timeout", type=seconds, default=float(default_s), metavar="S", help=meaning)


def add_inference(parser: argparse.ArgumentParser) -> None:
    """Neither has a default here, so that a car file's setting stands."""
    add = parser.add_argument
    add("--provider", choices=("cpu", "cuda", "tensorrt"), help="where the backbone runs (default: cpu)")
    add("--threads", type=whole(1, MOST_THREADS), metavar="N", help="for the backbone (default: one a core)")


def add_images(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--record", choices=("incidents", "all", "none"), help="which images to keep (default: incidents)")
    add("--image-format", choices=("jpeg", "png"), help="png is lossless (default: jpeg)")
