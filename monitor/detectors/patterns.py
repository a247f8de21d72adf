"""On/off patterns of the Flatten neurons, after Cheng, Nührenberg and Yasuoka (2019)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from lapproof.monitor.box import Activations, freeze


@dataclass(frozen=True, eq=False)
class Patterns:
    """A frame is familiar if its pattern differs from a known one in at most `tolerance` neurons."""

    levels: Activations  # (neurons,); a neuron is on above its level
    known: NDArray[np.uint8]  # (patterns, bytes), eight neurons to a byte
    tolerance: int

    def __post_init__(self) -> None:
        freeze(self, np.float32, "levels")
        freeze(self, np.uint8, "known")
        object.__setattr__(self, "tolerance", int(self.tolerance))
        if not (len(self.known) and self.known.shape[1:] == np.packbits(self.levels > 0).shape):
            raise ValueError("the patterns do not fit their levels")

    @classmethod
    def of(cls, points: Activations, tolerance: int = 0) -> Patterns:
        """A channel's mean is hardly ever 0, so the level is the median: 0 for a ReLU that is mostly off."""
        levels = np.median(points, axis=0)
        return cls(levels, np.unique(np.packbits(points > levels, axis=1), axis=0), tolerance)

    def distance(self, point: Activations) -> int:
        """The Hamming distance to the nearest known pattern."""
        return int(_bit_counts().take(self.known ^ np.packbits(point > self.levels)).sum(axis=1).min())

    def holding(self, points: Activations) -> Patterns:
        new = np.packbits(points > self.levels, axis=1)
        return replace(self, known=np.unique(np.vstack([self.known, new]), axis=0))


@cache
def _bit_counts() -> NDArray[np.uint8]:
    return np.array([byte.bit_count() for byte in range(256)], np.uint8)
