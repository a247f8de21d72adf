"""The detector of a frozen camera, which gives the same frame again and again."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lapproof.monitor.box import Activations
from lapproof.monitor.detectors.detector import Detector, Observations, StoredArrays, Watcher
from lapproof.monitor.thresholds import FalseAlarmTarget, Scores


@dataclass(frozen=True, eq=False)
class FrozenCamera(Detector):
    """Flags a frame whose activations have been the same, bit for bit, for `after_s`.

    A still scene is no repeat: sensor noise changes the activations of every real frame.
    """

    layer = "features"
    name = alarm = "frozen"
    reason = "the camera froze"
    shares_target = False

    after_s: float = 0.25  # a loop that outruns its camera repeats a frame for much less

    @classmethod
    def fit(cls, seen: Observations, target: FalseAlarmTarget) -> FrozenCamera:
        return cls()

    def score(self, points: Activations) -> Scores:
        """Minus infinity: no frame shows a freeze by itself."""
        return np.full(len(points), -np.inf)

    def watcher(self) -> Watcher:
        latest, since_s = b"", 0.0

        def is_frozen(point: Activations, time_s: float) -> bool:
            nonlocal latest, since_s
            content = point.tobytes()
            if content != latest or time_s < since_s:
                latest, since_s = content, time_s
            return time_s - since_s >= self.after_s

        return is_frozen

    def arrays(self) -> dict[str, ArrayLike]:
        return {"limits.frozen_after_s": self.after_s}

    @classmethod
    def from_arrays(cls, stored: StoredArrays) -> FrozenCamera | None:
        after_s = stored.get("limits", {}).get("frozen_after_s")
        return None if after_s is None else cls(float(after_s))

    def enlarge(self, points: Activations) -> FrozenCamera:
        """Itself: no drive makes a freeze acceptable."""
        return self
