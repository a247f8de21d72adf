"""Sets as signed distance functions, negative inside and positive outside, and their form in TOML."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pydantic
from numpy.typing import ArrayLike

from lapproof.errors import InputError
from lapproof.offline_verify.spec.network import Array
from lapproof.offline_verify.testing.sampling.projection import distances_outside
from lapproof.settings import Settings, load_settings

MAX_FACES = 2000


class Ball:
    """Distances are in the ball's own norm. A centre of one number stands for that number on every axis."""

    def __init__(self, centre: ArrayLike, radius: float, norm: float = 2) -> None:
        self.centre, self.radius, self.norm = np.array(centre, np.float64, ndmin=1), radius, norm
        if not (self.centre.size and np.isfinite(self.centre).all() and 0 <= radius < math.inf and norm >= 1):
            raise InputError("a ball needs a finite centre, a radius of 0 or more and a norm of 1 or more.")
        self.dimensions = len(self.centre) if len(self.centre) > 1 else None

    def __str__(self) -> str:
        centre = ", ".join(f"{value:g}" for value in self.centre[:6]) + ", ..." * (len(self.centre) > 6)
        return f"within {self.radius:g} of {centre}" + f" in the {self.norm:g}-norm" * (self.norm != 2)

    def distance(self, points: Array) -> Array:
        offsets = np.abs(points - self.centre)
        # A power of a small offset would underflow to 0, which is inside. The largest is scaled to 1.
        scale = 1 if self.norm in (1, 2) else np.maximum(offsets.max(axis=1), np.finfo(np.float64).tiny)
        return np.asarray(scale * np.linalg.norm(offsets.T / scale, self.norm, axis=0) - self.radius)


class Polytope:
    """`rows @ y <= limits`. Distances are Euclidean: outside, to the nearest point of the whole polytope."""

    def __init__(self, rows: ArrayLike, limits: ArrayLike, name: str | None = None) -> None:
        self.rows, self.limits = np.array(rows, np.float64, ndmin=2), np.array(limits, np.float64, ndmin=1)
        if not 0 < len(self.rows) <= MAX_FACES or self.limits.shape != self.rows.shape[:1]:
            raise InputError(f"a polytope needs from 1 to {MAX_FACES} rows, and a limit for each.")
        self._lengths = np.linalg.norm(self.rows, axis=1)
        if not np.all((self._lengths > 0) & np.isfinite(self._lengths) & np.isfinite(self.limits)):
            raise InputError("a polytope's numbers must be finite, and no row may be all zeros.")
        self.dimensions: int | None = self.rows.shape[1]
        self._name = name or f"in a polytope of {len(self.rows)} faces"
        self.distance(np.zeros((1, self.rows.shape[1])))  # refuses an empty one

    @staticmethod
    def of_class(winner: int, classes: int) -> Polytope:
        """The logits in which no class beats `winner`."""
        if not 0 <= winner < classes or classes < 2:
            raise InputError(f"there is no class {winner} among {classes} outputs. Classes count from 0.")
        rows = np.delete(np.eye(classes), winner, axis=0)
        rows[:, winner] = -1
        return Polytope(rows, np.zeros(classes - 1), f"of class {winner} among {classes}")

    def __str__(self) -> str:
        return self._name

    def distance(self, points: Array) -> Array:
        excess = (points @ self.rows.T - self.limits) / self._lengths
        result: Array = excess.max(axis=1)
        outside = np.flatnonzero((result > 0) & np.isfinite(excess).all(axis=1))
        measured = distances_outside(self.rows / self._lengths[:, None], excess[outside])
        result[outside] = np.maximum(result[outside], measured)
        return result


Operation = Literal["union", "intersection", "difference"]

_ONLY_A_BOUND = {
    "union": "Inside a union the depth is only a lower bound, so a negative theta shrinks each part.",
    "intersection": "Outside an intersection the distance is only a lower bound, so a positive theta grows "
    "each part, which can add points further than theta from the set.",
    "difference": "Outside a difference the distance is only a lower bound, so a positive theta grows the "
    "first part and shrinks the others, which can add points further than theta from the set.",
}


@dataclass(frozen=True, eq=False)
class Combination:
    """A difference is its first part without the others. The sign is always right; see `caveats`."""

    operation: Operation
    parts: Sequence[Shape]

    def __post_init__(self) -> None:
        if len(self.parts) < 2 or len({part.dimensions for part in self.parts} - {None}) > 1:
            raise InputError(f"a {self.operation} needs two or more sets of one dimension.")

    @property
    def dimensions(self) -> int | None:
        return next(filter(None, (part.dimensions for part in self.parts)), None)

    def __str__(self) -> str:
        word = {"union": " or ", "intersection": " and ", "difference": " and not "}[self.operation]
        return word.join(f"({part})" for part in self.parts)

    def distance(self, points: Array) -> Array:
        each = np.array([part.distance(points) for part in self.parts])
        if self.operation == "difference":  # what is taken away includes its boundary
            each[1:] = np.where(each[1:] == 0, np.finfo(np.float64).tiny, -each[1:])
        return np.asarray(each.min(axis=0) if self.operation == "union" else each.max(axis=0))


Shape = Ball | Polytope | Combination


def signed_distances(shape: Shape, points: Array) -> Array:
    """For each row of `points`. One that is not finite is infinitely far outside."""
    if shape.dimensions not in (None, points.shape[1]):
        raise InputError(
            f"the set has {shape.dimensions} dimensions and each sample {points.shape[1]}. Make them agree."
        )
    with np.errstate(all="ignore"):
        distances = shape.distance(points)
    return np.where(np.isfinite(points).all(axis=1) & np.isfinite(distances), distances, np.inf)


def caveats(shape: Shape) -> list[str]:
    """Where the shape's distance is only a bound on the true one."""
    if not isinstance(shape, Combination):
        return []
    inner = (caveat for part in shape.parts for caveat in caveats(part))
    return list(dict.fromkeys([_ONLY_A_BOUND[shape.operation], *inner]))


class _Ball(Settings):
    centre: list[float] | float
    radius: float
    norm: float = pydantic.Field(default=2, allow_inf_nan=True)


class _Polytope(Settings):
    rows: list[list[float]]
    limits: list[float]

    @pydantic.model_validator(mode="after")
    def _rectangular(self) -> _Polytope:
        if len({len(row) for row in self.rows}) != 1:
            raise ValueError("give one or more rows, all of one length")
        return self


class _Set(Settings):
    ball: _Ball | None = None
    polytope: _Polytope | None = None
    union: list[_Set] | None = None
    intersection: list[_Set] | None = None
    difference: list[_Set] | None = None

    @pydantic.model_validator(mode="after")
    def _only_one(self) -> _Set:
        if len(self.model_fields_set - {"version"}) != 1:
            raise ValueError("give exactly one of ball, polytope, union, intersection and difference")
        return self

    def shape(self) -> Shape:
        if self.ball:
            return Ball(self.ball.centre, self.ball.radius, self.ball.norm)
        if self.polytope:
            return Polytope(self.polytope.rows, self.polytope.limits)
        (operation,) = self.model_fields_set - {"version"}
        return Combination(operation, [part.shape() for part in getattr(self, operation)])  # type: ignore[arg-type]


class _SetFile(_Set):
    version: Literal[1] = 1


def read_set(path: Path) -> Shape:
    described = load_settings(path, _SetFile)
    try:
        return described.shape()
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
