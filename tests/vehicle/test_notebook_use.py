"""`Pilot` and `Recorder` as a notebook treats them."""

import gc
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import pytest
from emulators import wait_until
from released import STORED_0_1
from tiny_model import FEATURES, grey, tiny_model

from lapproof.errors import InputError
from lapproof.monitor.bounds import Bounds
from lapproof.monitor.box import Box
from lapproof.monitor.log.disk import Disk
from lapproof.monitor.log.reader import Log
from lapproof.monitor.log.summary import summarise
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.recorder import LogSettings, Recorder

BLUE = np.full((32, 32, 3), (204, 128, 51), np.uint8)
RED = BLUE[..., ::-1]
FIFTY_FRAMES = f"""
import numpy, lapproof
pilot = lapproof.Pilot.load({str(STORED_0_1 / "model")!r})
log = lapproof.Recorder(pilot, "log")
for level in range(50):
    log.frame(pilot.step(numpy.full((24, 32, 3), level, "u1")))
"""


def pilot_of_blue_scenes():
    early = Box(np.array([0.7, 0.4, 0.1]), np.array([0.9, 0.6, 0.3]))
    return Pilot(tiny_model(bounds=Bounds(Box(np.zeros(FEATURES), np.ones(FEATURES)), early)))


@pytest.mark.parametrize(
    ("image", "colours"),
    [
        (BLUE, None),
        (RED, "rgb"),
        (RED[::-1].transpose(1, 0, 2), "rgb"),  # as pygame gives it
        (PIL.Image.fromarray(RED), None),
        (PIL.Image.fromarray(RED).convert("RGBA"), None),
        (PIL.Image.fromarray(RED).convert("YCbCr"), None),
        (PIL.Image.fromarray(BLUE), "bgr"),  # as JetRacer makes it
    ],
)
def test_each_form_of_one_picture_gives_the_same_activations(image, colours):
    step = pilot_of_blue_scenes().step(image, colours=colours)
    assert (step.taps.early, step.flagged) == (pytest.approx([0.8, 0.5, 0.2], abs=0.01), False)


@pytest.mark.parametrize("image", [grey(51)[..., 0], grey(51)[..., :1], PIL.Image.new("L", (9, 7), 51)])
def test_grey_is_taken_only_when_declared(image):
    assert Pilot(tiny_model()).step(image, colours="grey").taps.early == pytest.approx(0.2)
    with pytest.raises(InputError, match="colours='grey'"):
        Pilot(tiny_model()).step(image)


@pytest.mark.parametrize(
    ("image", "colours", "message"),
    [
        (None, None, "is None.*stop the car"),
        (grey() / 255, None, "float64.*its own resizing and scaling"),
        (b"a JPEG", None, "type bytes"),
        (np.zeros((8, 8, 4), "u1"), None, "drop the fourth"),
        (np.zeros((3, 8, 8), "u1"), None, r"\(height, width, 3\)"),
        (np.zeros((0, 4, 3), "u1"), None, r"shape \(0, 4, 3\)"),
        (grey(), "RGB", "Give 'bgr', 'rgb'"),
    ],
)
def test_what_is_no_frame_is_refused(image, colours, message):
    with pytest.raises(InputError, match=message):
        Pilot(tiny_model()).step(image, colours=colours)


@pytest.mark.parametrize(
    ("images", "colours", "count"),
    [
        ([RED] * 70, None, 1),
        ([grey(0)] * 5 + [RED] * 20, None, 1),
        ([grey(0)] * 70, None, 0),
        ([BLUE] + [RED] * 70, None, 0),
        ([RED] * 5, "bgr", 0),
    ],
)
def test_swapped_colours_are_named_once_and_never_mended(images, colours, count):
    pilot = pilot_of_blue_scenes()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        steps = [pilot.step(image, colours=colours) for image in images]
    assert [(w.filename, "colours='rgb'" in str(w.message)) for w in caught] == [(__file__, True)] * count
    assert steps[-1].flagged


