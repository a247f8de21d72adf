"""What a search may change, what counts as a failure, and the weights of its objective."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from lapproof.offline_verify.testing.option_checks import checked_float, checked_int, require_choice

PICTURE_CONSTRAINTS = ("lighting", "rectangle", "dirt")
FEATURE_CONSTRAINT = "features"

_fraction = partial(
    checked_float, allowed=lambda value: 0 < value <= 1, wanted="a share above 0, and at most 1"
)
_weight = partial(checked_float, allowed=lambda value: 0 <= value <= 1e6, wanted="a number from 0 to 1e6")


def checked_threshold(threshold: float) -> float:
    return checked_float("threshold", threshold, lambda value: 0 <= value < 1, "a number from 0, and below 1")


@dataclass(frozen=True, kw_only=True)
class ExploreOptions:
    """How `explore_models` searches. Each field is the flag of its name, but `brightness` is `--levels`.

    The fields are written to explore.json as its `settings`, so none may be renamed.

    Example:
        >>> ExploreOptions(constraints=["lighting", "dirt"], failure_px=10, worst=True)
    """

    constraints: Sequence[str] = ()  # by default, all that suit the networks
    brightness: int = 40  # levels, up or down
    rectangle: float = 0.05  # of the frame's pixels
    dirt: float = 0.01  # likewise
    added: int = 10  # features
    addable: Sequence[int] = ()  # columns; by default, those that hold only 0 and 1

    failure_px: int = 20
    harmless_px: int = 5
    task: Literal["regression", "classifier"] | None = None  # of plain files; by default, by their outputs
    output_index: int | None = None
    tolerance: float = 0.2  # of a plain regression, in its output's units

    difference_weight: float = 1.0  # DeepXplore's lambda 1
    coverage_weight: float = 1.0  # its lambda 2
    monitor_weight: float = 4.0  # on the monitor penalty. With 0, a seed is done at its first failure
    threshold: float = 0.25  # above which a neuron is on
    step: int = 25  # levels
    steps: int = 12  # for each seed and constraint
    worst: bool = False  # use every step, and keep the largest failure
    fresh: bool = False  # copy no patch from one seed to another
    batch: int = 4
    seed: int = 0  # of the random numbers

    def __post_init__(self) -> None:
        constraints = (self.constraints,) if isinstance(self.constraints, str) else tuple(self.constraints)
        for constraint in constraints:
            require_choice("constraints", constraint, (*PICTURE_CONSTRAINTS, FEATURE_CONSTRAINT))
        if self.task is not None:
            require_choice("task", self.task, ("regression", "classifier"))
        # In Python's own types: one of NumPy's could not be written to explore.json when the search is over.
        vars(self).update(
            constraints=constraints,
            brightness=checked_int("brightness", self.brightness, 1, 255, flag="levels"),
            rectangle=_fraction("rectangle", self.rectangle),
            dirt=_fraction("dirt", self.dirt),
            added=checked_int("added", self.added, 1, 10_000),
            addable=tuple(checked_int("addable", column) for column in self.addable),
            failure_px=checked_int("failure_px", self.failure_px, 1, 223),
            harmless_px=checked_int("harmless_px", self.harmless_px, 0, 223),
            output_index=None
            if self.output_index is None
            else checked_int("output_index", self.output_index),
            tolerance=checked_float("tolerance", self.tolerance, lambda value: value > 0, "a number above 0"),
            difference_weight=_weight("difference_weight", self.difference_weight),
            coverage_weight=_weight("coverage_weight", self.coverage_weight),
            monitor_weight=_weight("monitor_weight", self.monitor_weight),
            threshold=checked_threshold(self.threshold),
            step=checked_int("step", self.step, 1, 255),
            steps=checked_int("steps", self.steps, 1, 10_000),
            worst=bool(self.worst),
            fresh=bool(self.fresh),
            batch=checked_int("batch", self.batch, 1, 256),
            seed=checked_int("seed", self.seed),
        )

    @property
    def copies_patches(self) -> bool:
        return "rectangle" in self.constraints and not (self.fresh or self.worst)
