"""What a search may change, what counts as a failure, and the weights of its objective."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

PICTURE_CONSTRAINTS = ("lighting", "rectangle", "dirt")
FEATURE_CONSTRAINT = "features"


@dataclass(frozen=True)
class Search:
    constraints: tuple[str, ...] = ()  # by default, all that suit the networks
    brightness: int = 40  # levels, up or down
    rectangle: float = 0.05  # of the frame's pixels
    dirt: float = 0.01
    added: int = 10  # features
    addable: tuple[int, ...] = ()  # columns; by default, those that hold only 0 and 1

    failure_px: int = 20
    harmless_px: int = 5
    task: Literal["regression", "classifier"] | None = None  # of plain files; by default, by their outputs
    output_index: int | None = None
    tolerance: float = 0.2  # of a plain regression, in its output's units

    difference_weight: float = 1.0  # the paper's lambda 1
    coverage_weight: float = 1.0  # its lambda 2
    monitor_weight: float = 4.0  # with 0, a seed is done at its first failure, flagged or not
    threshold: float = 0.25
    step: int = 25  # levels
    steps: int = 12  # for each seed and constraint
    worst: bool = False  # use every step, and keep the largest failure
    fresh: bool = False  # copy no rectangle from one seed to another
    batch: int = 4
    seed: int = 0

    @property
    def copies(self) -> bool:
        return "rectangle" in self.constraints and not (self.fresh or self.worst)
