"""The gate, which decides which command is in force, and the messages between the loop and the watchdog.

It has no device and no clock. Times are on the monotonic clock, which the two processes share.
"""

from __future__ import annotations

import signal
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
PAUSING_SIGNALS = (signal.SIGTSTP, signal.SIGCONT)
MAX_BYTES = 16384  # of a message
COMMAND = struct.Struct("=Qddd")  # a `Command` on the socket


class Command(NamedTuple):
    """The loop's message to the watchdog. One of another length is a signal's number, and stops the car."""

    arming: int  # counts the times that the car was armed; 0 asks for a stop
    issued_s: float
    steering: float
    throttle: float


@dataclass(frozen=True)
class WatchdogStatus:
    """The watchdog's message to the loop, as JSON. Each is complete, so a lost one does no harm."""

    problem: str | None  # why the car cannot be driven now
    ended: int = 0  # no command of this arming or an earlier one will be obeyed
    cause: str = ""  # what ended it
    telemetry: dict[str, float] = field(default_factory=dict)
    hazard: str | None = None  # how the device would set the car moving, once left to itself


class Gate:
    """Holds the command in force. Once an arming has ended, only a later one can move the car."""

    def __init__(self, timeout_s: float, ended: int) -> None:
        self._timeout_s = timeout_s
        self.command: Command | None = None
        self.ended = ended
        self.cause = "the watchdog was restarted"

    @property
    def deadline_s(self) -> float:
        return self.command.issued_s + self._timeout_s if self.command else float("inf")

    def end(self, cause: str) -> None:
        if self.command:
            self.ended, self.cause = self.command.arming, cause
            self.command = None

    def expire(self, now_s: float) -> None:
        if self.command and not self.command.issued_s <= now_s < self.deadline_s:
            self.end(f"no fresh command for {self._timeout_s * 1000:.0f} ms")

    def accept(self, command: Command, now_s: float) -> None:
        self.expire(now_s)  # a fresh command does not excuse the silence before it
        if command.arming == 0:
            self.end("the loop asked for a stop")
        elif command.arming > self.ended:
            self.command = command
            if not (abs(command.steering) <= 1 and abs(command.throttle) <= 1):
                self.end("a command was not a number from -1 to 1")
            self.expire(now_s)
