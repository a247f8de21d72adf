"""The Mahalanobis out-of-distribution detector on the early layers, with discriminants for camera faults."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lapproof.monitor.box import Activations, freeze, neuron_scale
from lapproof.monitor.kmeans import cluster
from lapproof.monitor.thresholds import FalseAlarmBudget, Scores, held_out_blocks

MAX_NEW_CENTRES = 32  # in one enlargement
RADIUS_MARGIN = 1.1  # around the frames accepted, for the next drive in that condition
MIN_RADIUS = 0.6  # of the first centre's; ordinary frames lie at about 0.5
SPLIT_ABOVE = 0.8  # likewise; a wider one, beside the first, would take in faults of the old condition
ROUNDING = 0.999  # another machine rounds differently, and the same frame must then still be inside
# NumPy 1 shares a product with this many numbers among threads, which then spin and take the network's cores.
THREADED_FROM = 9216


@dataclass(frozen=True, eq=False)
class MahalanobisDetector:
    """An ellipsoid with some caps cut off, around the training frames' mean and each accepted condition.

    With y = shape @ (point - centre), a point's distance from a centre is the greater of the length of
    y[:neurons] (a Mahalanobis distance) and the largest of y[neurons:] (the guards against rehearsed
    faults). A point is inside if it is within the radius of any centre.
    """

    shape: Activations  # (neurons + guards, neurons)
    centres: Activations  # (centres, neurons)
    radii: Activations  # (centres,)

    def __post_init__(self) -> None:
        freeze(self, np.float32, "shape", "centres", "radii")
        rows, neurons = self.shape.shape
        if not (rows >= neurons and len(self.radii) and self.centres.shape == (len(self.radii), neurons)):
            raise ValueError("an envelope's arrays do not fit each other")
        if not (all(np.isfinite(each).all() for each in (self.shape, self.centres)) and self.radii.min() > 0):
            raise ValueError("an envelope needs finite numbers and positive radii")

    @property
    def size(self) -> int:
        return int(self.shape.shape[1])

    @cached_property
    def blocks(self) -> Activations:
        """`shape` transposed, padded with zeros and cut up: (blocks, neurons, rows of a block)."""
        count = -(-len(self.shape) // max((THREADED_FROM - 1) // self.size, 1))
        rows = -(-len(self.shape) // count)
        rows += -rows % 8 if (rows + -rows % 8) * self.size < THREADED_FROM else 0  # whole vector registers
        padded = np.pad(self.shape, ((0, count * rows - len(self.shape)), (0, 0)))
        return np.ascontiguousarray(padded.reshape(count, rows, self.size).transpose(0, 2, 1))

    def ratios(self, points: Activations) -> NDArray[np.float64]:
        """(frames, centres): distance over radius, which is at most 1 inside and never so for NaN."""
        with np.errstate(all="ignore"):
            placed, (offsets, squares) = self._place(points), self._offsets
            main, guards = placed[:, : self.size], placed[:, None, self.size :] - offsets[:, self.size :]
            products = np.einsum("fn,cn->fc", main, offsets[:, : self.size])
            squared = np.square(main).sum(axis=1)[:, None] - 2 * products + squares
            distances = np.maximum(np.sqrt(np.abs(squared)), guards.max(axis=2, initial=0))
            return np.asarray(distances / self.radii)

    def holds(self, points: Activations) -> NDArray[np.bool_]:
        return np.asarray((self.ratios(points) <= 1).any(axis=1))

    def blame(self, point: Activations, centre: int) -> Activations:
        """Each neuron's share in the point's distance from that centre."""
        step, placed = point - self.centres[centre], self._place(point[None])[0] - self._offsets[0][centre]
        main, guards = placed[: self.size], placed[self.size :]
        if guards.max(initial=0) > np.linalg.norm(main):
            return np.asarray(step * self.shape[self.size + guards.argmax()])
        return np.asarray(step * np.einsum("r,rn->n", main.astype(np.float32), self.shape[: self.size]))

    def holding(self, points: Activations) -> MahalanobisDetector:
        """Add centres for those points that are outside.

        Nothing grows, so what lies between the old condition and the new, or beyond either, stays outside.
        """
        nearest = self.ratios(points).min(axis=1)
        points = points[(nearest > ROUNDING) & np.isfinite(nearest)]
        if not len(points):
            return self
        placed, count = self._place(points), 1
        while True:
            groups = [points[rows] for rows in cluster(placed, count)]
            centres = np.array([group.mean(axis=0, dtype=np.float64) for group in groups], np.float32)
            radii = [self._radius(group, centre) for group, centre in zip(groups, centres, strict=True)]
            if max(radii) <= SPLIT_ABOVE * self.radii[0] or count >= MAX_NEW_CENTRES:
                return MahalanobisDetector(
                    self.shape, np.vstack([self.centres, centres]), np.append(self.radii, radii)
                )
            count *= 2

    def _radius(self, points: Activations, centre: Activations) -> float:
        alone = MahalanobisDetector(self.shape, centre[None], np.ones(1, np.float32))
        return max(RADIUS_MARGIN * float(alone.ratios(points).max()), MIN_RADIUS * float(self.radii[0]))

    def _place(self, points: Activations) -> NDArray[np.float64]:
        placed = ((points - self.centres[0]) @ self.blocks).transpose(1, 0, 2)
        return np.asarray(
            placed.reshape(len(points), len(self.blocks) * placed.shape[2])[:, : len(self.shape)], np.float64
        )

    @cached_property
    def _offsets(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        offsets = self._place(self.centres)
        return offsets, np.square(offsets[:, : self.size]).sum(axis=1)


Matrix = NDArray[np.float64]

SHRINKAGE = 1e-3  # added to the correlation matrix's diagonal
FENCE_QUARTILES = 8  # in log distance past the median; 5.4 standard deviations if that is normal
MIN_FENCE = 2  # medians; even driving has a tight core and a long tail
MIN_REHEARSALS = 20
GUARD_CLEARANCE = 1.5  # times the furthest ordinary frame


@dataclass(frozen=True, eq=False)
class SyntheticFault:
    """Some of the frames again, with one fault put into them."""

    frames: NDArray[np.intp]  # the rows of the ordinary frames that they were made from
    early: Activations
    harmless: bool = False  # if so it has only a fault's side effects, which the guards learn to ignore


def fit_envelope(
    early: Activations, rehearsals: Sequence[SyntheticFault], budget: FalseAlarmBudget
) -> tuple[MahalanobisDetector, int]:
    """The envelope, and how many frames were too strange to be counted as ordinary."""
    harmless = [each for each in rehearsals if each.harmless]
    rehearsals = [each for each in rehearsals if not each.harmless and len(each.frames) >= MIN_REHEARSALS]
    distances, ordinary = np.zeros(len(early)), np.zeros((len(early), len(rehearsals)))
    faulty = [np.zeros(len(each.frames)) for each in rehearsals]
    for held in held_out_blocks(len(early)):
        centre, whitening, guards = _shape(early, rehearsals, harmless, ~held)
        distances[held] = np.linalg.norm((early[held] - centre) @ whitening.T, axis=1)
        ordinary[held] = (early[held] - centre) @ guards.T
        for each, guard, scores in zip(rehearsals, guards, faulty, strict=True):
            scores[held[each.frames]] = (each.early[held[each.frames]] - centre) @ guard
    fence = _fence(distances)
    radius = max(min(budget.threshold(distances), fence), 1.0)
    # A guard stands between the ordinary frames and the faulty ones, and so spends little of the budget.
    furthest = ordinary[distances <= radius].max(axis=0, initial=0)
    limits = np.maximum((furthest + [np.quantile(s, 0.02) for s in faulty]) / 2, GUARD_CLEARANCE * furthest)
    strange = distances > max(fence, radius)  # or they would stretch the shape until it held them
    centre, whitening, guards = _shape(early, rehearsals, harmless, ~strange)
    shape = np.vstack([whitening / radius, guards[limits > 0] / limits[limits > 0, None]])
    envelope = MahalanobisDetector(
        shape.astype(np.float32), centre[None].astype(np.float32), np.ones(1, np.float32)
    )
    return envelope, int(strange.sum())


def _shape(
    early: Activations,
    rehearsals: Sequence[SyntheticFault],
    harmless: Sequence[SyntheticFault],
    used: NDArray[np.bool_],
) -> tuple[Matrix, Matrix, Matrix]:
    """The mean, the whitening matrix, and for each fault the linear discriminant that it raises by 1."""
    points = early[used].astype(np.float64)
    centre, spread = points.mean(axis=0), neuron_scale(early[used].std(axis=0)).astype(np.float64)
    standard = (points - centre) / spread
    correlation = standard.T @ standard / len(points) + SHRINKAGE * np.eye(len(centre))
    whitening = np.linalg.inv(np.linalg.cholesky(correlation)) / spread

    def changes(rehearsal: SyntheticFault) -> Matrix:
        return np.asarray((rehearsal.early - early[rehearsal.frames])[used[rehearsal.frames]] / spread)

    for nuisance in map(changes, harmless):
        correlation += nuisance.T @ nuisance / max(len(nuisance), 1)
    guards = np.zeros((len(rehearsals), len(centre)))
    for guard, moves in zip(guards, map(changes, rehearsals), strict=True):
        shift = moves.sum(axis=0) / max(len(moves), 1)
        direction = np.linalg.solve(correlation, shift)
        if direction @ shift > 1:  # or the fault hardly shows, as with swapped colours in a grey picture
            guard[:] = direction / (direction @ shift) / spread
    return centre, whitening, guards


def _fence(distances: Scores) -> float:
    """Beyond this a frame is no false alarm. Without it, one crash in the data would blind the monitor."""
    median, quartile = np.quantile(distances, [0.5, 0.75])
    return float(median * max((quartile / median) ** FENCE_QUARTILES, MIN_FENCE)) if median > 0 else np.inf
