"""The parts in the real donkeycar package's loop, between its own DriveMode and its own ESC driver."""

import contextlib
import itertools
import math
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from donkey_rig import (
    INPUTS,
    NEUTRAL,
    SAFETY,
    TICK_S,
    Car,
    Part,
    closed,
    fresh,
    import_donkeycar,
    new,
    set_off,
)
from emulators import wait_until
from manual import blocks
from tiny_drives import proved_model
from tiny_model import grey, spotted, tiny_model

from lapproof import offline_verify
from lapproof.errors import InputError
from lapproof.monitor.log.disk import Disk
from lapproof.monitor.log.reader import Log
from lapproof.monitor.log.summary import summarise
from lapproof.offline_verify.continuous.demo import TRACK
from lapproof.offline_verify.continuous.verify import verify_model
from lapproof.vehicle.donkeycar import DonkeyMonitor, DonkeyPilot
from lapproof.vehicle.model.folder import load_model, save_model
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.recorder import LogSettings
from lapproof.vehicle.recordings import open_recording
from lapproof.vehicle.simulator import Simulation

DEMO_MODEL = Path(offline_verify.__file__).parent / "continuous" / "demo_model"


@pytest.fixture(scope="module", autouse=True)
def _donkeycar():
    import_donkeycar()


@pytest.fixture(scope="module")
def model():
    return proved_model()


@pytest.fixture
def car(model, tmp_path):
    return Car().piloted(model, tmp_path)


def test_a_person_drives_until_the_mode_changes_and_then_the_model_does(car):
    right_is_redder = grey()
    right_is_redder[:, 16:, 0] = 166  # red comes first
    throttles = car.run([*set_off(), (new(right_is_redder), "local"), *fresh(1, "user")])
    assert car.sent[:3] == [(0.25, 0.9)] * 3 == [car.sent[-1]] * 3
    assert (throttles[3], throttles[11], throttles[21]) == pytest.approx((0.2, 0.25, 0.3))
    assert car.sent[-2] == pytest.approx((0.75 * 2 * 0.15 / 3, 0.3), abs=0.005)
    summary, frames = car.summary(), list(Log(car.part.log.folder).frames())
    assert (summary.frames, summary.complete, summary.incidents) == (23, True, [])
    assert [(e.kind, e.detail) for e in summary.events] == [("armed", ""), ("stop", "the operator took over")]
    assert frames[-2].early == pytest.approx([0.5, 0.5, 0.575], abs=0.01)  # blue comes first
    assert [(f.mode, f.manual_steering) for f in frames[1:3]] == [("manual", 0.25), ("driving", None)]


def test_a_frame_that_comes_twice_is_no_alarm_and_is_logged_once(car):
    twice = [tick for image, mode in fresh(30) for tick in [(image, mode), (image.copy(), mode)]]
    assert set(car.run(set_off() + twice)[22:]) == {0.3}
    assert (car.summary().frames, car.summary().incidents) == (21 + 30, [])


def test_a_camera_that_refills_one_array_is_not_frozen(car):
    def refilled(buffer):
        for image, mode in fresh(2, "user") + fresh(30):
            buffer[:] = image
            yield buffer, mode

    assert car.run(refilled(grey()), 32)[-1] == 0.3


@pytest.mark.parametrize(
    ("failure", "moving", "cause"),
    [
        ([(new(), "local")] * 40, 3, "silent or frozen"),
        (fresh(32) * 3, 34, "silent or frozen"),
        ([(None, "local")] * 40, 2, "silent or frozen"),
        ([(grey() / 255, "local")], 0, "float64"),
        (fresh(40, image=grey(0)), 4, "the picture is blank"),
        (fresh(40, image=spotted()), 32, "lasted 2 s"),
        (fresh(1, None), 0, "no driving mode"),
    ],
    ids=["frozen", "ring of buffers", "dead", "no frame", "covered", "outside the domain", "no mode"],
)
def test_a_stop_comes_in_time_and_lasts_until_a_person_arms_again(car, caplog, failure, moving, cause):
    throttles = car.run(
        set_off() + failure + fresh(50) + fresh(1, "local_angle") + fresh(1, "user") + fresh(1)
    )
    assert min(throttles[3 : 22 + moving]) >= 0.2
    assert set(throttles[22 + moving : -2]) == {0}
    assert throttles[-2:] == [0.9, 0.2]
    assert [cause in event.detail for event in car.summary().events] == [False, True, False, False]
    assert [cause in line for line in caplog.messages if "To arm" in line] == [True]


