"""Phrases that both the results and the command line use. It imports no library."""

from __future__ import annotations

from collections.abc import Sequence

_MAX_SHOWN = 12
IN_FEATURE_SPACE = "The points are in feature space and may match no image. --json lists them."


def shortened(values: Sequence[float], between: str = ",") -> str:
    """The first few numbers of a list."""
    shown = between.join(f"{value:.9g}" for value in values[:_MAX_SHOWN])
    return f"{shown} ... (--json lists all)" if len(values) > _MAX_SHOWN else shown
