"""The command line with one more detector, which is defined here and nowhere else."""

import sys
from dataclasses import dataclass

import numpy as np

from lapproof.monitor.detectors import DETECTORS
from lapproof.monitor.detectors.detector import Detector


@dataclass(frozen=True, eq=False)
class Glare(Detector):
    """Flags a frame whose features' mean is above a limit."""

    layer = "features"
    name = alarm = "glare"
    reason = "the picture was too bright"

    limit: float

    @classmethod
    def fit(cls, seen, target):
        return cls(1.1 * target.budget(seen.times_s).threshold(seen.at(cls.layer).mean(axis=1)))

    def score(self, points):
        return points.mean(axis=1) / self.limit - 1

    def enlarge(self, points):
        return Glare(1.01 * float(np.max(points.mean(axis=1))))


if __name__ == "__main__":
    DETECTORS.append(Glare)

    from lapproof.cli.main import main

    sys.exit(main())