@pytest.mark.parametrize("step", ["gives NaN", "raises", "hangs"])
def test_a_failing_network_stops_the_car_at_once_and_the_loop_goes_on(car, step):
    real = Pilot.step

    def failing(pilot, *arguments, **options):
        if len(car.sent) == 22:
            if step == "raises":
                raise RuntimeError("the GPU is lost")
            if step == "gives NaN":
                return real(Pilot(tiny_model(gain=math.nan)), *arguments, **options)
            car.now_s += 1
        return real(pilot, *arguments, **options)

    with mock.patch.object(Pilot, "step", failing):
        assert car.run(set_off() + fresh(5))[21:] == [0.3, 0, 0, 0, 0, 0]
    assert [event.kind for event in car.summary().events] == ["armed", "fault"]


def test_a_loop_that_stood_still_does_not_carry_on(car):
    def suspended():
        yield from set_off()
        car.now_s += 5
        yield from fresh(3)

    assert car.run(suspended(), 25)[21:] == [0.3, 0, 0, 0]


def test_what_another_pilot_left_in_memory_never_overrules_a_stop(model, tmp_path):
    car = Car()
    car.vehicle.mem["pilot/angle", "pilot/throttle"] = 1.0, 0.5
    car.piloted(model, tmp_path).run(set_off() + [(None, "local")] * 3)
    assert (car.sent[21], car.sent[-1]) == (pytest.approx((0, 0.3), abs=0.01), (0, 0))


@pytest.mark.parametrize("mode", ["user", "local_angle"])
def test_its_own_throttle_left_in_memory_is_not_taken_for_a_persons(model, tmp_path, mode):
    car = Car()
    car.vehicle.parts.pop()  # DriveMode, so that no other part writes 'throttle'
    assert car.piloted(model, tmp_path).run(set_off() + fresh(3, mode))[21:] == [0.3, 0, 0, 0]


def test_a_persons_throttle_is_capped_slowed_and_cut_while_the_model_steers(car):
    script = fresh(2, "user") + fresh(1, "local_angle") + fresh(6, "local_angle", grey(0))
    assert car.run(script)[2:] == [0.4, 0.2, 0.2, 0.2, 0.2, 0, 0]


@pytest.mark.parametrize(
    ("arm", "script", "moves"),
    [
        (False, fresh(9), False),
        (True, [(None, "local")] * 99 + fresh(9), True),
        (True, [(new(), "local")] * 9, False),
        (False, [(None, "user"), *[(None, "local")] * 9, *fresh(9)], True),
        (False, [(None, "user"), *[(None, "local")] * 99, *fresh(9)], False),
    ],
    ids=["starts in local", "told to arm", "frozen from the start", "camera is late", "camera is too late"],
)
def test_the_car_does_not_set_off_by_itself(model, tmp_path, arm, script, moves):
    assert any(Car().piloted(model, tmp_path, arm=arm).run(script)[1:]) == moves


def test_an_unproved_model_is_refused_and_each_run_has_its_own_log(tmp_path):
    with pytest.raises(InputError, match="not proved, since it has no proof"):
        Car().piloted(tiny_model(), tmp_path)
    for _ in range(2):
        car = Car().piloted(tiny_model(), tmp_path, allow_unproved=True)
        assert car.run(set_off())[-1] == 0.3
    assert sorted(log.name for log in tmp_path.iterdir()) == ["drive-0001", "drive-0002"]
    assert car.summary().header["proof_problem"] == "it has no proof"


