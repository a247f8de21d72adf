"""An exploration from start to end: from networks and seeds to a folder of failures, and their figures."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lapproof.errors import InputError
from lapproof.files import PathName, as_path, as_paths
from lapproof.offline_verify.models.training import require_train_extra
from lapproof.offline_verify.testing.explore.features import addable_columns, read_features
from lapproof.offline_verify.testing.explore.models import ModelUnderTest, load_models
from lapproof.offline_verify.testing.explore.options import (
    FEATURE_CONSTRAINT,
    PICTURE_CONSTRAINTS,
    ExploreOptions,
)
from lapproof.offline_verify.testing.explore.oracle import choose_oracle
from lapproof.offline_verify.testing.explore.scheduler import (
    BatchScheduler,
    BatchSearcher,
    StoppedBy,
    StoppingRule,
)
from lapproof.offline_verify.testing.explore.seeds import Seed, frame_seeds, row_seeds
from lapproof.offline_verify.testing.explore.writer import ExplorationWriter
from lapproof.offline_verify.testing.option_checks import checked_float, checked_int
from lapproof.offline_verify.workers import Workers
from lapproof.progress import Progress, silent
from lapproof.serialise import NOT_IN_JSON, Serialisable
from lapproof.staging import require_new, staged_folder
from lapproof.vehicle.recordings import Recording, RecordingSummary, open_recording
from lapproof.vehicle.recordings.explored import Exploration
from lapproof.vehicle.recordings.recording import require_no_span

MAX_SEEDS = 100_000
DEFAULT_SECONDS = 60.0
_DEFAULT_OPTIONS = ExploreOptions()


@dataclass(frozen=True)
class ConstraintCounts:
    """The seeds on which one constraint was tried, the failures that it gave, and the silent ones."""

    searched: int
    found: int
    silent: int


@dataclass(frozen=True)
class ModelCoverage:
    """One network's neuron coverage: by the seeds, and with what was generated."""

    path: str
    digest: str
    neurons: int
    coverage_before: float
    coverage_after: float


@dataclass(frozen=True)
class ExploreResult(Serialisable):
    """What an exploration found. The fields, but for `limit`, are the keys of `--json`."""

    searched: int  # seeds on which the networks agreed to begin with
    found: int  # failures
    silent: int  # failures on which the monitor stayed quiet
    silent_rate: float  # the share of the searched seeds that have one
    failing_seeds: int
    copied: int  # seeds whose failure is a patch made for another
    seeds: int  # that were done
    disagreed: int  # seeds that were passed over
    harmless: int
    constraints: Mapping[str, ConstraintCounts]
    kind: Literal["waypoint", "regression", "classifier"]
    models: tuple[ModelCoverage, ...]
    coverage_before: float  # over the neurons of all the networks
    coverage_after: float
    stopped_by: StoppedBy
    device: str | None  # torch's; None if no batch came back
    first_failure_s: float | None
    seconds: float
    out: Path
    recordings: tuple[RecordingSummary, ...]  # the seeds', unless they are features
    limit: float = field(metadata=NOT_IN_JSON)  # an answer that moves further is a failure


