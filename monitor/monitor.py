"""The per-frame check: are this frame's activations like those seen before?"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lapproof.monitor.bounds import Bounds
from lapproof.monitor.box import Activations, Box, excess, neuron_scale
from lapproof.monitor.detectors.mahalanobis import MahalanobisDetector

# Why a frame is flagged. Logs store these words.
FLATTEN = "flatten"  # outside the proof's domain
PATTERN = "pattern"  # the Flatten neurons that are on are not like any set seen before
EARLY = "early"  # strange at the early tap: a camera or scene fault
FROZEN = "frozen"  # the same frame for too long; this takes the frames before, so the pilot raises it
NON_FINITE = "nan"  # NaN or infinity in the activations or in v

BLAMED_NEURONS = 8


@dataclass(frozen=True, eq=False)
class Excursion:
    """The neurons that left a box, or that did most to take a frame out of the envelope."""

    neurons: NDArray[np.uint32]
    amounts: Activations  # too high if positive, too low if negative; NaN stays NaN


@dataclass(frozen=True, eq=False)
class Explanation:
    score: float  # how far past its limit the worst check is, in its margins; 0 or less inside, inf for NaN
    flatten: Excursion | None
    early: Excursion | None


class Monitor:
    """It keeps no state, so frames may come in any order."""

    def __init__(self, bounds: Bounds) -> None:
        self.bounds, self._patterns = bounds, bounds.patterns
        unit = neuron_scale(bounds.flatten.width) if bounds.buffer is None else bounds.buffer
        self._flatten = _Boxes(bounds.domain, unit)
        self._early: _Boxes | _Ellipsoids | None = None
        if bounds.envelope:
            self._early = _Ellipsoids(bounds.envelope)
        elif bounds.early:
            self._early = _Boxes((bounds.early,), neuron_scale(bounds.early.width))

    def alarms(self, features: Activations, early: Activations | None) -> tuple[str, ...]:
        """Why to flag this frame. Empty if it is familiar."""
        if self._flatten.contains(features):
            alarms = self._other_alarms(features, early)
        else:
            with np.errstate(all="ignore"):  # too slow for every frame; one with infinities comes this way
                alarms = (FLATTEN, *self._other_alarms(features, early))
        if alarms and not (np.isfinite(features).all() and (early is None or np.isfinite(early).all())):
            alarms += (NON_FINITE,)
        return alarms

    def explain(self, features: Activations, early: Activations | None) -> Explanation:
        """Slower than `alarms`: call it once the command is on its way."""
        with np.errstate(all="ignore"):
            score, flatten_out = self._flatten.measure(features)
            if self._patterns:
                score = max(score, self._patterns.distance(features) / self._patterns.tolerance - 1)
            if self._early is None or early is None:
                return Explanation(score, flatten_out, None)
            early_score, early_out = self._early.measure(early)
        return Explanation(max(score, early_score), flatten_out, early_out)

    def _other_alarms(self, features: Activations, early: Activations | None) -> tuple[str, ...]:
        alarms: tuple[str, ...] = ()
        if self._early and not (early is not None and self._early.contains(early)):
            alarms = (EARLY,)
        if self._patterns and self._patterns.distance(features) > self._patterns.tolerance:
            alarms += (PATTERN,)
        return alarms


class _Boxes:
    def __init__(self, boxes: tuple[Box, ...], unit: Activations) -> None:
        self._boxes, self._unit = boxes, unit
        self._sides = [(box.lower, box.upper) for box in boxes]
        self._all_true = np.ones(len(unit), dtype=bool).tobytes()

    def contains(self, point: Activations) -> bool:
        # NaN loses both comparisons. Comparing bytes costs half of `.all()`, and this runs on every tick.
        for lower, upper in self._sides:
            if (lower <= point).tobytes() == self._all_true == (point <= upper).tobytes():
                return True
        return False

    def measure(self, point: Activations) -> tuple[float, Excursion | None]:
        scores = [float(excess(box, point, self._unit)) for box in self._boxes]
        score = min(scores)
        if self.contains(point):
            return score, None
        lower, upper = self._sides[int(np.argmin(scores))]
        amounts = point - np.clip(point, lower, upper)
        neurons = np.flatnonzero(amounts).astype(np.uint32)
        return (np.inf if np.isnan(score) else score), Excursion(neurons, amounts[neurons])


class _Ellipsoids:
    def __init__(self, envelope: MahalanobisDetector) -> None:
        self._envelope, self._centre, self._blocks = envelope, envelope.centres[0], envelope.blocks
        self._squared_radius = envelope.radii[0] ** 2

    def contains(self, point: Activations) -> bool:
        # The length of the whole vector is at least the distance, and settles nearly every frame.
        placed = ((point - self._centre) @ self._blocks).ravel()
        return bool(placed.dot(placed) <= self._squared_radius or self._envelope.holds(point[None])[0])

    def measure(self, point: Activations) -> tuple[float, Excursion | None]:
        ratios = self._envelope.ratios(point[None])[0]
        nearest = int(ratios.argmin())
        ratio = float(ratios[nearest]) if np.isfinite(ratios[nearest]) else np.inf
        if ratio <= 1:
            return ratio - 1, None
        if np.isfinite(point).all():
            neurons = np.sort(np.argsort(-self._envelope.blame(point, nearest))[:BLAMED_NEURONS])
        else:
            neurons = np.flatnonzero(~np.isfinite(point))
        # What each would have to move, if the frame went straight towards the centre until it was inside.
        amounts = (point - self._envelope.centres[nearest])[neurons] * np.float32(1 - 1 / ratio)
        return ratio - 1, Excursion(neurons.astype(np.uint32), amounts)
