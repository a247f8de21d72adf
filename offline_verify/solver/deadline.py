"""Cooperative time limits. A deadline is a time on `time.monotonic`, and nothing interrupts work for it.

Work that has a result after every step, such as gradient steps or branch and bound, stops once `is_past`.
Work that is worth nothing until it ends, such as a pass of CROWN, calls `check_deadline` as it goes, and so
gets a little longer. Between two looks at the clock, one batch of rows goes through the network a few times.
Each look is also a checkpoint of `spec.cancellation`, at which a cancelled task ends.
"""

from __future__ import annotations

import time

from lapproof.offline_verify.solver.result import Inconclusive
from lapproof.offline_verify.spec.cancellation import checkpoint

GRACE_S = 0.25  # past the deadline, in which a step that is under way may still end
TIME_LIMIT = "the time limit was reached"


class OutOfTime(Inconclusive):
    """A step was abandoned, because the deadline and its grace have passed."""


def time_left_s(deadline: float) -> float:
    """The seconds until the deadline. Workers are sent this, since another machine has another clock."""
    return deadline - time.monotonic()


def is_past(deadline: float) -> bool:
    checkpoint()
    return time.monotonic() > deadline


def check_deadline(deadline: float) -> None:
    """Raise `OutOfTime` if the deadline is more than `GRACE_S` ago."""
    if is_past(deadline + GRACE_S):
        raise OutOfTime(TIME_LIMIT)
