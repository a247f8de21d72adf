"""The PCA9685 PWM chip: for a servo and an ESC, or with a second chip that works two H-bridges."""

from __future__ import annotations

import fcntl
import time
from collections.abc import Iterable, Mapping

from smbus2 import SMBus

from lapproof.vehicle.actuators.actuator import Actuator
from lapproof.vehicle.actuators.wiring import Wiring

MODE1, FIRST_CHANNEL, PRESCALE = 0x00, 0x06, 0xFE
RESTART, AUTO_INCREMENT, SLEEP = 0x80, 0x20, 0x10
OSCILLATOR_HZ = 25e6
FULL = 4096  # counts in a period, and as a register value the bit for "fully on" or "fully off"
WAKE_S = 0.005
POWER_ON_PRESCALE = 0x1E

BRIDGE_HZ = 1600
BRIDGE_CHANNELS = range(8)
FORWARD = ((0, 4, 7), (1, 6))  # channels that carry the duty, and those fully on; the rest are off
REVERSE = ((0, 3, 7), (2, 5))
BRIDGE_ENABLES = (0, 7)  # a motor turns only while its own carries a duty


class _Chip:
    """One PCA9685 on the bus."""

    def __init__(self, bus: SMBus, address: int, hz: float) -> None:
        self._bus, self._address = bus, address
        self._prescale = max(3, round(OSCILLATOR_HZ / (FULL * hz)) - 1)
        self._off_counts: dict[int, int] = {}  # as last written, by channel

    def counts(self, pulse_us: float) -> int:
        return round(pulse_us * 1e-6 * OSCILLATOR_HZ / (self._prescale + 1))

    def is_set_up(self) -> bool:
        mode = self._read(MODE1)
        running = mode & (SLEEP | AUTO_INCREMENT) == AUTO_INCREMENT
        return running and self._read(PRESCALE) == self._prescale

    def was_overwritten(self, channels: Iterable[int]) -> bool:
        """Whether the rate or one of these channels is not as we wrote it, other than by a loss of power."""
        prescale = self._read(PRESCALE)
        if prescale == self._prescale and all(self._off_count(n) == self._off_counts[n] for n in channels):
            return False
        return not (self._read(MODE1) & SLEEP and self._read(PRESCALE) == POWER_ON_PRESCALE)

    def start(self, neutral: Mapping[int, int]) -> None:
        """Set the rate and write neutral, before waking the chip: it may hold a crashed run's throttle."""
        if self.is_set_up():
            self.write(neutral)
            return
        self._bus.write_byte_data(self._address, MODE1, SLEEP | AUTO_INCREMENT)
        self._bus.write_byte_data(self._address, PRESCALE, self._prescale)
        self.write(neutral)
        self._bus.write_byte_data(self._address, MODE1, AUTO_INCREMENT)
        time.sleep(WAKE_S)
        self._bus.write_byte_data(self._address, MODE1, RESTART | AUTO_INCREMENT)

    def write(self, counts: Mapping[int, int]) -> None:
        for channel, count in counts.items():
            on, off = (FULL, 0) if count >= FULL else (0, count or FULL)
            block = [on & 0xFF, on >> 8, off & 0xFF, off >> 8]
            self._bus.write_i2c_block_data(self._address, FIRST_CHANNEL + 4 * channel, block)
            self._off_counts[channel] = off

    def _off_count(self, channel: int) -> int:
        low = FIRST_CHANNEL + 4 * channel + 2
        return self._read(low) | self._read(low + 1) << 8

    def _read(self, register: int) -> int:
        return self._bus.read_byte_data(self._address, register)


class Pca9685(Actuator):
    failsafe = (
        "none: the PCA9685 repeats its last pulse for as long as it has power. "
        "Fit an RC multiplexer, as in JetRacer's parts list, or a remote power switch"
    )
    shares_port = True

    def __init__(self, wiring: Wiring) -> None:
        super().__init__(wiring)
        settings = wiring.actuator
        self._bus = SMBus()
        self._servos = _Chip(self._bus, settings.address, settings.pwm_hz)
        self._bridges = None if wiring.has_esc else _Chip(self._bus, settings.motor_address, BRIDGE_HZ)
        try:
            self._bus.open(settings.port)
            assert self._bus.fd is not None
            fcntl.flock(self._bus.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for chip, counts in self._outputs(wiring.steering.centre, wiring.throttle.neutral).items():
                chip.start(counts)
        except OSError:
            self.close()
            raise

    def _outputs(self, steering: float, throttle: float) -> dict[_Chip, dict[int, int]]:
        """Counts by chip and channel, the motor's first."""
        servo = {self.wiring.steering.channel: self._servos.counts(steering)}
        if self._bridges is None:
            return {self._servos: {self.wiring.throttle.channel: self._servos.counts(throttle), **servo}}
        carrying, on = FORWARD if throttle > 0 else REVERSE
        driven = (
            dict.fromkeys(on, FULL) | dict.fromkeys(carrying, round(abs(throttle) * FULL)) if throttle else {}
        )
        # Off comes before on, so that no bridge is told both directions at once.
        off = {channel: 0 for channel in BRIDGE_CHANNELS if channel not in driven}
        return {self._bridges: off | driven, self._servos: servo}

    def _send(self, steering: float, throttle: float) -> None:
        for chip, counts in self._outputs(steering, throttle).items():
            chip.write(counts)

    def was_overwritten(self) -> bool:
        steering, throttle = self.wiring.steering.channel, self.wiring.throttle.channel
        if self._bridges is None:
            return self._servos.was_overwritten((throttle, steering))
        return self._bridges.was_overwritten(BRIDGE_ENABLES) or self._servos.was_overwritten((steering,))

    def poll(self, now_s: float, timeout_s: float) -> str | None:
        if not all(chip.is_set_up() for chip in (self._servos, self._bridges) if chip):
            raise OSError("the PCA9685 was reset, as by a dip in its power")
        return None

    def close(self) -> None:
        self._bus.close()
