"""What the devices on a serial port share: the port, and noticing that replies have ceased."""

from __future__ import annotations

import fcntl
import termios
from contextlib import suppress

import serial

from vehicle.actuators.actuator import LINK_ERRORS, Actuator
from vehicle.actuators.wiring import Wiring

WRITE_TIMEOUT_S = 0.05
READ_BYTES = 4096


class SerialActuator(Actuator):
    def __init__(self, wiring: Wiring) -> None:
        super().__init__(wiring)
        self._port = serial.Serial(
            wiring.actuator.port,
            wiring.actuator.baud,
            timeout=0,
            write_timeout=WRITE_TIMEOUT_S,
            exclusive=True,
        )
        self._unanswered_since_s: float | None = None
        self._answering = False
        try:
            # pyserial's lock is advisory. This makes the kernel refuse later openers, other than root.
            fcntl.ioctl(self._port.fileno(), termios.TIOCEXCL)
            self.stop()
        except LINK_ERRORS:
            self.close()
            raise

    def close(self) -> None:
        with suppress(*LINK_ERRORS):  # the kernel keeps the flag for as long as anyone has the port open
            fcntl.ioctl(self._port.fileno(), termios.TIOCNXCL)
        self._port.close()

    def _write(self, message: bytes) -> None:
        try:
            self._port.write(message)
        except LINK_ERRORS:
            # Queued commands would block `close`, and would move the car if the link came back.
            with suppress(*LINK_ERRORS):
                self._port.reset_output_buffer()
            raise

    def _ask(self, question: bytes, answered: bool, now_s: float, timeout_s: float) -> str | None:
        """Send the next question. Commands are not acknowledged, so only replies show that the link works."""
        if answered or self._unanswered_since_s is None:
            self._unanswered_since_s, self._answering = now_s, answered
        elif self._answering and now_s - self._unanswered_since_s > timeout_s:
            self._answering = False
            self._port.reset_output_buffer()
            self.stop()
        self._write(question)
        return None if self._answering else "it does not answer"
