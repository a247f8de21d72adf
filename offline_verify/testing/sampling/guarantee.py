"""What independent samples of a signed distance show, as in the SAVER toolbox.

The paper is "SAVER: A Toolbox for Sampling-Based, Probabilistic Verification of Neural Networks". Its methods
are the Dvoretzky-Kiefer-Wolfowitz (DKW) bound and the scenario approach; `exact` is the binomial test.

Every method comes down to how many samples may lie outside a set that is still accepted. Theta is the
distance of the furthest sample once those are left out, so the set is accepted just when theta <= 0.
"""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from lapproof.errors import InputError
from lapproof.offline_verify.testing.option_checks import checked_int

Method = Literal["exact", "dkw", "scenario"]
SampleVerdict = Literal["satisfied", "not_satisfied", "inconclusive"]

DELTA, BETA = 0.01, 0.001  # by default
MAX_SAMPLES = 50_000_000  # their distances take 400 MB
MIN_RISK = 1e-15


@dataclass(frozen=True)
class Target:
    """The guarantee that is sought: inside with probability at least `1 - delta`, at confidence `1 - beta`.

    Args:
        delta: the chance of a sample's being outside the set.
        beta: the risk of a wrong verdict.
        method: "exact", which needs fewest samples, "dkw" or "scenario".
        epsilon: the error in the distribution function that "dkw" allows for; by default delta.

    Example:
        >>> Target(delta=0.1).samples_needed
        66
    """

    delta: float = DELTA
    beta: float = BETA
    method: Method = "exact"
    epsilon: float | None = None

    def __post_init__(self) -> None:
        for name, value in (("delta", self.delta), ("beta", self.beta), ("epsilon", self.error)):
            if not MIN_RISK <= value < 1:
                raise InputError(f"{name} is {value:g}. Give a probability from {MIN_RISK:g} to below 1.")
        if self.method not in ("exact", "dkw", "scenario"):
            raise InputError(f"there is no method '{self.method}'. Give exact, dkw or scenario.")

    @property
    def error(self) -> float:
        """Epsilon, with its default filled in."""
        return self.delta if self.epsilon is None else self.epsilon

    @property
    def samples_needed(self) -> int:
        """The fewest independent samples with which the method can accept."""
        if self.method == "dkw":
            return math.ceil(math.log(2 / self.beta) / (2 * self.error**2))
        if self.method == "scenario":
            return math.ceil(math.e / (math.e - 1) * (1 - math.log(self.beta)) / self.delta)
        return math.ceil(math.log(self.beta) / math.log1p(-self.delta))

    def count(self, asked: int | None = None) -> int:
        """How many samples to draw. Fix it first: drawing until the answer is good voids the guarantee."""
        count = self.samples_needed if asked is None else checked_int("samples", asked, 1)
        if count > MAX_SAMPLES:
            raise InputError(
                f"that takes {count:,} samples, and the limits are 1 and {MAX_SAMPLES:,}. "
                "Change the count, or raise delta or epsilon."
            )
        return count

    def may_lie_outside(self, samples: int) -> int | None:
        """The most samples that may be outside an accepted set. None if no set can be accepted."""
        from scipy.special import betaincc

        if samples < self.samples_needed or (self.method == "dkw" and self.error > self.delta):
            return None
        if self.method == "dkw":  # share inside - epsilon >= 1 - delta, in the decimals that were typed
            return math.floor(samples * (Fraction(str(self.delta)) - Fraction(str(self.error))))
        if self.method == "scenario":
            return 0
        # The chance of at most k outside, were the true probability only just 1 - delta, must be <= beta.
        return bisect.bisect_right(
            range(1, samples), self.beta, key=lambda k: float(betaincc(k + 1, samples - k, self.delta))
        )

    def probability(self, inside: int, samples: int) -> tuple[float, float]:
        """A lower and an upper bound on the true probability, each at confidence `1 - beta`."""
        from scipy.special import betaincinv

        if self.method == "dkw":
            error = max(self.error, math.sqrt(math.log(2 / self.beta) / (2 * samples)))
            return max(inside / samples - error, 0.0), min(inside / samples + error, 1.0)
        outside = samples - inside  # Clopper and Pearson's bounds
        return (
            float(betaincinv(inside, outside + 1, self.beta)) if inside else 0.0,
            1 - float(betaincinv(outside, inside + 1, self.beta)) if outside else 1.0,
        )


@dataclass(frozen=True)
class Assessment:
    """What the samples show about a target."""

    verdict: SampleVerdict
    samples: int
    inside: int | None  # None where a sample is a share and not a point
    share_inside: float
    probability: tuple[float, float]  # of being inside: a lower and an upper confidence bound
    theta: float | None  # grow the set by this to meet the target; if negative, it may shrink by as much
    reason: str | None  # why it is inconclusive, or why there is no theta


def assess(distances: ArrayLike, target: Target) -> Assessment:
    """Whether samples of your own meet a target, and by how much their set must grow or may shrink.

    Args:
        distances: the signed distance of each sample from the set. NaN is outside. The samples must be
            independent and identically distributed.
        target: the guarantee that is sought.

    Example:
        >>> assess([-0.5] * 66, Target(delta=0.1)).verdict
        'satisfied'
    """
    distances = np.asarray(distances, np.float64)
    if distances.ndim != 1:
        raise InputError(f"the distances have shape {distances.shape}. Give one number for each sample.")
    samples, inside = len(distances), int(np.count_nonzero(distances <= 0))
    if not samples:
        raise InputError("there are no samples. Give at least one.")
    allowed = target.may_lie_outside(samples)
    probability = target.probability(inside, samples)
    verdict: SampleVerdict = "not_satisfied" if probability[1] < 1 - target.delta else "inconclusive"
    theta = reason = None
    if allowed is None:
        reason = (
            "with epsilon above delta, DKW can accept no set"
            if target.method == "dkw" and target.error > target.delta
            else f"{samples:,} samples are too few to accept any set: that takes {target.samples_needed:,}"
        )
    else:
        theta = float(np.partition(distances, samples - 1 - allowed)[samples - 1 - allowed])  # NaN sorts last
        if theta <= 0:
            verdict = "satisfied"
        elif not math.isfinite(theta):
            theta, reason = None, "there is no theta: too many samples are outside every set"
        elif verdict == "inconclusive":
            reason = (
                f"{samples - inside:,} outside is more than the {allowed:,} that can be accepted, "
                "and too few to reject"
            )
    return Assessment(verdict, samples, inside, inside / samples, probability, theta, reason)
