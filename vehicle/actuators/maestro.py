"""The Pololu Maestro servo controller, in its compact protocol."""

from __future__ import annotations

from lapproof.vehicle.actuators.actuator import READ_BYTES, SerialActuator

SET_TARGET = 0x84
GET_POSITION = 0x90


class Maestro(SerialActuator):
    failsafe = (
        "the Maestro's serial timeout, which is off as shipped: in Maestro Control Center "
        "set it to 0.2 s, and set the throttle channel to go to neutral on an error"
    )

    def _send(self, steering: float, throttle: float) -> None:
        self._write(
            _target(self.wiring.throttle.channel, throttle) + _target(self.wiring.steering.channel, steering)
        )

    def poll(self, now_s: float, timeout_s: float) -> str | None:
        question = bytes([GET_POSITION, self.wiring.throttle.channel])
        return self._ask(question, bool(self._port.read(READ_BYTES)), now_s, timeout_s)


def _target(channel: int, pulse_us: float) -> bytes:
    quarters = round(pulse_us * 4)
    return bytes([SET_TARGET, channel, quarters & 0x7F, quarters >> 7])
