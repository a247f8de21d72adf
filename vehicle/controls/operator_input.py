"""Operator input, whichever device it came from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

LOST_S = 0.5  # of silence, after which the operator counts as gone


@dataclass(frozen=True)
class OperatorInput:
    """The buttons and sticks at one poll."""

    # Pressed since the last poll:
    arm: bool = False
    stop: bool = False
    mark: bool = False
    quit: bool = False
    # Held now:
    present: bool = False  # the dead-man
    override: bool = False
    steering: float = 0.0  # -1 left to +1 right
    stick: float = 0.0  # -1 reverse to +1 forward


class Control(Protocol):
    """A keyboard, a gamepad or an RC transmitter."""

    heard_s: float  # when the device last showed that a person can still work it

    def poll(self, now_s: float, armed: bool) -> OperatorInput:
        """The input now. It never waits, and never raises because the device has gone."""

    def close(self) -> None: ...
