"""The callback through which long work tells its caller how far it has come."""

from __future__ import annotations

from collections.abc import Callable

Progress = Callable[[str, int, int | None], None]  # the stage, the steps done, and the steps in all if known


def silent(stage: str, done: int, total: int | None) -> None:
    """The `Progress` of a caller who wants none."""
