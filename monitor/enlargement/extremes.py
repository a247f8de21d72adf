"""Frames that are to widen the bounds, cut down to what decides the result.

However many are added, an intake stays small, and the order in which they come makes no difference.
"""

from __future__ import annotations

import heapq
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lapproof.monitor.bounds import Bounds
from lapproof.monitor.box import Activations, Box, nearest_box
from lapproof.monitor.detectors.mahalanobis import ROUNDING, MahalanobisDetector
from lapproof.monitor.detectors.patterns import Patterns

MAX_UNFAMILIAR = 4096  # early activations from which the envelope's new centres are chosen at a time
_CHUNK = 1024  # frames


class Point(NamedTuple):
    log: str  # its id
    frame: int
    values: Activations


@dataclass(frozen=True, eq=False)
class NewPoints:
    features: Sequence[Point] = ()  # those that are furthest out in some neuron, for the box nearest to them
    early: Sequence[Point] = ()  # the same for the early box
    unfamiliar: Sequence[Point] = ()  # a sample of the early activations that lie outside the envelope
    sampled: bool = False  # whether that leaves any out
    patterns: Patterns | None = None

    @staticmethod
    def of(
        bounds: Bounds,
        features: Sequence[Point],
        early: Sequence[Point],
        envelope: MahalanobisDetector | None,
    ) -> NewPoints:
        """`envelope` is that of the bounds, or a later one."""
        intake = NewPoints(patterns=bounds.patterns)
        for start in range(0, max(len(features), len(early)), _CHUNK):
            some, taps = features[start : start + _CHUNK], early[start : start + _CHUNK]
            patterns = bounds.patterns.holding(values_of(some)) if bounds.patterns and some else None
            intake = intake.joined(NewPoints(some, taps, _outside(envelope, taps), False, patterns), bounds)
        return intake

    def joined(self, other: NewPoints, bounds: Bounds) -> NewPoints:
        unfamiliar, patterns = [*self.unfamiliar, *other.unfamiliar], self.patterns or other.patterns
        if self.patterns and other.patterns:
            known = np.unique(np.vstack([self.patterns.known, other.patterns.known]), axis=0)
            patterns = Patterns(self.patterns.levels, known, self.patterns.tolerance)
        return NewPoints(
            _extremes([*self.features, *other.features], bounds.domain, bounds.buffer),
            _extremes([*self.early, *other.early], [bounds.early], None) if bounds.early else (),
            sorted(heapq.nsmallest(MAX_UNFAMILIAR, unfamiliar, key=_lot), key=_place),
            self.sampled or other.sampled or len(unfamiliar) > MAX_UNFAMILIAR,
            patterns,
        )


def values_of(points: Sequence[Point]) -> Activations:
    return np.array([point.values for point in points])


def _place(point: Point) -> tuple[str, int]:
    return point.log, point.frame


def _lot(point: Point) -> tuple[int, str, int]:
    return zlib.crc32(point.values.tobytes()), point.log, point.frame


def _extremes(points: list[Point], boxes: Sequence[Box], buffer: Activations | None) -> list[Point]:
    """Of equal ones, the first by log and frame."""
    if not points:
        return []
    points.sort(key=_place)
    values = values_of(points)
    nearest, kept = nearest_box(boxes, values, buffer), set[int]()
    for rows in (np.flatnonzero(nearest == box) for box in np.unique(nearest)):
        kept.update(rows[np.r_[values[rows].argmin(axis=0), values[rows].argmax(axis=0)]].tolist())
    return [points[row] for row in sorted(kept)]


def _outside(envelope: MahalanobisDetector | None, points: Sequence[Point]) -> list[Point]:
    if not (envelope and points):
        return []
    nearest = envelope.ratios(values_of(points)).min(axis=1)
    return [points[row] for row in np.flatnonzero((nearest > ROUNDING) & np.isfinite(nearest)).tolist()]
