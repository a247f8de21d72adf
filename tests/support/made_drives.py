"""Gaussian activations at 20 frames a second: 16 Flatten neurons, and then 16 early ones."""

import numpy as np

from lapproof.monitor.detectors.detector import Observations


def drive(rng, frames, likeness=0.0):
    """Each frame keeps `likeness` of the one before."""
    points = rng.normal(size=(frames, 32)).astype(np.float32)
    for index in range(1, frames if likeness else 0):
        points[index] = likeness * points[index - 1] + (1 - likeness**2) ** 0.5 * points[index]
    return points


def observed(points, faults=()):
    return Observations(points[:, :16], points[:, 16:], np.arange(len(points)) / 20, faults)