def explore_models(
    models: PathName | Iterable[PathName],
    seeds: PathName,
    out: PathName,
    *,
    options: ExploreOptions = _DEFAULT_OPTIONS,
    preset: str | None = None,
    first: int = 0,
    last: int | None = None,
    seconds: float | None = None,
    count: int | None = None,
    workers: int | Workers | None = 1,
    cluster: str | None = None,
    progress: Progress = silent,
    started_s: float | None = None,
    before_writing: Callable[[], None] = lambda: None,
) -> ExploreResult:
    """Generate inputs on which networks fail, and on which their monitors stay quiet.

    Whatever ends the search, `out` gets the seeds that were done: Ctrl-C returns a result, and a lost cluster
    raises `InputError`. With one worker the search runs in this process, and sets torch to one thread.

    Args:
        models: models' folders, or plain ONNX files. Several are set against each other.
        seeds: a recording, or a CSV file for networks on features.
        out: the folder to create, in the form of docs/formats/exploration.md.
        options: what may change, what is a failure, and how to search.
        preset: the scaling of plain files' pictures: "rgb" (the default), "donkey", "jetracer" or "jetbot".
        first, last: the numbers of the first and the last frame to read of the recording.
        seconds: stop after this long; by default 60, unless `count` is given.
        count: stop after this many seeds, so that a run repeats.
        workers, cluster: a number of processes, None for one a core; or a Dask scheduler's address.
        progress: is called with a stage's name, the steps done and the steps in all.
        started_s: the reading of `time.monotonic` from which `seconds` counts; by default, now.
        before_writing: is called when the search ends, so that a caller can hold off further interrupts.

    Returns:
        The numbers of seeds and failures, and the neuron coverage before and after.

    Example:
        >>> found = explore_models("m1", "mycar/day2", "found", count=100, options=ExploreOptions(worst=True))
        >>> print(found.failing_seeds, found.silent_rate)
    """
    rule = _stopping_rule(seconds, count, time.monotonic() if started_s is None else started_s)
    source, folder = as_path(seeds), as_path(out)
    with Workers.given(workers, cluster, fresh=True) as pool:
        if not pool.remote:
            require_train_extra("Exploring", ["torch"])
        paths = as_paths(models)
        tested = load_models(paths, preset)
        require_new(folder)
        oracle = choose_oracle(tested, options)
        recording = None
        if tested[0].preprocessing:
            recording = open_recording(source, first=first, last=last)
        else:
            require_no_span(first, last, "a table of features")
        drawn, options = _open_seeds(tested[0], source, recording, options, rule, progress)
        opening = next(drawn, None)
        if opening is None:
            cause = "no seed could be read in time" if rule.left_s < 0 else "has no frame that can be a seed"
            raise InputError(
                f"{source}: {cause}. Give more time (--seconds), or another recording of ordinary driving."
            )
        searcher = pool.prepare(BatchSearcher, tested, oracle, options, opening.item)
        problem = None
        with staged_folder(folder) as draft:
            writer = ExplorationWriter(draft, tested, oracle)
            scheduler = BatchScheduler(writer, options, rule, progress)
            try:
                stopped_by = scheduler.run(itertools.chain([opening], drawn), pool, searcher)
            except KeyboardInterrupt:
                stopped_by = "interrupt"
            except InputError as error:
                if not len(writer):
                    raise
                problem = error
            finally:
                before_writing()
                pool.cancel(scheduler.running)
            stored = writer.finish(source, options)
        if problem:
            raise InputError(f"{problem} What was found until then is in {folder}.")
        return _result(stored, folder, stopped_by, scheduler, rule.elapsed_s, recording)


def _stopping_rule(seconds: float | None, count: int | None, started_s: float) -> StoppingRule:
    if seconds is None:
        limit_s = DEFAULT_SECONDS if count is None else math.inf
    else:
        limit_s = checked_float("seconds", seconds, lambda value: value > 0, "a number above 0")
    max_seeds = MAX_SEEDS if count is None else checked_int("count", count, 1, MAX_SEEDS)
    return StoppingRule(limit_s, max_seeds, started_s)


def _open_seeds(
    tested: ModelUnderTest,
    source: Path,
    recording: Recording | None,
    options: ExploreOptions,
    rule: StoppingRule,
    progress: Progress,
) -> tuple[Iterator[Seed], ExploreOptions]:
    """The seeds, and the options with the defaults that depend on them filled in."""
    suitable = PICTURE_CONSTRAINTS if tested.preprocessing else (FEATURE_CONSTRAINT,)
    if wrong := set(options.constraints) - set(suitable):
        raise InputError(
            f"{tested.path}: '{min(wrong)}' does not suit its input. Choose from {', '.join(suitable)}."
        )
    chosen = [name for name in suitable if name in (options.constraints or suitable)]
    options = dataclasses.replace(options, constraints=chosen)
    if recording is not None:
        return frame_seeds(recording, tested, options.seed, rule.started_s + rule.seconds, progress), options
    rows = read_features(source, tested)
    addable = addable_columns(rows, options.addable, source)
    return row_seeds(rows, options.seed), dataclasses.replace(options, addable=addable)


def _result(
    stored: Exploration,
    out: Path,
    stopped_by: StoppedBy,
    scheduler: BatchScheduler,
    seconds: float,
    recording: Recording | None,
) -> ExploreResult:
    total = ConstraintCounts(**stored.counts())
    failing = [seed for seed in stored.seeds if seed.failures]
    return ExploreResult(
        searched=total.searched,
        found=total.found,
        silent=total.silent,
        silent_rate=stored.silent_rate,
        failing_seeds=len(failing),
        copied=sum(seed.steps == 0 for seed in failing),
        seeds=len(stored.seeds),
        disagreed=len(stored.seeds) - total.searched,
        harmless=sum(seed.harmless is not None for seed in stored.seeds),
        constraints={name: ConstraintCounts(**counts) for name, counts in stored.by_constraint.items()},
        kind=stored.kind,
        models=tuple(ModelCoverage(**model.model_dump()) for model in stored.models),
        coverage_before=stored.coverage_before,
        coverage_after=stored.coverage_after,
        stopped_by=stopped_by,
        device=scheduler.device,
        first_failure_s=scheduler.first_failure_s,
        seconds=seconds,
        out=out,
        recordings=() if recording is None else (recording.summary(),),
        limit=stored.limit,
    )
