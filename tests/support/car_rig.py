"""`lapproof drive` as a real process on an emulated car, and the faults that can be dealt to it."""

import dataclasses
import fcntl
import os
import signal
import subprocess
import sys
import termios
import time
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from emulators import CARS, wait_until
from tiny_model import tiny_model

from lapproof.vehicle.car.settings import load_car
from lapproof.vehicle.model.folder import save_model
from lapproof.vehicle.model.model import StoredProof

LIVE_CAMERA = "gst:videotestsrc is-live=true pattern=snow"
UNATTENDED = ("--arm", "--no-deadman")


def save_proved_model(folder, **changes):
    model = tiny_model(**changes)
    save_model(dataclasses.replace(model, proof=StoredProof("proved", model.subject_digest, b"-")), folder)
    return folder


def left_curve():
    """A lighter road that bends to the left. The tiny model steers towards the light."""
    image = np.full((64, 64, 3), 110, np.uint8)
    return cv2.ellipse(image, (-10, 64), (42, 56), 0, 270, 360, (170, 170, 170), 16)


def save_video(path, images):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 30, images[0].shape[1::-1])
    for image in images:
        writer.write(image)
    writer.release()
    return path


class Rig:
    """The drive leads a session of its own, with a controlling terminal if asked."""

    def __init__(self, folder, preset, words, changes=None, terminal=False):
        self.device, self.log, self._switch = CARS[preset](folder), folder / "log", folder / "fault"
        quick = {"actuator.settle_s": 0, "operator.rc": False, "camera.width": 32, "camera.height": 32}
        (folder / "car.toml").write_text(load_car(preset).changed(quick | (changes or {}), preset).as_toml())
        self._switch.touch()
        self._errors = folder / "errors"
        self.terminal, keys = os.openpty() if terminal else (None, os.open(os.devnull, os.O_RDONLY))
        command = [
            sys.executable,
            Path(__file__).with_name("faulty_lapproof.py"),
            self._switch,
            "drive",
            *words,
        ]
        command += ["--car", folder / "car.toml", "--port", self.device.port, "--out", self.log]
        with self._errors.open("w") as errors:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=keys,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                env=os.environ | self.device.environment,
                start_new_session=True,
                preexec_fn=(lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)) if terminal else None,
            )
        os.close(keys)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for child in self.children(""):
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGCONT)
        self.process.kill()
        self.process.wait()
        self.close_terminal()
        self.device.unplug()

    @property
    def said(self):
        return self._errors.read_text()

    def wait_for(self, condition):
        try:
            wait_until(condition)
        except AssertionError:
            raise AssertionError(f"waited in vain; the drive said: {self.said}") from None

    def children(self, name):
        found = []
        for listing in Path(f"/proc/{self.process.pid}/task").glob("*/children"):
            with suppress(OSError):
                pids = listing.read_text().split()
                found += [int(pid) for pid in pids if name in Path(f"/proc/{pid}/cmdline").read_text()]
        return found

    def send(self, number, *whom):
        """To any of "loop", "group", "watchdog" and "gst-launch"."""
        ours = {"loop": [self.process.pid], "group": [-self.process.pid]}
        for pid in [(ours.get(name) or self.children(name))[0] for name in whom]:
            os.kill(pid, number)

    def inference(self, fault):
        self._switch.write_text(fault)

    def fill_disk(self):
        self._switch.with_suffix(".full").touch()

    def close_terminal(self):
        if self.terminal is not None:
            os.close(self.terminal)
            self.terminal = None

    def finish(self):
        self.process.terminate()
        return self.process.wait(30)


@dataclasses.dataclass(frozen=True)
class Fault:
    strike: object
    mend: object = None  # after which the car must still not move
    needs: str = ""  # "terminal", "live camera" or "replies"
    blinding: bool = False  # no software can stop the car until it is mended


def _signal(number, *whom):
    return lambda rig: rig.send(number, *whom)


def _inference(fault):
    return lambda rig: rig.inference(fault)


def _hang_and_kill_the_watchdog(rig):
    rig.inference("hang")
    rig.send(signal.SIGKILL, "watchdog")


FAULTS = {
    "loop killed": Fault(_signal(signal.SIGKILL, "loop")),
    "process group killed": Fault(_signal(signal.SIGKILL, "group")),
    "loop frozen": Fault(_signal(signal.SIGSTOP, "loop"), _signal(signal.SIGCONT, "loop")),
    "Ctrl-Z, then fg": Fault(_signal(signal.SIGTSTP, "group"), _signal(signal.SIGCONT, "group")),
    "SIGINT": Fault(_signal(signal.SIGINT, "group")),
    "SIGTERM": Fault(_signal(signal.SIGTERM, "loop")),
    "SIGHUP": Fault(_signal(signal.SIGHUP, "loop")),
    "terminal closed": Fault(Rig.close_terminal, needs="terminal"),
    "segmentation fault": Fault(_signal(signal.SIGSEGV, "loop")),
    "exception": Fault(_inference("exception")),
    "inference hangs": Fault(_inference("hang"), _inference("")),
    "interpreter hangs": Fault(_inference("hang in C")),
    "NaN": Fault(_inference("nan"), _inference("")),
    "watchdog killed": Fault(_signal(signal.SIGKILL, "watchdog")),
    "watchdog frozen": Fault(_signal(signal.SIGSTOP, "watchdog")),
    "watchdog terminated": Fault(_signal(signal.SIGTERM, "watchdog")),
    "both terminated": Fault(_signal(signal.SIGTERM, "loop", "watchdog")),
    "hang, and watchdog killed": Fault(_hang_and_kill_the_watchdog, _inference("")),
    "both frozen": Fault(
        _signal(signal.SIGSTOP, "loop", "watchdog"),
        _signal(signal.SIGCONT, "watchdog", "loop"),
        blinding=True,
    ),
    "camera unplugged": Fault(_signal(signal.SIGKILL, "gst-launch"), needs="live camera"),
    "camera frozen": Fault(
        _signal(signal.SIGSTOP, "gst-launch"), _signal(signal.SIGCONT, "gst-launch"), needs="live camera"
    ),
    "link cut": Fault(lambda rig: rig.device.unplug(), lambda rig: rig.device.plug_in(), blinding=True),
    "replies cease": Fault(
        lambda rig: setattr(rig.device, "mute", True),
        lambda rig: setattr(rig.device, "mute", False),
        "replies",
    ),
}


def deal(rig, fault, timeout_s, after_s):
    """Strike a moving car and mend it. Return the seconds it took to stop, and whether it stayed stopped."""
    struck_s = time.monotonic()
    assert rig.device.moving, rig.said
    fault.strike(rig)
    if fault.blinding:
        time.sleep(timeout_s + 0.1)
        struck_s = time.monotonic()
        fault.mend(rig)
    rig.wait_for(lambda: not rig.device.moving)
    stopped_s = rig.device.stopped_at()
    if fault.mend and not fault.blinding:
        fault.mend(rig)
    time.sleep(after_s)
    return stopped_s - struck_s, not rig.device.moved_since(stopped_s)
