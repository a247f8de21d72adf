"""The Robo HAT MM1: lines of two pulse widths, to it for the outputs and from it for the RC receiver."""

from __future__ import annotations

import re

from lapproof.vehicle.actuators.actuator import READ_BYTES, SerialActuator

_RC_LINE = re.compile(rb"\s*(1\d{3}|2000), *(1\d{3}|2000)\s*")  # the board ignores any other pulse
MAX_LINE = 32
NEUTRAL_BAND_US = 25


class Mm1(SerialActuator):
    failsafe = (
        "none that is quick: the MM1 holds its last command for 10 s before it returns to the RC receiver. "
        "Fit an RC multiplexer or a remote power switch"
    )
    spacing_s = 0.03  # the board takes a line every 25 ms, and queues the rest

    _unread = b""

    def _send(self, steering: float, throttle: float) -> None:
        self._write(f"{round(steering)}, {round(throttle)}\r".encode())

    @property
    def hazard(self) -> str | None:
        neutral_us = self.wiring.throttle.neutral
        pulse_us = self.telemetry.get("rc_throttle_us", neutral_us)
        if abs(pulse_us - neutral_us) <= NEUTRAL_BAND_US:
            return None
        return (
            f"the RC receiver's throttle is at {pulse_us:.0f} us, and the MM1 sends that to the motor "
            "10 s after its last command. Switch the transmitter on and release its trigger, or switch the "
            "car off"
        )

    def poll(self, now_s: float, timeout_s: float) -> str | None:
        """Read the reports, which come every 25 ms. They show that the board is there, but no receiver."""
        *lines, tail = (self._unread + self._port.read(READ_BYTES)).split(b"\n")
        self._unread = tail[-MAX_LINE:]
        reports = list(filter(None, map(_RC_LINE.fullmatch, lines)))
        if reports:
            steering, throttle = map(float, reports[-1].groups())
            self.telemetry = {"rc_steering_us": steering, "rc_throttle_us": throttle, "rc_heard_s": now_s}
        return self._ask(b"", bool(reports), now_s, timeout_s)
