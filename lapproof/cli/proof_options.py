"""The options that the commands which prove have in common."""

from __future__ import annotations

import argparse
from collections.abc import Mapping


def add_arithmetic(parser: argparse._ActionsContainer) -> None:
    add = parser.add_argument
    add("--float32", action="store_true", help="cover float32 rounding too, not only real numbers")
    add("--no-normalise", action="store_true", help="ignore the scaling in a .nnet file's header")


def add_method(parser: argparse.ArgumentParser, methods: Mapping[str, str], meaning: str) -> None:
    """Add --method, and a section of the help that says what each one does."""
    parser.add_argument("--method", choices=methods, metavar="NAME", help=f"{meaning}; see below")
    parser.add_argument_group("methods", "\n".join(f"{name:<13}{what}" for name, what in methods.items()))
