"""Rectangles that are copied from one seed to others. Trying one costs a run; finding one, dozens."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lapproof.offline_verify.testing.explore.models import Item

TRIES = 5  # on one seed, before it gets a search of its own


@dataclass(frozen=True, eq=False)
class UniversalPatch:
    origin: int  # the number of the seed that it was made for
    frame_shape: tuple[int, ...]
    place: tuple[slice, slice]
    pixels: Item

    @classmethod
    def cut(cls, origin: int, seed: Item, changed: Item) -> UniversalPatch:
        """The least rectangle around the change, which lies within the one that was searched."""
        rows, columns = np.nonzero((seed != changed).any(axis=2))
        place = slice(rows.min(), rows.max() + 1), slice(columns.min(), columns.max() + 1)
        return cls(origin, seed.shape, place, changed[place].copy())

    def stuck_on(self, seed: Item) -> Item:
        item = seed.copy()
        item[self.place] = self.pixels
        return item


class Album:
    """The stickers so far, and the batches in which each gave a failure."""

    def __init__(self) -> None:
        self._stickers: dict[int, UniversalPatch] = {}
        self._hits: dict[int, list[int]] = {}

    def add(self, batch: int, sticker: UniversalPatch) -> None:
        self._stickers.setdefault(sticker.origin, sticker)
        insort(self._hits.setdefault(sticker.origin, []), batch)

    def draw(self, before_batch: int, random: np.random.Generator) -> list[UniversalPatch]:
        """Any one, so that all are used; then those that worked most often in the earlier batches."""
        hits = {origin: bisect_left(each, before_batch) for origin, each in self._hits.items()}
        known = sorted(
            (origin for origin in hits if hits[origin]), key=lambda origin: (-hits[origin], origin)
        )
        if known:
            known.insert(0, known.pop(random.integers(len(known))))
        return [self._stickers[origin] for origin in known[:TRIES]]


def needs_scout(batch: int, stickers: Sequence[UniversalPatch]) -> bool:
    """Whether the batch's first seed is to be searched in full. That gets rarer, and never ends."""
    return not stickers or math.isqrt(batch) ** 2 == batch