def test_misspelt_colours_are_refused_before_a_drive_that_would_log_nothing(model, tmp_path):
    for part, safety in ((DonkeyMonitor, ()), (DonkeyPilot, (SAFETY,))):
        with pytest.raises(InputError, match="Give 'bgr', 'rgb'"):
            part(Pilot(model), tmp_path, *safety, colours="RGB")
    assert not list(tmp_path.iterdir())


def test_shutdown_has_no_wait_in_which_a_second_ctrl_c_would_skip_the_esc(car):
    def interrupted(thread, timeout=None, join=threading.Thread.join):
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        join(thread, timeout)

    with mock.patch.object(threading.Thread, "join", interrupted), contextlib.suppress(KeyboardInterrupt):
        car.run(set_off())
    assert (len(car.pulses), car.pulses[-1], car.summary().complete) == (23, NEUTRAL, True)


def test_a_disk_that_hangs_does_not_keep_the_esc_from_neutral(car):
    release, close = threading.Event(), car.part.log.writer.close
    car.part.log.writer.close = lambda complete: (release.wait(60), close(complete))
    car.run(set_off())
    assert (car.pulses[-1], summarise(car.part.log.folder).complete) == (NEUTRAL, False)
    release.set()
    assert car.summary().complete


def test_the_monitor_changes_no_command_and_survives_any_frame(tmp_path):
    car, flags = Car(), []
    car.vehicle.mem["pilot/angle", "pilot/throttle"] = np.float32(-0.5), np.float32(0.25)
    car.part = DonkeyMonitor(Pilot(tiny_model()), tmp_path, clock=lambda: car.now_s)
    car.vehicle.add(car.part, inputs=INPUTS, outputs=["pilot/flagged"])
    car.vehicle.add(Part(flags.append), inputs=["pilot/flagged"])
    odd = [*fresh(1, image=grey(0)), ("no frame", "local"), *fresh(1), *[(None, "local")] * 8]
    car.run([(None, "user"), *fresh(2, "user"), *odd])
    assert car.sent == [(0.25, 0.9)] * 3 + [(-0.5, 0.5)] * 11
    assert flags == [True, True, False, True, True, *[False] * 8, True]
    summary = car.summary()
    assert (summary.flagged, summary.complete, [e.kind for e in summary.events]) == ([2], True, ["fault"] * 2)
    assert [frame.steering for frame in Log(car.part.log.folder).frames()] == [0.25, 0.25, -0.5, -0.5]


def test_a_person_who_takes_over_is_logged_by_either_part(model, tmp_path):
    car = Car().piloted(model, tmp_path)
    monitor = DonkeyMonitor(Pilot(model), tmp_path, clock=lambda: car.now_s)
    car.vehicle.add(monitor, inputs=INPUTS, outputs=["pilot/flagged"])
    car.run(set_off() + fresh(2, "local_angle") + fresh(2, "user"))
    assert [event.detail for event in car.summary().events if event.kind == "stop"] == [
        "the operator took over the throttle",
        "the operator took over",
    ]
    assert [(e.kind, e.detail) for e in closed(monitor.log.folder).events] == [
        ("stop", "the operator took over")
    ]


def test_the_console_hears_of_a_log_that_drops_images(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Disk, "free_bytes", lambda _: 250 << 20)
    part = DonkeyMonitor(Pilot(model), tmp_path, log_settings=LogSettings(record="all"))
    wait_until(lambda: part.run(new(), "user", 0, 0) is not None and "dropping images" in caplog.text)
    part.shutdown()
    assert not closed(part.log.folder).complete


