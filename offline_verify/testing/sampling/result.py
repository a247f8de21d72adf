"""The result that every source of samples gives, and the way to it from the samples."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NoReturn

import numpy as np

from lapproof.offline_verify.spec.network import Array
from lapproof.offline_verify.testing.sampling.guarantee import Assessment, Method, Target, assess
from lapproof.offline_verify.testing.sampling.sets import SafeSet, caveats, signed_distances
from lapproof.progress import Progress
from lapproof.serialise import UNLESS_NONE, Serialisable

if TYPE_CHECKING:
    from lapproof.vehicle.recordings import RecordingSummary


@dataclass(frozen=True)
class DriveShare:
    """How much of one logged drive was inside the proof's domain."""

    log: str
    frames: int
    share_inside: float
    complete: bool  # whether the log lost nothing


@dataclass(frozen=True, kw_only=True)
class SampleResult(Assessment, Serialisable):
    """A verdict from sampling, which is an estimate and no proof. Its fields are the keys of `--json`.

    `lapproof report` reads that JSON back from files that users have saved, so no field may be renamed.
    """

    command: Literal["sample"] = "sample"
    delta: float
    beta: float
    method: Method | Literal["hoeffding"]
    epsilon: float | None  # None unless the method is dkw
    samples_needed: int
    set: str  # in words, as is the source
    source: str
    notes: tuple[str, ...]
    distance_quantiles: tuple[float, ...] | None  # at every 5%; None for logs
    flagged_share: float | None = field(default=None, metadata=UNLESS_NONE)  # of frames
    recordings: tuple[RecordingSummary, ...] | None = field(default=None, metadata=UNLESS_NONE)
    flagged_runs: int | None = field(default=None, metadata=UNLESS_NONE)  # of laps, like the next two
    stopped_runs: int | None = field(default=None, metadata=UNLESS_NONE)
    lost_runs: int | None = field(default=None, metadata=UNLESS_NONE)
    logs: tuple[DriveShare, ...] | None = field(default=None, metadata=UNLESS_NONE)
    seconds: float
    question: str = field(init=False)  # what the verdict answers
    findings: tuple[str, ...] = field(init=False)  # the figures as sentences, and then the notes

    def __post_init__(self) -> None:
        object.__setattr__(self, "question", self._question())
        object.__setattr__(self, "findings", (*self._figures(), *self.notes))

    def __bool__(self) -> NoReturn:
        raise TypeError("A result is neither true nor false. Test `.verdict`.")

    def _question(self) -> str:
        question = f"{self.set} with probability {1 - self.delta:.15g}, at confidence {1 - self.beta:.15g}"
        if self.stopped_runs:
            question += f"; {self.stopped_runs:,} of {self.samples:,} runs were STOPPED early"
        return question

    def _figures(self) -> list[str]:
        low, high = self.probability
        counted = "on average" if self.inside is None else f"({self.inside:,})"
        lines = [
            f"Samples: {self.samples:,}, of {self.source}.",
            f"Inside: {100 * self.share_inside:.6g}% {counted}.",
            f"The probability is at least {math.floor(1e6 * low) / 1e6:g} and at most "
            f"{math.ceil(1e6 * high) / 1e6:g} ({self.method}). This is an estimate, and no proof.",
        ]
        if self.reason:
            lines.append(self.reason[0].upper() + self.reason[1:] + ".")
        if self.theta is not None:
            change = (
                "grown by that, the set meets the target"
                if self.theta > 0
                else "the set may shrink by that much"
            )
            lines.append(f"theta = {self.theta:.6g}: {change}.")
        return lines


def measure(
    safe_set: SafeSet, batches: Iterable[Array], count: int, progress: Progress
) -> tuple[Array, list[str]]:
    """The signed distances of `count` samples that come in batches, and a note on any that are not finite."""
    distances, done = np.empty(count), 0
    for batch in batches:
        distances[done : done + len(batch)] = signed_distances(safe_set, batch)
        done += len(batch)
        progress("Measuring", done, count)
    not_finite = np.count_nonzero(np.isinf(distances))
    notes = [f"Samples that are not finite count as outside: {not_finite:,}."] if not_finite else []
    return distances, notes


def conclude(
    distances: Array, safe_set: SafeSet, target: Target, source: str, notes: Sequence[str], started_s: float
) -> SampleResult:
    """The result that these signed distances give. `started_s` is a reading of `time.perf_counter`."""
    quantiles = np.quantile(distances, np.linspace(0, 1, 21), method="inverted_cdf")
    return SampleResult(
        **vars(assess(distances, target)),
        delta=target.delta,
        beta=target.beta,
        method=target.method,
        epsilon=target.error if target.method == "dkw" else None,
        samples_needed=target.samples_needed,
        set=str(safe_set),
        source=source,
        notes=(*notes, *caveats(safe_set)),
        distance_quantiles=tuple(quantiles.tolist()),
        seconds=time.perf_counter() - started_s,
    )
