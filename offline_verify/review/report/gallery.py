"""The worst failures of an exploration, failure beside its seed."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lapproof.offline_verify.review.report.clips import jpeg_url
from lapproof.vehicle.model.model import WAYPOINT_ROW_PX, WAYPOINT_WIDTH_PX
from lapproof.vehicle.recordings.decoding import read_image
from lapproof.vehicle.recordings.explored import (
    AnswerRecord,
    Exploration,
    GeneratedRecord,
    SeedRecord,
    read_exploration,
)
from lapproof.vehicle.view.overlay import jpeg, with_waypoint

MAX_SHOWN = 12  # of the silent failures, and again of the others
MAX_SIDE_PX = 320
QUALITY = 90


@dataclass(frozen=True)
class ShownFailure:
    """A generated failure and its seed, with their pictures."""

    seed: SeedRecord
    made: GeneratedRecord
    before: str | None  # a data URL; None for a row of features, or a file that is lost
    after: str | None


@dataclass(frozen=True)
class Gallery:
    """An exploration, and those of its failures that the page shows."""

    folder: Path
    stored: Exploration
    silent: list[ShownFailure]
    others: list[ShownFailure]

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    def text_of(self, answer: AnswerRecord) -> str:
        """A network's answer in words."""
        if answer.value is None:
            return "not a number"
        if self.stored.kind == "waypoint":
            return f"x = {int(WAYPOINT_WIDTH_PX * min(max(answer.value, 0), 1))}"
        return f"class {answer.value:g}" if self.stored.kind == "classifier" else f"{answer.value:.4g}"

    def css_of(self, answer: AnswerRecord) -> str | None:
        """The place of the waypoint in its picture, if the answer is one."""
        if self.stored.kind != "waypoint" or answer.value is None:
            return None
        return f"left:{answer.value:.1%};top:{WAYPOINT_ROW_PX / WAYPOINT_WIDTH_PX:.1%}"


def make_gallery(folder: Path) -> Gallery:
    stored = read_exploration(folder)
    worst_first = sorted(stored.failures, key=_worst_first)
    silent = [(seed, made) for seed, made in worst_first if made.silent]
    others = [(seed, made) for seed, made in worst_first if not made.silent]
    return Gallery(folder, stored, _shown(folder, silent), _shown(folder, others))


def _worst_first(failure: tuple[SeedRecord, GeneratedRecord]) -> float:
    return -failure[1].moved


def _shown(folder: Path, worst_first: Sequence[tuple[SeedRecord, GeneratedRecord]]) -> list[ShownFailure]:
    """The worst few failures. The constraints take turns, so that a rare kind is not crowded out."""
    by_constraint = defaultdict(list)
    for seed, made in worst_first:
        by_constraint[made.constraint].append((seed, made))
    turns = itertools.chain.from_iterable(itertools.zip_longest(*by_constraint.values()))
    chosen = itertools.islice(filter(None, turns), MAX_SHOWN)
    return [
        ShownFailure(seed, made, _picture_url(folder, seed.file), _picture_url(folder, made.file))
        for seed, made in sorted(chosen, key=_worst_first)
    ]


def _picture_url(folder: Path, file: str | None) -> str | None:
    image = read_image(folder / file) if file else None
    if image is None:
        return None
    scale = min(1.0, MAX_SIDE_PX / max(image.shape[:2]))
    height, width = (max(round(scale * side), 1) for side in image.shape[:2])
    return jpeg_url(jpeg(with_waypoint(image, None, (width, height)), QUALITY))
