"""Handing batches of seeds to workers, so that the findings do not depend on how many there are."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lapproof.errors import InputError
from lapproof.offline_verify.testing.explore.batch import SeedBatch, SeedResult
from lapproof.offline_verify.testing.explore.models import ModelUnderTest, NetworkInput
from lapproof.offline_verify.testing.explore.options import ExploreOptions
from lapproof.offline_verify.testing.explore.oracle import Oracle
from lapproof.offline_verify.testing.explore.patches import PatchPool, needs_patch_seed
from lapproof.offline_verify.testing.explore.seeds import Seed
from lapproof.offline_verify.testing.explore.writer import ExplorationWriter
from lapproof.offline_verify.workers import Shared, Task, Workers
from lapproof.progress import Progress

GRACE_S = 1.0  # past the deadline, for the batches that are running to hand in the seeds that are done
HEAD_START = 1  # batches that may run beyond twice the number that are done

StoppedBy = Literal["seeds", "count", "seconds", "interrupt"]  # "seeds" if none was left
_BatchResult = tuple[list[SeedResult], str]  # with the name of torch's device


@dataclass(frozen=True)
class StoppingRule:
    """After how long, or how many seeds, an exploration ends."""

    seconds: float
    count: int
    started_s: float  # by `time.monotonic`

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.started_s

    @property
    def left_s(self) -> float:
        return self.seconds - self.elapsed_s


class BatchSearcher:
    """What a worker keeps between tasks. torch is loaded only here, so a cluster's client needs none."""

    def __init__(
        self, models: Sequence[ModelUnderTest], oracle: Oracle, options: ExploreOptions, sample: NetworkInput
    ) -> None:
        self._created_s: float | None = time.monotonic()
        try:
            from lapproof.offline_verify.testing.explore.ascent import GradientAscent
        except ModuleNotFoundError as error:
            raise InputError(
                f"A worker lacks {error.name}. Install lapproof's 'train' extra there."
            ) from None
        self._ascent = GradientAscent(models, oracle, options, sample)

    def search(self, batch: SeedBatch) -> _BatchResult:
        """The results of the seeds that were done in time. The first batch's includes the worker's start."""
        started_s = self._created_s or time.monotonic()
        self._created_s = None
        return self._ascent.search(batch, started_s + batch.seconds), self._ascent.device.type


class BatchScheduler:
    """Runs batches until the rule stops it, and gives their results to the writer.

    Batch n aims at the neurons that the first (n - HEAD_START) / 2 batches left off, and tries their patches.
    It waits for those, and never hears of later ones. So its result does not depend on who finished first,
    while the number that can run at once grows without limit.
    """

    def __init__(
        self, writer: ExplorationWriter, options: ExploreOptions, rule: StoppingRule, progress: Progress
    ) -> None:
        self._writer, self._options, self._rule, self._progress = writer, options, rule, progress
        self.running: dict[Task[_BatchResult], tuple[int, SeedBatch]] = {}
        self.device: str | None = None
        self.first_failure_s: float | None = None
        # The first batch in which each neuron was on: a row for seeds, and a row for any input.
        self._first_on = np.full((2, writer.neurons), np.iinfo(np.int64).max)
        self._batches_started = self._seeds_drawn = 0
        self._patches = PatchPool()

    def run(self, seeds: Iterator[Seed], workers: Workers, searcher: Shared[BatchSearcher]) -> StoppedBy:
        rule, has_more = self._rule, True
        while rule.left_s > -GRACE_S:
            while has_more and rule.left_s > 0 and self._has_room(workers):
                # The last batch is filled up even past the count, or its seeds would depend on the count.
                drawn = list(itertools.islice(seeds, self._options.batch))
                if drawn:
                    batch = self._next_batch(drawn)
                    task = workers.submit(BatchSearcher.search, searcher, batch)
                    self.running[task] = self._batches_started, batch
                    self._batches_started += 1
                    self._seeds_drawn += len(drawn)
                has_more = bool(drawn) and self._seeds_drawn < rule.count
            if not self.running:
                break
            for task in workers.wait(self.running, min(rule.left_s + GRACE_S, 1.0)):
                number, batch = self.running.pop(task)
                results, self.device = task.result()
                self._keep(number, batch, results)
            self._report_progress()
        if len(self._writer) == rule.count:
            return "count"
        return "seconds" if rule.left_s < 0 else "seeds"

    @property
    def _horizon(self) -> int:
        """How many of the first batches the next one hears of."""
        return (self._batches_started - HEAD_START) // 2

    def _next_batch(self, seeds: Sequence[Seed]) -> SeedBatch:
        by_seeds, by_any = self._first_on < self._horizon
        random = np.random.default_rng([self._options.seed, self._batches_started])
        patches = self._patches.draw(self._horizon, random)
        has_patch_seed = self._options.copies_patches and needs_patch_seed(self._batches_started, patches)
        return SeedBatch(seeds, by_seeds, by_any, self._rule.left_s, patches, has_patch_seed)

    def _has_room(self, workers: Workers) -> bool:
        informed = all(number >= self._horizon for number, _ in self.running.values())
        return informed and len(self.running) < workers.count

    def _keep(self, number: int, batch: SeedBatch, results: list[SeedResult]) -> None:
        within_count = self._rule.count - number * self._options.batch
        wanted = {seed.number: seed for seed in batch.seeds[:within_count]}
        for result in results:
            if result.number not in wanted:
                continue
            self._writer.add(wanted[result.number], result)
            on = np.array([result.covered_by_seed, result.covered_by_any])
            self._first_on[on] = np.minimum(self._first_on[on], number)
            if result.patch:
                self._patches.add(number, result.patch)
            if result.failures and self.first_failure_s is None:
                self.first_failure_s = self._rule.elapsed_s

    def _report_progress(self) -> None:
        rule = self._rule
        if math.isfinite(rule.seconds):
            total = math.ceil(rule.seconds)
            self._progress("Exploring, in seconds", min(int(rule.elapsed_s), total), total)
        else:
            self._progress("Exploring, in seeds", len(self._writer), rule.count)
