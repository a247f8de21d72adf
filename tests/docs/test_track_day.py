"""The guide's commands, as it shows them, on an emulated F1TENTH whose camera plays simulator drives."""

import os
import struct
import subprocess
import sys
import time
from pathlib import Path

from emulators import VescEmulator, wait_until
from manual import shell_lines
from simulated_drives import PERIOD_S, save_drive

from lapproof.monitor.log.summary import summarise
from lapproof.vehicle.car.settings import load_car
from lapproof.vehicle.model.folder import load_model

START, RB, STEERING, THROTTLE = (1, 7), (1, 5), (2, 3), (2, 1)  # each a kind of event, and its number
CALIBRATION = "yes\nl\n\n\n\nf\n\n\n\n"


class TrackDay:
    def __init__(self, folder, car):
        self.folder, self.car, self.said = folder, car, {}
        self.steering = save_drive(folder / "daylight", 240)
        save_drive(folder / "dusk", 90, seed=1, dusk_from=70)
        (folder / "camera").symlink_to("daylight")
        os.mkfifo(folder / "js0")
        self.pad = os.open(folder / "js0", os.O_RDWR)
        patient = load_car("f1tenth").changed({"safety.timeout_s": 1}, "test")  # the machine may be busy
        (folder / "preset.toml").write_text(patient.as_toml())
        self.names = {"CAR": "preset.toml", "PORT": str(car.port), "CAMERA": "camera", "GAMEPAD": "js0"}

    def run(self, line):
        if not line.startswith("lapproof "):  # the reader's own names
            assert {word.partition("=")[0] for word in line.split()} <= self.names.keys()
            return
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        errors = self.folder / "errors"
        with errors.open("w") as file:
            process = subprocess.Popen(
                ["bash", "-uc", f"exec {line}"],
                cwd=self.folder,
                env=os.environ | self.names | {"PATH": path},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
            )
        try:
            if line.startswith("lapproof drive"):
                wait_until(lambda: "DISARMED" in errors.read_text() or process.poll() is not None, 120)
                self.drive(process)
            self.said[line] = process.communicate(CALIBRATION, 600)[0]
        finally:
            process.kill()
        assert process.returncode == 0, (line, self.said[line], errors.read_text())
        self.look_around()

    def drive(self, process):
        """Arm, hold on and steer along the lane, until the camera's recording ends."""
        started_s = time.monotonic()
        self.press((THROTTLE, -32767), (RB, 1))
        while process.poll() is None and (frame := int((time.monotonic() - started_s) / PERIOD_S)) < 2400:
            self.press((STEERING, round(32767 * self.steering[min(frame + 1, len(self.steering) - 1)])))
            if not self.car.moved_since(started_s):
                self.press((START, 1), (START, 0))
            time.sleep(PERIOD_S / 2)
        assert self.car.moved_since(started_s)
        assert not self.car.moving

    def press(self, *changes):
        os.write(self.pad, b"".join(struct.pack("IhBB", 0, value, *what) for what, value in changes))

    def look_around(self):
        if (self.folder / "m1").exists():  # by now it is evening
            (self.folder / "camera").unlink()
            (self.folder / "camera").symlink_to("dusk")
        if (self.folder / "run1").exists():
            self.names["INCIDENT"] = summarise(self.folder / "run1").incidents[-1].id


def test_the_guide_leads_from_doctor_to_a_second_proof(tmp_path):
    with VescEmulator(tmp_path) as car:
        day = TrackDay(tmp_path, car)
        for line in shell_lines("docs/track-day.md"):
            day.run(line)
    before, after = summarise(tmp_path / "run1"), summarise(tmp_path / "run2")
    assert (before.complete, after.complete) == (True, True)
    assert "early" in before.incidents[-1].causes
    assert day.names["INCIDENT"] in day.said["lapproof verify m1 --logs run1 --out m2"]
    assert day.names["INCIDENT"] in (tmp_path / "run1.html").read_text()
    assert len(after.flagged) < len(before.flagged)
    first, last = load_model(tmp_path / "m1"), load_model(tmp_path / "m3")
    assert (first.proof_problem(), last.proof_problem()) == (None, None)
    assert first.subject_digest != last.subject_digest