def test_a_threaded_camera_that_dies_stops_the_car_in_real_time(model, tmp_path):
    from donkeycar import Vehicle
    from donkeycar.parts.camera import MockCamera

    class Camera(MockCamera):
        def update(self):
            while len(throttles) < 100:
                self.frame = new()
                time.sleep(0.03)

    def watch(throttle):
        throttles.append(throttle)
        vehicle.on = len(throttles) < 100 or throttle > 0

    vehicle, throttles = Vehicle(), []
    vehicle.mem["user/mode"] = "local"
    part = DonkeyPilot(Pilot(model), tmp_path, SAFETY.model_copy(update={"timeout_s": 1.0}), arm=True)
    vehicle.add(Camera(image=new()), outputs=INPUTS[:1], threaded=True)
    vehicle.add(part, inputs=INPUTS, outputs=INPUTS[2:])
    vehicle.add(Part(watch), inputs=["throttle"])
    vehicle.start(rate_hz=100, max_loop_count=3000)
    assert (throttles[99] > 0, throttles[-1]) == (True, 0)
    summary = closed(part.log.folder)
    assert (summary.flagged, [event.kind for event in summary.events]) == ([], ["armed", "fault"])


def test_it_keeps_the_simulated_car_in_its_lane_and_the_commands_read_its_log(cli, tmp_path):
    simulation, car, in_lane = Simulation(TRACK), Car(), []

    def world():
        for tick in itertools.count():
            yield simulation.frame()[..., ::-1], "user" if tick < 2 else "local"
            simulation.step(*car.sent[-1])
            in_lane.append(simulation.in_lane)

    assert verify_model(DEMO_MODEL, out=(model := tmp_path / "m1")).proved
    assert min(car.piloted(load_model(model), tmp_path).run(world(), 300)) >= 0.2
    assert all(in_lane)
    assert max(abs(steering) for steering, _ in car.sent[2:]) > 0.15  # there were curves
    assert car.summary().frames == cli("inspect", log := car.part.log.folder, "--json").data["frames"] == 300
    assert cli("verify", model, "--logs", log, "--json").data["verdict"] == "proved"
    assert cli("report", log, "--out", tmp_path / "report.html").returncode == 0


def test_a_real_tub_as_donkeycar_decodes_it_gives_the_activations_of_a_replay(real_data, model, tmp_path):
    from donkeycar.utils import load_image_sized

    tub = real_data / "drives" / "donkey-day1-crash"
    files = sorted((tub / "images").glob("*.jpg"), key=lambda file: int(file.name.partition("_")[0]))[:100]
    car = Car().piloted(model, tmp_path, SAFETY.model_copy(update={"on_incident": "log"}), arm=True)
    assert min(car.run([(load_image_sized(str(file), 160, 120, 3), "local") for file in files])[1:]) >= 0.2
    assert car.summary().frames == 99  # the real loop recorded one frame twice
    pilot = Pilot(model)
    replayed = [pilot.step(frame.image).taps.features for frame in itertools.islice(open_recording(tub), 100)]
    for logged in Log(car.part.log.folder).frames():
        assert logged.features == pytest.approx(replayed[round(logged.time_ns / 1e9 / TICK_S) - 1], abs=0.002)


@pytest.mark.parametrize(("example", "throttle"), [(0, 0.15), (1, 0.0)])
def test_the_lines_for_manage_py_work(model, tmp_path, monkeypatch, example, throttle):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setitem(DonkeyPilot.__init__.__kwdefaults__, "clock", lambda: car.now_s)
    save_model(model, tmp_path / "mycar" / "m1")
    car = Car()
    exec(blocks("docs/donkeycar.md", "python")[example], {"V": car.vehicle})
    assert car.run(fresh(2, "user") + fresh(1)) == [0.9, 0.9, throttle]
    assert closed(tmp_path / "mycar" / "logs" / "drive-0001").frames == 3


@pytest.mark.parametrize("read_before_the_hang", [False, True])
def test_a_switch_of_mode_during_a_hang_does_not_arm(car, caplog, read_before_the_hang):
    def script():
        yield from fresh(3, "user")
        car.now_s += 8
        yield from fresh(int(read_before_the_hang), "user") + fresh(10) + fresh(1, "user") + fresh(1)

    assert car.run(script(), 15 + read_before_the_hang)[-12:] == [0] * 10 + [0.9, 0.2]
    assert "the request to arm was made while the loop stood still" in caplog.text
