"""One task of an exploration: a few seeds in, and what became of each out. The client needs no torch."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lapproof.errors import InputError
from lapproof.offline_verify.testing.explore.models import Item, ModelUnderTest, Reading
from lapproof.offline_verify.testing.explore.neurons import Covered
from lapproof.offline_verify.testing.explore.oracle import Judgement, Oracle
from lapproof.offline_verify.testing.explore.patches import UniversalPatch
from lapproof.offline_verify.testing.explore.seeds import Seed
from lapproof.offline_verify.testing.explore.settings import Search

if TYPE_CHECKING:
    from lapproof.offline_verify.testing.explore.ascent import Ascent


@dataclass(frozen=True, eq=False)
class Batch:
    seeds: Sequence[Seed]
    by_seeds: Covered  # by earlier batches
    by_any: Covered
    seconds: float  # after which the seeds that are not done are given up
    stickers: Sequence[UniversalPatch] = ()  # to try on each seed, in order
    scout: bool = False  # the first seed is searched in full, and so makes a strong sticker


@dataclass(frozen=True, eq=False)
class Generated:
    item: Item
    constraint: str
    readings: Sequence[Reading]
    judgement: Judgement


@dataclass(frozen=True, eq=False)
class Outcome:
    """Everything in it was read from the deployed networks."""

    number: int
    readings: Sequence[Reading]  # on the seed
    constraints: tuple[str, ...]
    steps: int
    failures: Sequence[Generated]
    harmless: Generated | None
    by_seed: Covered  # neurons that the batch was told of may be left out
    by_any: Covered
    sticker: UniversalPatch | None  # that it made, or that worked on it


class Searcher:
    """What a worker keeps between tasks. `sample` is an input on which torch must agree with onnxruntime."""

    def __init__(
        self, subjects: Sequence[ModelUnderTest], oracle: Oracle, search: Search, sample: Item
    ) -> None:
        self._made_s: float | None = time.monotonic()
        try:
            from lapproof.offline_verify.testing.explore.ascent import Ascent
        except ModuleNotFoundError as error:
            raise InputError(
                f"A worker lacks {error.name}. Install lapproof's 'train' extra there."
            ) from None
        self._ascent: Ascent = Ascent(subjects, oracle, search, sample)

    def __call__(self, batch: Batch) -> tuple[list[Outcome], str]:
        """Also names the device. The first batch's time includes the worker's start."""
        started_s, self._made_s = self._made_s or time.monotonic(), None
        return self._ascent(batch, started_s + batch.seconds), self._ascent.device.type


def search_batch(batch: Batch, searcher: Searcher) -> tuple[list[Outcome], str]:
    return searcher(batch)
