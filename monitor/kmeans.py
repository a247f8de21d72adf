"""k-means (Lloyd's algorithm), started by farthest-first traversal so that it needs no random seed."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

ROUNDS = 20


def cluster(points: NDArray[np.floating], most: int) -> list[NDArray[np.intp]]:
    """The rows of each of at most `most` clusters. None is empty."""
    if most == 1:
        return [np.arange(len(points))]
    points = points - points.mean(axis=0)
    seeds = []
    distances = np.square(points).sum(axis=1)
    for _ in range(min(most, len(points))):
        seeds.append(points[distances.argmax()])
        to_seed = np.square(points - seeds[-1]).sum(axis=1)
        distances = np.minimum(distances, to_seed) if len(seeds) > 1 else to_seed
    centres = np.array(seeds)
    for _ in range(ROUNDS):
        nearest = (np.square(centres).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)
        members = [np.flatnonzero(nearest == index) for index in np.unique(nearest)]
        before = centres
        centres = np.array([points[rows].mean(axis=0) for rows in members])
        if np.array_equal(before, centres):
            break
    return members
