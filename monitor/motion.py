"""Telling from the frames alone when the car stands still."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lapproof.monitor.box import Activations
from lapproof.monitor.thresholds import Scores

LAG_S = 0.5
STILL_BELOW = 0.2  # of the change over that time in brisk driving
BRISK_QUANTILE = 0.9
MIN_STANDSTILL_S = 1.0


def changes_of(points: Activations, times_s: Scores) -> Scores:
    """How far each frame is from one a little earlier or from one a little later, whichever is less."""
    rows = np.arange(len(points))
    earlier = np.minimum(np.searchsorted(times_s, times_s - LAG_S), rows - 1)
    later = np.maximum(np.searchsorted(times_s, times_s + LAG_S, "right") - 1, rows + 1)
    # The first and last frames have only one side.
    after_first, before_last = min(later[0], rows[-1]), max(earlier[-1], 0)
    earlier[0], later[-1] = after_first, before_last
    return np.asarray(np.minimum(*(np.linalg.norm(points - points[k], axis=1) for k in (earlier, later))))


def still_below(driving: Scores) -> float:
    """The change under which a car stands, given the changes of frames in which it mostly drove."""
    return STILL_BELOW * float(np.quantile(driving, BRISK_QUANTILE))


def standstills(points: Activations, times_s: Scores, changes: Scores, limit: float) -> NDArray[np.bool_]:
    """The frames that change by under `limit` and stay by one point for a while. A slow straight drifts."""
    standing = np.zeros(len(points), np.bool_)
    edges = np.flatnonzero(np.diff(np.r_[False, changes < limit, False])).reshape(-1, 2)
    for start, end in edges:
        drift = np.median(np.linalg.norm(points[start:end] - np.median(points[start:end], axis=0), axis=1))
        standing[start:end] = times_s[end - 1] - times_s[start] >= MIN_STANDSTILL_S and drift < limit / 2
    return standing
