"""An exploration from start to end: hand out batches of seeds, and store what comes back."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lapproof.errors import InputError
from lapproof.offline_verify.testing.explore.batch import Batch, Outcome, Searcher, search_batch
from lapproof.offline_verify.testing.explore.features import addable_columns, read_features
from lapproof.offline_verify.testing.explore.models import ModelUnderTest
from lapproof.offline_verify.testing.explore.neurons import CoverageTracker
from lapproof.offline_verify.testing.explore.oracle import choose_oracle
from lapproof.offline_verify.testing.explore.patches import Album, needs_scout
from lapproof.offline_verify.testing.explore.seeds import (
    Seed,
    frame_seeds,
    row_seeds,
)
from lapproof.offline_verify.testing.explore.settings import FEATURE_CONSTRAINT, PICTURE_CONSTRAINTS, Search
from lapproof.offline_verify.testing.explore.store import Store
from lapproof.offline_verify.workers import Workers
from lapproof.offline_verify.workers.tasks import Shared, Task
from lapproof.progress import Progress, silent
from lapproof.staging import require_new, staged_folder
from lapproof.vehicle.recordings.explored import Exploration

MAX_SEEDS = 100_000
GRACE_S = 1.0  # past the deadline, for the batches that are running to hand in the seeds that are done
HEAD_START = 1  # batches that may run beyond twice the number that are done


@dataclass(frozen=True)
class Budget:
    seconds: float = math.inf
    count: int = MAX_SEEDS
    started_s: float = dataclasses.field(default_factory=time.monotonic)

    @property
    def left_s(self) -> float:
        return self.started_s + self.seconds - time.monotonic()


@dataclass(frozen=True)
class Explored:
    stored: Exploration
    stopped_by: str  # seeds, count, seconds or interrupt
    device: str | None
    first_failure_s: float | None
    seconds: float

    def as_json(self) -> dict[str, Any]:
        stored, counts = self.stored, self.stored.counts()
        return {
            **counts,
            "silent_rate": stored.silent_rate,
            "failing_seeds": sum(bool(seed.failures) for seed in stored.seeds),
            "copied": sum(bool(seed.failures) and not seed.steps for seed in stored.seeds),
            "seeds": len(stored.seeds),
            "disagreed": len(stored.seeds) - counts["searched"],
            "harmless": sum(seed.harmless is not None for seed in stored.seeds),
            "constraints": stored.by_constraint,
            **stored.model_dump(mode="json", include={"coverage_before", "coverage_after", "models", "kind"}),
            **{name: value for name, value in vars(self).items() if name != "stored"},
        }


def explore(
    subjects: Sequence[ModelUnderTest],
    source: Path,
    out: Path,
    search: Search,
    budget: Budget,
    workers: Workers,
    progress: Progress = silent,
    before_writing: Callable[[], None] = lambda: None,
) -> Explored:
    """Whatever ends the search, Ctrl-C or a lost cluster included, `out` gets the seeds that were done."""
    require_new(out)
    oracle = choose_oracle(subjects, search)
    seeds, search = _open_seeds(subjects[0], source, search, budget, progress)
    if (first := next(seeds, None)) is None:
        cause = "no seed could be read in time" if budget.left_s < 0 else "has no frame that can be a seed"
        raise InputError(f"{source}: {cause}. Give more --seconds, or another recording of ordinary driving.")
    searcher = workers.prepare(Searcher, subjects, oracle, search, first.item)
    sizes, problem = [CoverageTracker(each).size for each in subjects], None
    with staged_folder(out) as draft:
        rounds = _Rounds(Store(draft, subjects, sizes, oracle), sum(sizes), search, budget, progress)
        try:
            stopped_by = rounds.run(itertools.chain([first], seeds), workers, searcher)
        except KeyboardInterrupt:
            stopped_by = "interrupt"
        except InputError as error:
            if not len(rounds.store):
                raise
            problem = error
        finally:
            before_writing()
            workers.cancel(rounds.running)
        stored = rounds.store.finish(source, search)
    if problem:
        raise InputError(f"{problem} What was found until then is in {out}.")
    return Explored(
        stored, stopped_by, rounds.device, rounds.first_failure_s, time.monotonic() - budget.started_s
    )


def _open_seeds(
    subject: ModelUnderTest, source: Path, search: Search, budget: Budget, progress: Progress
) -> tuple[Iterator[Seed], Search]:
    """The seeds, and the search with what depends on them filled in."""
    suitable = PICTURE_CONSTRAINTS if subject.preprocessing else (FEATURE_CONSTRAINT,)
    if wrong := set(search.constraints) - set(suitable):
        raise InputError(
            f"{subject.path}: '{min(wrong)}' does not suit its input. Choose from {', '.join(suitable)}."
        )
    search = dataclasses.replace(
        search, constraints=tuple(c for c in suitable if c in (search.constraints or suitable))
    )
    if subject.preprocessing:
        return frame_seeds(source, subject, search.seed, budget.started_s + budget.seconds, progress), search
    rows = read_features(source, subject)
    addable = addable_columns(rows, search.addable, source)
    return row_seeds(rows, search.seed), dataclasses.replace(search, addable=addable)


class _Rounds:
    """Batch n aims at the neurons that the first (n - HEAD_START) / 2 batches left off, with their stickers.

    It waits for those, and never hears of later ones. So its result does not depend on who finished first,
    while the number that can run at once grows without limit.
    """

    def __init__(
        self, store: Store, neurons: int, search: Search, budget: Budget, progress: Progress
    ) -> None:
        self.store, self._search, self._budget, self._progress = store, search, budget, progress
        self.running: dict[Task[tuple[list[Outcome], str]], tuple[int, Batch]] = {}
        self.device: str | None = None
        self.first_failure_s: float | None = None
        # The first batch in which each neuron was on: for a seed, and for any frame.
        self._first_on = np.full((2, neurons), np.iinfo(np.int64).max)
        self._started = self._drawn = 0
        self._album = Album()

    def run(self, seeds: Iterator[Seed], workers: Workers, searcher: Shared[Searcher]) -> str:
        """Returns what ended it."""
        budget, more = self._budget, True
        while budget.left_s > -GRACE_S:
            while more and budget.left_s > 0 and self._has_room(workers):
                # The last batch is filled up even past the count, or its seeds would depend on the count.
                drawn = list(itertools.islice(seeds, self._search.batch))
                if drawn:
                    batch = self._batch(drawn)
                    self.running[workers.submit(search_batch, batch, searcher)] = self._started, batch
                    self._started, self._drawn = self._started + 1, self._drawn + len(drawn)
                more = bool(drawn) and self._drawn < budget.count
            if not self.running:
                break
            for task in workers.wait(self.running, min(budget.left_s + GRACE_S, 1.0)):
                self._keep(*self.running.pop(task), *task.result())
            self._tell()
        if len(self.store) == budget.count:
            return "count"
        return "seconds" if budget.left_s < 0 else "seeds"

    def _batch(self, seeds: Sequence[Seed]) -> Batch:
        by_seeds, by_any = self._first_on < self._horizon
        stickers = self._album.draw(self._horizon, np.random.default_rng([self._search.seed, self._started]))
        scout = self._search.copies and needs_scout(self._started, stickers)
        return Batch(seeds, by_seeds, by_any, self._budget.left_s, stickers, scout)

    @property
    def _horizon(self) -> int:
        return (self._started - HEAD_START) // 2

    def _has_room(self, workers: Workers) -> bool:
        informed = all(number >= self._horizon for number, _ in self.running.values())
        return informed and len(self.running) < workers.count

    def _keep(self, number: int, batch: Batch, outcomes: list[Outcome], device: str) -> None:
        self.device = device
        wanted = {
            seed.number: seed for seed in batch.seeds[: self._budget.count - number * self._search.batch]
        }
        for outcome in (each for each in outcomes if each.number in wanted):
            self.store.add(wanted[outcome.number], outcome)
            on = np.array([outcome.by_seed, outcome.by_any])
            self._first_on[on] = np.minimum(self._first_on[on], number)
            if outcome.sticker:
                self._album.add(number, outcome.sticker)
            if outcome.failures and self.first_failure_s is None:
                self.first_failure_s = time.monotonic() - self._budget.started_s

    def _tell(self) -> None:
        budget = self._budget
        if math.isfinite(budget.seconds):
            total = math.ceil(budget.seconds)
            self._progress("Exploring, in seconds", min(int(budget.seconds - budget.left_s), total), total)
        else:
            self._progress("Exploring, in seeds", len(self.store), budget.count)
