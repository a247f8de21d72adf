"""What every driver offers."""

from __future__ import annotations

import termios
from abc import ABC, abstractmethod

from vehicle.actuators.wiring import Wiring, output_for

# pyserial's own errors are OSErrors, but flushing a port that has vanished raises termios.error.
LINK_ERRORS = (OSError, termios.error)


class Actuator(ABC):
    """An open device. Opening it stops the car. No method waits for a reply; any may raise LINK_ERRORS."""

    failsafe: str  # what stops this car when software cannot
    spacing_s = 0.0  # the least time between two commands
    has_timeout = False  # whether the device, as shipped, soon cuts the motor when commands cease
    shares_port = False  # whether programs that leave the car alone may have the port open, as on a bus

    def __init__(self, wiring: Wiring) -> None:
        self.wiring = wiring
        self.telemetry: dict[str, float] = {}

    def drive(self, steering: float, throttle: float) -> None:
        """Steering runs from -1 (left) to +1 (right), throttle from -1 (reverse) to +1 (forward)."""
        self._send(output_for(self.wiring.steering, steering), output_for(self.wiring.throttle, throttle))

    def stop(self) -> None:
        self.drive(0.0, 0.0)

    @property
    def hazard(self) -> str | None:
        """How the device would set the car moving if commands ceased now, after a stop."""
        return None

    def was_overwritten(self) -> bool:
        """Whether the device holds a command that is not ours, where that can be read back."""
        return False

    @abstractmethod
    def _send(self, steering: float, throttle: float) -> None:
        """Write both values, which are in the device's own units."""

    @abstractmethod
    def poll(self, now_s: float, timeout_s: float) -> str | None:
        """Take in what the device has said. Return why it must not be driven now, or None."""

    @abstractmethod
    def close(self) -> None: ...
