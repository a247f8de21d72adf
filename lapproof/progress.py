"""How long work tells the command line where it is, without printing."""

from __future__ import annotations

from collections.abc import Callable

Progress = Callable[[str, int, "int | None"], None]  # stage, steps done, steps in all


def silent(stage: str, done: int, total: int | None) -> None:
    """The `Progress` of a caller who wants none."""
