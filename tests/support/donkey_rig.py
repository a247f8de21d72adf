"""A car on the real donkeycar package's loop, and scripts of frames and modes for it."""

import ast
import itertools
import math
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from tiny_model import grey

from lapproof.monitor.log.summary import summarise
from lapproof.vehicle.donkeycar import DonkeyPilot
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.safety.supervisor import SafetySettings
from lapproof.vehicle.safety.watchdog_thread import WatchdogThread

INSTALLED = Path(sys.prefix) / "donkeycar"  # apart, since it pins old versions and has a folder "scripts"
SAFETY = SafetySettings(throttle=0.3, slow_throttle=0.2, max_throttle=0.4)
TICK_S = 1 / 16  # so 0.15 s has passed at the third tick, 0.2 s at the fourth and 2 s at the 32nd
INPUTS = ["cam/image_array", "user/mode", "steering", "throttle"]
NEUTRAL = 370
SERIAL = itertools.count()


def import_donkeycar():
    """Importing it raises the recursion limit and configures logging, which other tests must not inherit."""
    if sys.version_info < (3, 11) or not INSTALLED.is_dir():
        pytest.skip(f"needs Python 3.11 or later, and donkeycar in {INSTALLED}, where scripts/test puts it")
    limit = sys.getrecursionlimit()
    with mock.patch("sys.path", [str(INSTALLED), *sys.path]), mock.patch("logging.basicConfig"):
        import donkeycar.parts.actuator
        import donkeycar.parts.camera  # noqa: F401
    sys.setrecursionlimit(limit)


class Part:
    def __init__(self, run):
        self.run = run


def drive_mode():
    """From the template that becomes manage.py, whose own imports need far more than this class."""
    template = ast.parse((INSTALLED / "donkeycar" / "templates" / "complete.py").read_text())
    template.body = [node for node in template.body if getattr(node, "name", "") == "DriveMode"]
    exec(compile(template, "complete.py", "exec"), names := {})
    return names["DriveMode"](ai_throttle_mult=2.0)


def new(image=None):
    """Sensor noise makes every real frame differ from the ones before."""
    image, serial = (grey() if image is None else image).copy(), next(SERIAL)
    image[-1, -1, :2] = serial % 256, serial // 256 % 256
    return image


def fresh(count, mode="local", image=None):
    return [(new(image), mode) for _ in range(count)]


def set_off():
    """The car is at full speed after these 22 ticks."""
    return [(None, "user"), *fresh(2, "user"), *fresh(19)]


class Car:
    """Wired as manage.py is. A script gives (frame, mode) for each tick, and time passes only by the tick."""

    def __init__(self):
        from donkeycar import Vehicle
        from donkeycar.parts.actuator import PWMThrottle

        self.now_s, self.sent, self.pulses = 0.0, [], []
        with mock.patch("time.sleep"):
            self._esc = PWMThrottle(SimpleNamespace(set_pulse=self.pulses.append), 500, 220, NEUTRAL)
        self.pulses.clear()
        self.vehicle = Vehicle()
        self.vehicle.mem["user/angle", "user/throttle"] = 0.25, 0.9
        self.vehicle.add(Part(self._sense), outputs=INPUTS[:2])
        sources = ["user/mode", "user/angle", "user/throttle", "pilot/angle", "pilot/throttle"]
        self.vehicle.add(drive_mode(), inputs=sources, outputs=INPUTS[2:])

    def _sense(self):
        self.now_s += TICK_S
        return next(self._script)

    def piloted(self, model, logs, safety=SAFETY, **options):
        self.part = DonkeyPilot(Pilot(model), logs, safety, clock=lambda: self.now_s, **options)
        self.vehicle.add(self.part, inputs=INPUTS, outputs=INPUTS[2:])
        return self

    def run(self, script, ticks=None):
        """Returns the throttle of each tick."""
        self._script, ticks = iter(script), ticks or len(script)
        self.vehicle.add(Part(lambda *sent: self.sent.append(sent)), inputs=INPUTS[2:])
        self.vehicle.add(self._esc, inputs=["throttle"])
        with mock.patch.object(WatchdogThread, "feed"):  # it runs on real time, and a busy machine trips it
            assert self.vehicle.start(rate_hz=math.inf, max_loop_count=ticks), "a part raised an error"
        throttles = [throttle for _, throttle in self.sent]
        assert [pulse == NEUTRAL for pulse in self.pulses] == [abs(t) < 0.005 for t in [*throttles, 0]]
        return throttles

    def summary(self):
        return closed(self.part.log.folder)


def closed(folder):
    for closing in [thread for thread in threading.enumerate() if thread.name == "lapproof-close"]:
        closing.join()
    return summarise(folder)
