"""The field's usual out-of-distribution scores, to hold the monitor against. Higher is stranger."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from monitor.box import Activations, neuron_scale
from monitor.envelope_fit import SHRINKAGE

EQUAL_FALSE_ALARMS = 0.01
COMPARED_AT_ONCE = 128  # frames, each with every known one


class Mahalanobis:
    """Lee et al., 2018, with one class. It is regularised as the monitor's envelope is."""

    def __init__(self, known: Activations) -> None:
        self.centre, spread = known.mean(axis=0), neuron_scale(known.std(axis=0))
        standard = ((known - self.centre) / spread).astype(np.float64)
        variances, axes = np.linalg.eigh(standard.T @ standard / len(known))
        self.whitening = (axes / np.sqrt(np.abs(variances) + SHRINKAGE) / spread[:, None]).astype(np.float32)

    def __call__(self, points: Activations) -> Activations:
        return np.asarray(np.linalg.norm((points - self.centre) @ self.whitening, axis=1))


class Neighbours:
    """Sun et al., 2022: the distance to the k-th nearest known frame, with all scaled to length 1."""

    def __init__(self, known: Activations, k: int = 1) -> None:
        self._known, self._k = _unit(known), min(k, len(known))

    def __call__(self, points: Activations) -> Activations:
        batches = np.array_split(points, len(points) // COMPARED_AT_ONCE + 1)
        parts = (_unit(batch) @ self._known.T for batch in batches)
        return np.concatenate([1 - np.partition(part, -self._k, axis=1)[:, -self._k] for part in parts])


def mean_detection(clean: Activations, faults: Sequence[Activations]) -> float:
    """The mean share of each fault's scores above the threshold that flags 1% of the clean ones."""
    threshold = np.quantile(clean, 1 - EQUAL_FALSE_ALARMS, method="inverted_cdf")
    return float(np.mean([(~(scores <= threshold)).mean() for scores in faults]))


def _unit(points: Activations) -> Activations:
    return np.asarray(points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-30))
