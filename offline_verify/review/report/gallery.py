"""The worst failures of an exploration, each beside its seed."""

from __future__ import annotations

import itertools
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

MAX_GALLERIES = 20
MAX_SHOWN = 12  # of the silent failures, and again of the others
LONGEST_SIDE_PX = 320
QUALITY = 90


@dataclass(frozen=True)
class Exhibit:
    seed: SeedRecord
    made: GeneratedRecord
    before: str | None  # a data URL; None for a row of features, or a file that is lost
    after: str | None


@dataclass(frozen=True)
class Gallery:
    folder: Path
    stored: Exploration
    silent: list[Exhibit]
    others: list[Exhibit]

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    def words(self, answer: AnswerRecord) -> str:
        if answer.value is None:
            return "not a number"
        if self.stored.kind == "waypoint":
            return f"x = {int(WAYPOINT_WIDTH_PX * min(max(answer.value, 0), 1))}"
        return f"class {answer.value:g}" if self.stored.kind == "classifier" else f"{answer.value:.4g}"

    def place(self, answer: AnswerRecord) -> str | None:
        """The waypoint in CSS, if the answer is one."""
        if self.stored.kind != "waypoint" or answer.value is None:
            return None
        return f"left:{answer.value:.1%};top:{WAYPOINT_ROW_PX / WAYPOINT_WIDTH_PX:.1%}"


def make_gallery(folder: Path) -> Gallery:
    stored = read_exploration(folder)
    worst_first = sorted(stored.failures, key=lambda each: -each[1].moved)
    silent, others = ([each for each in worst_first if each[1].silent == wanted] for wanted in (True, False))
    return Gallery(folder, stored, _exhibits(folder, silent), _exhibits(folder, others))


def _exhibits(folder: Path, worst_first: Sequence[tuple[SeedRecord, GeneratedRecord]]) -> list[Exhibit]:
    """The constraints take turns, so that a rare kind of failure is not crowded out."""
    names = dict.fromkeys(made.constraint for _, made in worst_first)
    turns = itertools.zip_longest(
        *([each for each in worst_first if each[1].constraint == name] for name in names)
    )
    chosen = [each for turn in itertools.islice(turns, MAX_SHOWN) for each in turn if each][:MAX_SHOWN]
    return [
        Exhibit(seed, made, _picture(folder, seed.file), _picture(folder, made.file))
        for seed, made in sorted(chosen, key=lambda each: -each[1].moved)
    ]


def _picture(folder: Path, file: str | None) -> str | None:
    if (image := read_image(folder / file) if file else None) is None:
        return None
    scale = min(1.0, LONGEST_SIDE_PX / max(image.shape[:2]))
    height, width = (max(round(scale * side), 1) for side in image.shape[:2])
    return jpeg_url(jpeg(with_waypoint(image, None, (width, height)), QUALITY))
