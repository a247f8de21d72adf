"""The VESC motor controller, by speed or by duty cycle, with its servo output and telemetry."""

from __future__ import annotations

from vehicle.actuators.serial_actuator import READ_BYTES, SerialActuator
from vehicle.actuators.vesc_packets import MAX_PAYLOAD, Id, packet, read_values, split_packets

FAULTS = {
    1: "over-voltage",
    2: "under-voltage",
    3: "a driver fault",
    4: "over-current",
    5: "hot transistors",
    6: "a hot motor",
}
KILL_SWITCH = 0b10
OLDEST_FIRMWARE = 3  # before it, the values have another layout


class Vesc(SerialActuator):
    failsafe = (
        "the VESC's own timeout. As shipped it drives on for 1 s and then coasts: "
        "in VESC Tool set the timeout to 200 ms and the timeout brake current above 0"
    )
    has_timeout = True

    _moving = False
    _unread = b""
    _firmware: int | None = None

    def _send(self, steering: float, throttle: float) -> None:
        if throttle == 0:
            motor = packet(Id.SET_CURRENT_BRAKE, "i", round(self.wiring.actuator.brake_a * 1000))
            if self._moving:
                # Noise that looks like a header makes the VESC wait for up to a whole payload.
                motor *= MAX_PAYLOAD // len(motor) + 2
        elif self.wiring.actuator.kind == "vesc":
            motor = packet(Id.SET_RPM, "i", round(throttle))
        else:
            motor = packet(Id.SET_DUTY, "i", round(throttle * 100_000))
        self._moving = throttle != 0
        self._write(motor + packet(Id.SET_SERVO_POS, "h", round(steering * 1000)))

    def poll(self, now_s: float, timeout_s: float) -> str | None:
        payloads, self._unread = split_packets(self._unread + self._port.read(READ_BYTES))
        answered = False
        for payload in payloads:
            if payload[0] == Id.FW_VERSION and len(payload) >= 3:
                self._firmware = payload[1]
            # A port that echoes gives back our own question, which has a right checksum and no values.
            elif payload[0] == Id.GET_VALUES and "fault" in (values := read_values(payload)):
                self.telemetry, answered = values, True
        question = (packet(Id.FW_VERSION) if self._firmware is None else b"") + packet(Id.GET_VALUES)
        return self._ask(question, answered, now_s, timeout_s) or self._complaint()

    def _complaint(self) -> str | None:
        if self._firmware is not None and self._firmware < OLDEST_FIRMWARE:
            return f"its firmware is version {self._firmware}, and {OLDEST_FIRMWARE} or later is needed"
        if fault := int(self.telemetry.get("fault", 0)):
            return f"it reports {FAULTS.get(fault, f'fault {fault}')}"
        if int(self.telemetry.get("status", 0)) & KILL_SWITCH:
            return "its kill switch is on"
        return None
