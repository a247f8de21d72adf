"""The VESC motor controller, by speed or by duty cycle, with its servo output and telemetry."""

from __future__ import annotations

import binascii
import struct
from enum import IntEnum

from lapproof.vehicle.actuators.actuator import READ_BYTES, SerialActuator

SHORT, LONG, END = 2, 3, 3  # a packet's first byte, for a length of one byte or two, and its last
MAX_PAYLOAD = 512
FAULTS = {
    1: "over-voltage",
    2: "under-voltage",
    3: "a driver fault",
    4: "over-current",
    5: "hot transistors",
    6: "a hot motor",
}
KILL_SWITCH = 0b10  # a bit of "status"
OLDEST_FIRMWARE = 3  # before it, the values have another layout
_VALUES = (  # of a GET_VALUES reply: name, offset in the payload, type, divisor
    ("fet_c", 1, ">h", 10),
    ("motor_c", 3, ">h", 10),
    ("motor_a", 5, ">i", 100),
    ("input_a", 9, ">i", 100),
    ("duty", 21, ">h", 1000),
    ("erpm", 23, ">i", 1),
    ("input_v", 27, ">h", 10),
    ("tachometer", 45, ">i", 1),
    ("fault", 53, ">B", 1),
    ("status", 73, ">B", 1),
)


class PacketId(IntEnum):
    """The packets that are ever sent. ALIVE is left out: it would keep the last throttle in force."""

    FW_VERSION = 0
    GET_VALUES = 4
    SET_DUTY = 5
    SET_CURRENT_BRAKE = 7
    SET_RPM = 8
    SET_SERVO_POS = 12


class Vesc(SerialActuator):
    """A VESC. A stop is brake current, and each poll asks for its telemetry."""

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
            motor = packet(PacketId.SET_CURRENT_BRAKE, "i", round(self.wiring.actuator.brake_a * 1000))
            if self._moving:
                # Noise that looks like a header makes the VESC wait for up to a whole payload.
                motor *= MAX_PAYLOAD // len(motor) + 2
        elif self.wiring.actuator.kind == "vesc":
            motor = packet(PacketId.SET_RPM, "i", round(throttle))
        else:
            motor = packet(PacketId.SET_DUTY, "i", round(throttle * 100_000))
        self._moving = throttle != 0
        self._write(motor + packet(PacketId.SET_SERVO_POS, "h", round(steering * 1000)))

    def poll(self, now_s: float, timeout_s: float) -> str | None:
        payloads, self._unread = split_packets(self._unread + self._port.read(READ_BYTES))
        answered = False
        for payload in payloads:
            if payload[0] == PacketId.FW_VERSION and len(payload) >= 3:
                self._firmware = payload[1]
            # A port that echoes gives back our own question, which has a right checksum and no values.
            elif payload[0] == PacketId.GET_VALUES and "fault" in (values := read_values(payload)):
                self.telemetry, answered = values, True
        question = (packet(PacketId.FW_VERSION) if self._firmware is None else b"") + packet(
            PacketId.GET_VALUES
        )
        return self._ask(question, answered, now_s, timeout_s) or self._complaint()

    def _complaint(self) -> str | None:
        if self._firmware is not None and self._firmware < OLDEST_FIRMWARE:
            return f"its firmware is version {self._firmware}, and {OLDEST_FIRMWARE} or later is needed"
        if fault := int(self.telemetry.get("fault", 0)):
            return f"it reports {FAULTS.get(fault, f'fault {fault}')}"
        if int(self.telemetry.get("status", 0)) & KILL_SWITCH:
            return "its kill switch is on"
        return None


def packet(command: PacketId, layout: str = "", *arguments: int) -> bytes:
    """A framed packet. `layout` is the arguments' format for `struct`."""
    payload = struct.pack(f">B{layout}", command, *arguments)
    return bytes([SHORT, len(payload)]) + payload + _trailer(payload)


def _trailer(payload: bytes) -> bytes:
    return struct.pack(">HB", binascii.crc_hqx(payload, 0), END)


def split_packets(stream: bytes) -> tuple[list[bytes], bytes]:
    """The payloads of the whole packets in `stream`, and the tail that may yet become one.

    Noise that looks like the start of a long packet does not hold up the good ones behind it.
    """
    payloads: list[bytes] = []
    at, keep = 0, len(stream)
    while at < len(stream):
        kind = stream[at]
        if kind in (SHORT, LONG):
            start = at + kind  # the start byte is also the header's length
            size = int.from_bytes(stream[at + 1 : start], "big")
            payload, end = stream[start : start + size], start + size + 3
            if size <= MAX_PAYLOAD and end > len(stream):
                keep = min(keep, at)
            elif 0 < size <= MAX_PAYLOAD and stream[end - 3 : end] == _trailer(payload):
                payloads.append(payload)
                at, keep = end, len(stream)
                continue
        at += 1
    return payloads, stream[keep:]


def read_values(payload: bytes) -> dict[str, float]:
    """The fields of a GET_VALUES reply. Older firmware sends fewer."""
    return {
        name: struct.unpack_from(layout, payload, offset)[0] / divisor
        for name, offset, layout, divisor in _VALUES
        if offset + struct.calcsize(layout) <= len(payload)
    }
