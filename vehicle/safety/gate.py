"""The watchdog's messages, and its decision apart from any device or clock: which command is in force.

Times are on the monotonic clock, which the loop and the watchdog share.
"""

from __future__ import annotations

import signal
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
PAUSING_SIGNALS = (signal.SIGTSTP, signal.SIGCONT)
MAX_BYTES = 16384
ORDER = struct.Struct("=Qddd")


class Command(NamedTuple):
    """To the watchdog. Any message of another length is a signal's number, and stops the car."""

    arming: int  # counts the times that the car was armed; 0 asks for a stop
    issued_s: float
    steering: float
    throttle: float


@dataclass(frozen=True)
class WatchdogStatus:
    """From the watchdog, as JSON. Each is complete, so a lost one does no harm."""

    problem: str | None  # why the car cannot be driven now
    ended: int = 0  # no order of this arming or an earlier one will be obeyed
    cause: str = ""  # what ended it
    telemetry: dict[str, float] = field(default_factory=dict)
    hazard: str | None = None  # how the device would set the car moving, once left to itself


class Gate:
    """Once an arming has ended, for whatever cause, only a later arming can move the car."""

    def __init__(self, timeout_s: float, ended: int) -> None:
        self._timeout_s = timeout_s
        self.order: Command | None = None
        self.ended = ended
        self.cause = "the watchdog was restarted"

    @property
    def deadline_s(self) -> float:
        return self.order.issued_s + self._timeout_s if self.order else float("inf")

    def end(self, cause: str) -> None:
        if self.order:
            self.ended, self.cause = self.order.arming, cause
            self.order = None

    def expire(self, now_s: float) -> None:
        if self.order and not self.order.issued_s <= now_s < self.deadline_s:
            self.end(f"no fresh command for {self._timeout_s * 1000:.0f} ms")

    def accept(self, order: Command, now_s: float) -> None:
        self.expire(now_s)  # a fresh order does not excuse the silence before it
        if order.arming == 0:
            self.end("the loop asked for a stop")
        elif order.arming > self.ended:
            self.order = order
            if not (abs(order.steering) <= 1 and abs(order.throttle) <= 1):
                self.end("a command was not a number from -1 to 1")
            self.expire(now_s)
