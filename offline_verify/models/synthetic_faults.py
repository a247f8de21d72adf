"""Synthetic faults, put into some training frames so that the monitor learns where they lie.

This is a form of outlier exposure (Hendrycks, Mazeika and Dietterich, 2019).
"""

from __future__ import annotations

from functools import partial

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from lapproof.monitor.box import Activations
from lapproof.monitor.detectors.detector import SyntheticFault
from lapproof.offline_verify.corruptions import Fault, swapped, turned
from lapproof.vehicle.inference.networks import Backbone
from lapproof.vehicle.model.preprocessing import Image

MAX_FRAMES = 480  # of all faults together


def _rolled(factor: float, image: Image, random: Generator) -> Image:
    """The image of a camera that is rolled by `factor` times 15 to 30 degrees."""
    return turned(image, factor * random.uniform(15, 30), zoom=random.uniform(1, 1.3))


# These leave a sharp, well-lit picture of the same scene, and so lie nearest to in-distribution frames.
FAULTS: tuple[Fault, ...] = (partial(_rolled, -1), partial(_rolled, 1), swapped)
# Turning a picture also smooths it. Without this, a day with less sensor noise would look rolled.
HARMLESS: Fault = partial(_rolled, 0.05)
CHANGES = (*FAULTS, HARMLESS)


class FaultSynthesiser:
    """Collects the early activations of some frames, under each fault in turn.

    Offer it every frame, in order. `frames` is about how many those will be.
    """

    def __init__(self, backbone: Backbone, frames: int) -> None:
        self._backbone = backbone
        self._random = np.random.default_rng(0)
        self._stride = max(round(frames / MAX_FRAMES), 1)
        self._row = -1
        self._made: list[dict[int, Activations]] = [{} for _ in CHANGES]

    def offer(self, image: Image) -> None:
        self._row += 1
        if self._row % self._stride == 0:
            turn = self._row // self._stride % len(CHANGES)
            faulty = CHANGES[turn](self._backbone.preprocessing.resize(image), self._random)
            early = self._backbone(faulty).early
            if early is not None:
                self._made[turn][self._row] = early

    def synthetic_faults(self, kept: NDArray[np.bool_]) -> tuple[SyntheticFault, ...]:
        """The faults made from the offered frames that `kept` marks, with rows numbered among those."""
        numbers = np.cumsum(kept) - 1
        found = []
        for change, made in zip(CHANGES, self._made, strict=True):
            rows = [row for row in made if kept[row]]
            if rows:
                early = np.array([made[row] for row in rows])
                found.append(SyntheticFault(numbers[rows], early, harmless=change is HARMLESS))
        return tuple(found)
