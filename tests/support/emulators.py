"""Actuators as a car has them, written from the protocols and sharing no code with the drivers.

Each keeps its last command for ever, and records every change of its outputs with the monotonic time.
"""

import fcntl
import math
import os
import select
import struct
import subprocess
import sys
import termios
import threading
import time
import tty
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

I2C_HOOK = Path(__file__).parent / "i2c"
TIOCGEXCL = 0x80045440
VALUES_REPLY = bytes.fromhex(
    "024A04013B0118000000FA0000007800000000000000FA0064000012060076"
    + "00" * 16
    + "000003E8000003E8000000000001013B013B013B0000000000000000007CF503"
)


class Outputs(NamedTuple):
    time_s: float
    steering: float | None  # in the device's own units
    throttle: float | None
    moving: bool


def wait_until(condition, timeout_s=30):
    until_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < until_s, "waited in vain"
        time.sleep(0.005)
    return result


class Emulator:
    environment = {}  # noqa: RUF012 - what a process needs to reach the device

    @property
    def moving(self):
        return any(outputs.moving for outputs in self.history[-1:])

    def moved_since(self, time_s):
        return any(outputs.moving and outputs.time_s > time_s for outputs in self.history)

    def stopped_at(self):
        """When the motor last went from driven to stopped."""
        history = list(self.history)
        last = max(index for index, outputs in enumerate(history) if outputs.moving)
        return history[last + 1].time_s

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.unplug()


