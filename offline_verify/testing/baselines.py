"""Published out-of-distribution scores on the Flatten features, to compare the monitor with.

They have a detector's `fit` and `score`, but no limit: they are compared at equal false alarms.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lapproof.monitor.box import Activations, neuron_scale
from lapproof.monitor.detectors.detector import Observations, Scorer
from lapproof.monitor.detectors.mahalanobis import SHRINKAGE
from lapproof.monitor.thresholds import FalseAlarmTarget

MAX_NEURONS = 4096  # the covariance matrix grows with the square of this
BATCH = 128  # frames that are compared at once, each with every known one


@dataclass(frozen=True, eq=False)
class MahalanobisBaseline(Scorer):
    """The Mahalanobis distance (Lee et al., 2018), with one class. It is regularised as the monitor's is."""

    layer = "features"

    centre: Activations
    whitening: Activations  # (neurons, neurons)

    @classmethod
    def fit(cls, seen: Observations, target: FalseAlarmTarget) -> MahalanobisBaseline:
        known = seen.at(cls.layer)
        centre, spread = known.mean(axis=0), neuron_scale(known.std(axis=0))
        standard = ((known - centre) / spread).astype(np.float64)
        variances, axes = np.linalg.eigh(standard.T @ standard / len(known))
        whitening = axes / np.sqrt(np.abs(variances) + SHRINKAGE) / spread[:, None]
        return cls(centre, whitening.astype(np.float32))

    def score(self, points: Activations) -> Activations:
        return np.asarray(np.linalg.norm((points - self.centre) @ self.whitening, axis=1))


@dataclass(frozen=True, eq=False)
class KnnBaseline(Scorer):
    """The cosine distance to the k-th nearest known frame (Sun et al., 2022)."""

    layer = "features"

    known: Activations  # (frames, neurons), each of length 1
    k: int = 1

    @classmethod
    def fit(cls, seen: Observations, target: FalseAlarmTarget) -> KnnBaseline:
        return cls(_normalised(seen.at(cls.layer)))

    def score(self, points: Activations) -> Activations:
        k = min(self.k, len(self.known))
        batches = np.array_split(points, len(points) // BATCH + 1)
        similarities = (_normalised(batch) @ self.known.T for batch in batches)
        return np.concatenate([1 - np.partition(rows, -k, axis=1)[:, -k] for rows in similarities])


BASELINES: dict[str, type[Scorer]] = {
    "Mahalanobis on Flatten": MahalanobisBaseline,
    "kNN on Flatten": KnnBaseline,
}


def _normalised(points: Activations) -> Activations:
    return np.asarray(points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-30))
