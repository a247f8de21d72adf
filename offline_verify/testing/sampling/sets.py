"""Sets as signed distance functions, negative inside and positive outside."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from lapproof.errors import InputError
from lapproof.offline_verify.spec.network import Array
from lapproof.offline_verify.testing.sampling.projection import distances_outside

MAX_FACES = 2000


class Ball:
    """The points within `radius` of `centre`. Distances are in the ball's own `norm`: 1, 2, `math.inf`...

    A centre of one number stands for that number on every axis, so `Ball(0, 0.1)` suits any samples.
    """

    def __init__(self, centre: ArrayLike, radius: float, norm: float = 2) -> None:
        self.centre, self.radius, self.norm = np.array(centre, np.float64, ndmin=1), radius, norm
        if not (self.centre.size and np.isfinite(self.centre).all() and 0 <= radius < math.inf and norm >= 1):
            raise InputError("a ball needs a finite centre, a radius of 0 or more and a norm of 1 or more.")
        self.dimensions = len(self.centre) if len(self.centre) > 1 else None

    def __str__(self) -> str:
        centre = ", ".join(f"{value:g}" for value in self.centre[:6])
        more = ", ..." if len(self.centre) > 6 else ""
        norm = "" if self.norm == 2 else f" in the {self.norm:g}-norm"
        return f"within {self.radius:g} of {centre}{more}{norm}"

    def distance(self, points: Array) -> Array:
        offsets = np.abs(points - self.centre)
        # A power of a small offset would underflow to 0, which is inside. The largest is scaled to 1.
        scale = 1 if self.norm in (1, 2) else np.maximum(offsets.max(axis=1), np.finfo(np.float64).tiny)
        return np.asarray(scale * np.linalg.norm(offsets.T / scale, self.norm, axis=0) - self.radius)


class Polytope:
    """The points y with `rows @ y <= limits`: `Polytope([[1], [-1]], [2, 0])` runs from 0 to 2.

    Distances are Euclidean: outside, to the nearest point of the whole polytope.
    """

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


SetOperation = Literal["union", "intersection", "difference"]

_ONLY_A_BOUND = {
    "union": "Inside a union the depth is only a lower bound, so a negative theta shrinks each part.",
    "intersection": "Outside an intersection the distance is only a lower bound, so a positive theta grows "
    "each part, which can add points further than theta from the set.",
    "difference": "Outside a difference the distance is only a lower bound, so a positive theta grows the "
    "first part and shrinks the others, which can add points further than theta from the set.",
}


@dataclass(frozen=True, eq=False)
class Combination:
    """A union, intersection or difference of sets: `Combination("difference", [Ball(0, 2), Ball(0, 1)])`.

    A difference is its first part without the others. A distance always has the right sign, but its size may
    be only a bound; see `caveats`.
    """

    operation: SetOperation
    parts: Sequence[SafeSet]

    def __post_init__(self) -> None:
        if self.operation not in _ONLY_A_BOUND:
            raise InputError(f"there is no operation {self.operation!r}. Give {', '.join(_ONLY_A_BOUND)}.")
        if len(self.parts) < 2 or len({part.dimensions for part in self.parts} - {None}) > 1:
            raise InputError(f"a {self.operation} needs two or more sets of one dimension.")

    @property
    def dimensions(self) -> int | None:
        return next(filter(None, (part.dimensions for part in self.parts)), None)

    def __str__(self) -> str:
        word = {"union": " or ", "intersection": " and ", "difference": " and not "}[self.operation]
        return word.join(f"({part})" for part in self.parts)

    def distance(self, points: Array) -> Array:
        distances = np.array([part.distance(points) for part in self.parts])
        if self.operation == "difference":  # what is taken away includes its boundary
            distances[1:] = np.where(distances[1:] == 0, np.finfo(np.float64).tiny, -distances[1:])
        return np.asarray(distances.min(axis=0) if self.operation == "union" else distances.max(axis=0))


SafeSet = Ball | Polytope | Combination


@dataclass(frozen=True)
class WinningClass:
    """The logits in which no class beats class `index`, counted from 0, however many classes there are."""

    index: int


def for_outputs(safe_set: SafeSet | WinningClass, outputs: int) -> SafeSet:
    """The set for samples of so many numbers. One that does not suit them is refused before the long work."""
    if isinstance(safe_set, WinningClass):
        return Polytope.of_class(safe_set.index, outputs)
    signed_distances(safe_set, np.zeros((1, outputs)))
    return safe_set


def signed_distances(safe_set: SafeSet, points: ArrayLike) -> Array:
    """How far each point is outside the set; inside, the distance is negative.

    Args:
        safe_set: a `Ball`, `Polytope` or `Combination`.
        points: a sample in each row. One that is not finite is infinitely far outside.

    Example:
        >>> signed_distances(Ball(0, 1), [[0, 0], [3, 4]]).tolist()
        [-1.0, 4.0]
    """
    points = np.asarray(points, np.float64)
    if points.ndim != 2:
        raise InputError(f"the points have shape {points.shape}. Give a row for each sample.")
    if safe_set.dimensions not in (None, points.shape[1]):
        raise InputError(
            f"the set has {safe_set.dimensions} dimensions and each sample {points.shape[1]}. "
            "Make them agree."
        )
    with np.errstate(all="ignore"):
        distances = safe_set.distance(points)
    return np.where(np.isfinite(points).all(axis=1) & np.isfinite(distances), distances, np.inf)


def caveats(safe_set: SafeSet) -> list[str]:
    """Sentences on where the set's distance is only a bound on the true one."""
    if not isinstance(safe_set, Combination):
        return []
    inner = (caveat for part in safe_set.parts for caveat in caveats(part))
    return list(dict.fromkeys([_ONLY_A_BOUND[safe_set.operation], *inner]))
