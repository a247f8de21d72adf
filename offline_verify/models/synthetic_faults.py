"""Faults that are put into some training frames, so that the monitor learns where they lie."""

from __future__ import annotations

from functools import partial

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from lapproof.monitor.box import Activations
from lapproof.monitor.detectors.mahalanobis import SyntheticFault
from lapproof.offline_verify.corruptions import Fault, swapped, turned
from lapproof.vehicle.inference.networks import Backbone
from lapproof.vehicle.model.preprocessing import Image

MAX_REHEARSED = 480  # frames, of all faults together


def _knocked(share: float, image: Image, random: Generator) -> Image:
    return turned(image, share * random.uniform(15, 30), zoom=random.uniform(1, 1.3))


# These leave a sharp, well-lit picture of the same scene, and so lie nearest to ordinary frames.
FAULTS: tuple[Fault, ...] = (partial(_knocked, -1), partial(_knocked, 1), swapped)
# Turning a picture also smooths it. Without this, a day with less sensor noise would look rolled.
HARMLESS: Fault = partial(_knocked, 0.05)
REHEARSED = (*FAULTS, HARMLESS)


class FaultSynthesiser:
    """Offer it each of about `frames` frames, in order."""

    def __init__(self, backbone: Backbone, frames: int) -> None:
        self._backbone, self._random = backbone, np.random.default_rng(0)
        self._stride, self._row = max(round(frames / MAX_REHEARSED), 1), -1
        self._made: list[dict[int, Activations]] = [{} for _ in REHEARSED]

    def offer(self, image: Image) -> None:
        self._row += 1
        if self._row % self._stride == 0:
            turn = self._row // self._stride % len(REHEARSED)
            faulty = REHEARSED[turn](self._backbone.preprocessing.resize(image), self._random)
            if (early := self._backbone(faulty).early) is not None:
                self._made[turn][self._row] = early

    def rehearsals(self, kept: NDArray[np.bool_]) -> tuple[SyntheticFault, ...]:
        """Those of the frames that `kept` marks among all that were offered, numbered among these."""
        numbers, found = np.cumsum(kept) - 1, []
        for change, made in zip(REHEARSED, self._made, strict=True):
            if rows := [row for row in made if kept[row]]:
                found.append(
                    SyntheticFault(numbers[rows], np.array([made[row] for row in rows]), change is HARMLESS)
                )
        return tuple(found)
