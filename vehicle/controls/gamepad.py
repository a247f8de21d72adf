"""A gamepad, through Linux's joystick events."""

from __future__ import annotations

import math
import os
import struct
from contextlib import suppress
from typing import Literal

from pydantic import Field

from lapproof.settings import Settings
from lapproof.vehicle.controls.operator_input import OperatorInput

EVENT = struct.Struct("=IhBB")  # milliseconds, value, type, number
BUTTON, AXIS, INITIAL = 0x01, 0x02, 0x80
FULL_SCALE = 32767


class GamepadSettings(Settings):
    """The [operator.gamepad] table. The defaults are an Xbox pad's, or a Logitech F710's in X mode."""

    device: str | None = None
    deadman_button: int = Field(default=5, ge=0)
    override_button: int = Field(default=4, ge=0)
    arm_button: int = Field(default=7, ge=0)
    stop_button: int = Field(default=1, ge=0)
    mark_button: int = Field(default=3, ge=0)
    steering_axis: int = Field(default=3, ge=0)
    throttle_axis: int = Field(default=1, ge=0)
    steering_sign: Literal[1, -1] = 1
    throttle_sign: Literal[1, -1] = -1
    dead_zone: float = Field(default=0.08, ge=0, le=0.5)


class Gamepad:
    """A gamepad, which may be switched on late or unplugged. While it is away, nothing is held.

    Linux reports only changes, so a pad that is held still and one that is out of range look alike.
    """

    def __init__(self, device: str, settings: GamepadSettings) -> None:
        self._device, self._settings = device, settings
        self._descriptor: int | None = None
        self._values: dict[tuple[int, int], int] = {}
        self.heard_s = -math.inf

    def poll(self, now_s: float, armed: bool) -> OperatorInput:
        settings, pressed = self._settings, set()
        for _, value, kind, number in EVENT.iter_unpack(self._read()):
            self._values[kind & ~INITIAL, number] = value
            if not kind & INITIAL:  # those come from the kernel's memory, not from the pad
                self.heard_s = now_s
            if kind == BUTTON and value:  # a button found down on opening is not a press
                pressed.add(number)
        override = bool(self._values.get((BUTTON, settings.override_button)))
        return OperatorInput(
            arm=settings.arm_button in pressed,
            stop=settings.stop_button in pressed,
            mark=settings.mark_button in pressed,
            present=override or bool(self._values.get((BUTTON, settings.deadman_button))),
            override=override,
            steering=settings.steering_sign * self._axis(settings.steering_axis),
            stick=settings.throttle_sign * self._axis(settings.throttle_axis),
        )

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor, self._values = None, {}

    def _axis(self, number: int) -> float:
        value, dead_zone = self._values.get((AXIS, number), 0) / FULL_SCALE, self._settings.dead_zone
        size = min(1.0, max(0.0, abs(value) - dead_zone) / (1 - dead_zone))
        return size if value >= 0 else -size

    def _read(self) -> bytes:
        with suppress(OSError):
            if self._descriptor is None:
                self._descriptor = os.open(self._device, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            try:
                events = os.read(self._descriptor, 1024 * EVENT.size)
            except BlockingIOError:
                return b""
            if events and len(events) % EVENT.size == 0:
                return events
        self.close()
        return b""