class SerialEmulator(Emulator):
    """A pseudo-terminal behind a link that stays the same when it is plugged in again, as udev's do."""

    def __init__(self, folder):
        self.port = Path(folder) / "port"
        self.history, self.received = [], b""
        self.steering = self.throttle = None
        self.mute = False  # it obeys but does not reply
        self._thread = None
        self.plug_in()

    def admit_others(self):
        """Let a test that is not root's open the port as root could."""
        fcntl.ioctl(self._slave, termios.TIOCNXCL)

    def plug_in(self):
        self._master, self._slave = os.openpty()
        tty.setraw(self._slave)
        os.set_blocking(self._master, False)
        self.port.symlink_to(os.ttyname(self._slave))
        self._unread, self._plugged = b"", True
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def unplug(self):
        if self._plugged:
            self._plugged = False
            self.port.unlink()
            self._thread.join()
            os.close(self._master)
            os.close(self._slave)

    def say(self, message):
        if not self.mute and select.select([], [self._master], [], 0)[1]:
            os.write(self._master, message)

    def _serve(self):
        plugged = True
        while plugged:
            plugged = self._plugged  # one more turn, for what a command wrote just before it ended
            if select.select([self._master], [], [], 0.02 if plugged else 0)[0]:
                data = os.read(self._master, 4096)
                self.received += data
                self._unread = self._obey(self._unread + data)
            self._release_if_closed()

    @property
    def exclusive(self):
        """Whether the kernel refuses to open the port, for anyone but root."""
        return any(fcntl.ioctl(self._slave, TIOCGEXCL, bytes(4)))

    def _release_if_closed(self):
        """A real port loses that mode when its program is killed. A pseudo-terminal does not."""
        if self.exclusive:
            with suppress(BlockingIOError):
                fcntl.flock(self._slave, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.ioctl(self._slave, termios.TIOCNXCL)
                fcntl.flock(self._slave, fcntl.LOCK_UN)

    def _record(self, moving):
        self.history.append(Outputs(time.monotonic(), self.steering, self.throttle, moving))


def crc16(payload):
    crc = 0
    for byte in payload:
        crc ^= byte << 8
        for _ in range(8):
            crc = (crc << 1 ^ 0x1021 if crc & 0x8000 else crc << 1) & 0xFFFF
    return crc


def vesc_frame(payload):
    return bytes([2, len(payload)]) + payload + struct.pack(">HB", crc16(payload), 3)


class VescEmulator(SerialEmulator):
    """Only brake current counts as stopped: with anything else the car drives or coasts."""

    firmware, fault = 7, 0

    def __init__(self, folder):
        self.ids = set()
        super().__init__(folder)

    def _obey(self, stream):
        while len(stream) >= 3:
            header = stream[0]
            size = int.from_bytes(stream[1:header], "big") if header in (2, 3) else 0
            if 0 < size <= 512:
                if len(stream) < header + size + 3:
                    break
                payload = stream[header : header + size]
                if stream[header + size : header + size + 3] == struct.pack(">HB", crc16(payload), 3):
                    self._command(payload[0], int.from_bytes(payload[1:], "big", signed=True))
                    stream = stream[header + size + 3 :]
                    continue
            stream = stream[1:]
        return stream

    def _command(self, command, argument):
        self.ids.add(command)
        if command == 0:
            self.say(vesc_frame(bytes([0, self.firmware, 1]) + b"60_MK6\0"))
        elif command == 4:
            values = bytearray(VALUES_REPLY[2:-3])
            values[53] = self.fault
            self.say(vesc_frame(bytes(values)))
        elif command == 12:
            self.steering = argument / 1000
            self._record(self.moving)
        elif command in (5, 6, 7, 8):
            self.throttle = {5: argument / 100_000, 6: argument / 1000, 7: 0, 8: argument}[command]
            self._record(not (command == 7 and argument > 0))


class MaestroEmulator(SerialEmulator):
    """Steering on channel 0, and an ESC with its neutral at 1500 us on channel 1."""

    def _obey(self, stream):
        while stream and len(stream) >= (size := {0x84: 4, 0x90: 2}.get(stream[0], 1)):
            message, stream = stream[:size], stream[size:]
            assert all(byte < 0x80 for byte in message[1:])
            if message[0] == 0x84:
                setattr(self, ("steering", "throttle")[message[1]], (message[2] + 128 * message[3]) / 4)
                self._record(self.throttle not in (None, 1500))
            elif message[0] == 0x90:
                self.say(struct.pack("<H", round(4 * (self.throttle or 0))))
        return stream


class Mm1Emulator(SerialEmulator):
    """After donkeycar's contrib/robohat/code.py: a cycle of 25 ms on its own clock, whatever the host does.

    Each cycle takes in the receiver's pulses, reports, reads at most one line, and sets the outputs.
    """

    CYCLE_S = 0.025
    fall_back_s = 10  # after the last serial byte, the outputs are the receiver's held values

    def __init__(self, folder):
        self.receiver = None  # the pulses that it gives, or None for no pulses on that channel or on both
        self.jitter_us = 0  # a hand on the trigger
        self._held, self._commanded, self._text = [1500, 1500], (1500, 1500), b""
        self._input_s, self._line, self._cycles = -math.inf, b"", 0
        super().__init__(folder)

    def _serve(self):
        while self._plugged:
            time.sleep(self.CYCLE_S)
            self._cycle()

    def _cycle(self):
        self._cycles += 1
        for channel, pulse in enumerate(self.receiver or ()):
            if (
                pulse is not None
                and 1000 <= (pulse := pulse - self.jitter_us * (self._cycles % 7) / 6) <= 2000
            ):
                self._held[channel] = (self._held[channel] + pulse) / 2
        self.say(b"%i, %i\r\n" % tuple(self._held))
        while select.select([self._master], [], [], 0.001)[0]:
            byte, self._input_s = os.read(self._master, 1), time.monotonic()
            self.received += byte
            if byte == b"\r":
                self._line = b""
                break
            self._line += byte
            self._text = self._line.strip()
        if len(text := self._text) >= 10:
            self._line = self._text = b""
            try:
                self._commanded = int(text[:4]), int(text[-4:])
            except ValueError:
                self._commanded = tuple(self._held)
        falling_back = self._input_s + self.fall_back_s < time.monotonic()
        outputs = tuple(map(int, self._held)) if falling_back else self._commanded
        if len(text) >= 10 or outputs != (self.steering, self.throttle):
            self.steering, self.throttle = outputs
            self._record(abs(self.throttle - 1500) > 5)
        self._release_if_closed()


class Pca9685Emulator(Emulator):
    """Reads what `i2c/sitecustomize.py` wrote. With no ESC channel, the motor is on Waveshare's H-bridges."""

    environment = {"PYTHONPATH": str(I2C_HOOK)}  # noqa: RUF012

    def __init__(self, folder, steering_channel=0, esc_channel=1, neutral_us=1500):
        self.port = Path(folder) / "bus"
        self._wiring = steering_channel, esc_channel, neutral_us
        self._log, self._cut = self.port.with_suffix(".log"), self.port.with_suffix(".cut")
        self._log.touch()
        self._read, self._history, self._chips = 0, [], {}
        self.power_up()

    def power_up(self):
        registers = bytes([0x11, 0x04, 0, 0, 0, 0]) + bytes([0, 0, 0, 0x10]) * 16 + bytes(184) + b"\x1e\0"
        self.port.touch()
        with self.port.open("r+b") as file:
            file.write(registers * 2)

    def unplug(self):
        self._cut.touch()

    def plug_in(self):
        self._cut.unlink()

    @property
    def history(self):
        with self._log.open() as log:
            log.seek(self._read)
            while (line := log.readline()).endswith("\n"):
                self._read += len(line)
                time_s, address, registers = line.split()
                self._chips[int(address)] = bytes.fromhex(registers)
                self._history.append(self._outputs(float(time_s)))
        return self._history

    def _outputs(self, time_s):
        steering_channel, esc_channel, neutral_us = self._wiring
        steering = self._pulse_us(steering_channel)
        if esc_channel is not None:
            pulse = self._pulse_us(esc_channel)
            return Outputs(time_s, steering, pulse, pulse is not None and abs(pulse - neutral_us) > 5)
        duty = [self._counts(0x60, channel) / 4096 for channel in range(8)]
        assert not (duty[1] and duty[2]), "a bridge was told both directions"
        assert not (duty[5] and duty[6]), "a bridge was told both directions"
        forward = duty[0] if duty[1] == duty[6] == 1 and duty[0] == duty[4] == duty[7] else 0
        reverse = duty[0] if duty[2] == duty[5] == 1 and duty[0] == duty[3] == duty[7] else 0
        return Outputs(time_s, steering, forward - reverse, any(duty))

    def _counts(self, address, channel):
        registers = self._chips.get(address)
        if not registers or registers[0] & 0x10:
            return 0
        on, off = struct.unpack_from("<HH", registers, 6 + 4 * channel)
        return 0 if off & 0x1000 else 4096 if on & 0x1000 else (off - on) % 4096

    def _pulse_us(self, channel):
        counts = self._counts(0x40, channel)
        return counts * (self._chips[0x40][0xFE] + 1) / 25 if counts else None


_PROGRAMS = {
    "holder": "port = os.open(sys.argv[1], os.O_RDWR | os.O_NOCTTY)",
    # As JetRacer's notebook does, 2000 us on channel 1.
    "notebook": "import smbus2; bus = smbus2.SMBus(sys.argv[1])",
}
_WORK = {"holder": "pass", "notebook": "bus.write_i2c_block_data(0x40, 0x0A, [0, 0, 0x9A, 0x01])"}


@contextmanager
def other_program(device, kind="holder"):
    """A process that has the device open, and takes no lock. A "notebook" sets the throttle at each `act`."""
    script = f"import os, sys\n{_PROGRAMS[kind]}\nprint()\nfor _ in sys.stdin: {_WORK[kind]}; print()"
    with subprocess.Popen(
        [sys.executable, "-uc", script, device.port, f"the-{kind}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        env=os.environ | device.environment,
    ) as process:
        assert process.stdout.readline()
        process.act = lambda: process.stdin.write(b"\n") and process.stdout.readline()
        try:
            yield process
        finally:
            process.kill()


CARS = {
    "f1tenth": VescEmulator,
    "jetracer": Pca9685Emulator,
    "jetracer-waveshare": lambda folder: Pca9685Emulator(folder, esc_channel=None),
    "donkeycar": lambda folder: Pca9685Emulator(folder, steering_channel=1, esc_channel=0, neutral_us=1510),
    "donkeycar-mm1": Mm1Emulator,
    "maestro": MaestroEmulator,
}