def test_threads_share_a_pilot_and_a_log(tmp_path):
    pilot = Pilot(tiny_model(size=128))
    with Recorder(pilot, tmp_path / "log") as log, ThreadPoolExecutor(4) as threads:
        levels = list(range(250)) * 4
        steps = list(threads.map(lambda level: log.frame(pilot.step(grey(level, 128))), levels))
    assert [round(255 * step.taps.features.mean()) for step in steps] == levels
    assert [frame.number for frame in Log(log.folder).frames()] == list(range(1000))


def test_a_cell_that_is_run_again_gets_a_new_log_and_the_old_one_is_closed(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    pilot = Pilot(tiny_model())
    for frames in (3, 5):
        log = Recorder.next_in(pilot, "~/logs")
        for _ in range(frames):
            log.frame(pilot.step(grey()))
    log.close()
    gc.collect()
    for closing in [thread for thread in threading.enumerate() if thread.name == "lapproof-close"]:
        closing.join()
    logs = [summarise(tmp_path / "logs" / name) for name in ("drive-0001", "drive-0002")]
    assert [(each.frames, each.complete) for each in logs] == [(3, True), (5, True)]


def test_a_log_follows_no_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pilot = Pilot(tiny_model())
    with Recorder(pilot, "log") as log:
        monkeypatch.chdir("log")
        log.frame(pilot.step(grey()))
    summary = summarise(tmp_path / "log")
    assert (summary.frames, summary.complete) == (1, True)


def test_telemetry_is_logged_as_it_was_at_the_call(tmp_path):
    pilot, telemetry = Pilot(tiny_model()), {"imu": np.zeros(2), "wheels": {"rpm": [0]}}
    with Recorder(pilot, tmp_path / "log") as log:
        for n in range(20):
            telemetry["lap"] = telemetry["imu"][0] = telemetry["wheels"]["rpm"][0] = n
            log.frame(pilot.step(grey()), telemetry=telemetry)
    logged = [frame.telemetry for frame in Log(log.folder).frames()]
    assert logged == [
        {"imu": np.array([n, 0], "<f4").tobytes(), "wheels": {"rpm": [n]}, "lap": n} for n in range(20)
    ]


def test_a_log_that_drops_images_says_so_once_and_is_incomplete(tmp_path, monkeypatch):
    monkeypatch.setattr(Disk, "free_bytes", lambda _: 250 << 20)
    pilot = Pilot(tiny_model())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with Recorder(pilot, tmp_path / "log", LogSettings(record="all")) as log:
            wait_until(lambda: log.frame(pilot.step(grey())) and caught)
            log.frame(pilot.step(grey()))
    assert [(w.filename, "dropping images" in str(w.message)) for w in caught] == [(__file__, True)]
    assert (summarise(log.folder).images, summarise(log.folder).complete) == (0, False)


def test_a_closed_log_warns_a_camera_that_goes_on_calling(tmp_path):
    pilot = Pilot(tiny_model())
    log = Recorder(pilot, tmp_path / "log")
    log.close(complete=False)
    log.close()
    with pytest.warns(UserWarning, match="is closed"):
        assert log.frame(pilot.step(grey())).waypoint == (112, 75)
    summary = summarise(log.folder)
    assert (summary.frames, summary.complete) == (0, False)


@pytest.mark.parametrize("ending", ["", "raise KeyboardInterrupt", "del log", "log.close(wait=False)"])
def test_a_log_that_is_not_waited_for_is_whole_once_python_has_exited(tmp_path, ending):
    subprocess.run([sys.executable, "-c", FIFTY_FRAMES + ending], cwd=tmp_path, capture_output=True)
    summary = summarise(tmp_path / "log")
    assert (summary.frames, summary.complete) == (50, True)


def test_the_log_of_a_killed_kernel_has_its_frames(tmp_path):
    command = [sys.executable, "-c", FIFTY_FRAMES + "print(flush=True); input()"]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as kernel:
        kernel.stdout.readline()
        deadline = time.monotonic() + 60
        while summarise(tmp_path / "log").frames < 50 and time.monotonic() < deadline:
            time.sleep(0.05)
        kernel.send_signal(signal.SIGKILL)
    summary = summarise(tmp_path / "log")
    assert (summary.frames, summary.complete) == (50, False)
