"""What the loop and the watchdog say to each other. Times are on the monotonic clock, which they share."""

from __future__ import annotations

import signal
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
PAUSING_SIGNALS = (signal.SIGTSTP, signal.SIGCONT)
MAX_BYTES = 16384
ORDER = struct.Struct("=Qddd")


class Order(NamedTuple):
    """To the watchdog. Any message of another length is a signal's number, and stops the car."""

    arming: int  # counts the times that the car was armed; 0 asks for a stop
    issued_s: float
    steering: float
    throttle: float


@dataclass(frozen=True)
class Status:
    """From the watchdog, as JSON. Each is complete, so a lost one does no harm."""

    problem: str | None  # why the car cannot be driven now
    ended: int = 0  # no order of this arming or an earlier one will be obeyed
    cause: str = ""  # what ended it
    telemetry: dict[str, float] = field(default_factory=dict)
    hazard: str | None = None  # how the device would set the car moving, once left to itself
