"""`Guard` in a user's own loop, on real time."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from default_signals import default_signals
from donkey_rig import new
from emulators import wait_until
from tiny_drives import proved_model
from tiny_model import grey, tiny_model

from lapproof.errors import InputError
from lapproof.monitor.log.summary import summarise
from lapproof.vehicle.guard import Guard
from lapproof.vehicle.model.folder import save_model
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.safety import controller
from lapproof.vehicle.safety.supervisor import SafetySettings

SAFETY = SafetySettings(throttle=0.3, slow_throttle=0.2, max_throttle=0.4, timeout_s=1)


class Motor:
    throttle, before = None, staticmethod(lambda throttle: None)

    def send(self, steering, throttle):
        self.before(throttle)
        self.throttle = throttle


@pytest.fixture(scope="module")
def model():
    return proved_model()


@pytest.fixture
def motor():
    return Motor()


@pytest.fixture
def guard(model, motor, tmp_path):
    """Of a car that is driving."""
    with Guard(Pilot(model), tmp_path, SAFETY, motor.send) as guard:
        assert [guard.step(new()) and motor.throttle for _ in range(3)] == [0, 0, 0]
        guard.arm()
        guard.step(new())
        assert (motor.throttle, guard.mode) == (0.2, "driving")
        yield guard


def events(guard):
    guard.close()
    return [(event.kind, event.detail) for event in summarise(guard.log.folder).events]


def test_a_camera_that_hangs_stops_the_car_until_it_is_armed_again(guard, motor):
    assert "stood still" in guard.wait()
    wait_until(lambda: motor.throttle == 0)
    assert [guard.step(new()) and motor.throttle for _ in range(3)] == [0, 0, 0]
    guard.arm()
    guard.step(new())
    assert motor.throttle == 0.2
    assert [kind for kind, _ in events(guard)] == ["armed", "fault", "armed", "stop"]
    assert motor.throttle == 0


def test_a_camera_that_repeats_its_picture_stops_the_car(guard, motor):
    frozen = new()
    wait_until(lambda: guard.step(frozen) and motor.throttle == 0)
    assert [kind for kind, _ in events(guard)][:2] == ["armed", "fault"]


def test_a_network_that_hangs_does_not_restart_the_car_when_it_returns(guard, motor, monkeypatch):
    real = Pilot.step
    monkeypatch.setattr(
        Pilot, "step", lambda *a, **k: wait_until(lambda: motor.throttle == 0) and real(*a, **k)
    )
    guard.step(new())
    assert (motor.throttle, guard.mode) == (0, "stopped")


def test_a_stop_overtakes_a_send_that_hangs_and_is_the_last_word(guard, motor):
    motor.before = lambda throttle: throttle and wait_until(lambda: motor.throttle == 0)
    guard.step(new())
    assert (motor.throttle, guard.mode) == (0, "stopped")


def test_a_stop_that_fails_is_sent_again(guard, motor):
    failures = iter([True] * 3)

    def loose_wire(throttle):
        if next(failures, False):
            raise OSError("Remote I/O error")

    motor.before = loose_wire
    guard.stop()
    wait_until(lambda: motor.throttle == 0)
    assert [kind for kind, _ in events(guard)] == ["armed", "stop", "fault"]


def test_what_is_no_frame_stops_the_car_at_once_and_is_raised(guard, motor):
    with pytest.raises(InputError, match="is None"):
        guard.step(None)
    assert (motor.throttle, events(guard)[1][0]) == (0, "fault")


def test_an_interrupt_while_waiting_stops_a_car_that_another_thread_drives(guard, motor):
    def camera():
        for number in range(10**6):
            if guard.step(new()) is None:
                return
            if number == 20:
                signal.raise_signal(signal.SIGINT)
            time.sleep(0.01)

    thread = threading.Thread(target=camera)
    with pytest.raises(KeyboardInterrupt):
        (thread.start(), guard.wait())
    assert motor.throttle == 0
    assert events(guard)[1] == ("stop", "the program was interrupted")
    thread.join()


def test_a_covered_lens_is_the_monitors_stop(guard, motor):
    wait_until(lambda: guard.step(new(grey(0))) and motor.throttle == 0)
    assert events(guard)[1] == ("stop", "a hazard lasted 0.2 s: the picture is blank")


def test_a_closed_guard_leaves_the_car_to_the_next(guard, motor):
    guard.close()
    motor.throttle = 0.5
    guard.stop()
    assert (guard.step(new()), motor.throttle) == (None, 0.5)
    with pytest.raises(InputError, match="closed"):
        guard.arm()


def test_a_request_to_arm_lapses_if_no_frame_comes(model, motor, tmp_path, monkeypatch):
    monkeypatch.setattr("lapproof.vehicle.guard.DEVICE_WAIT_S", 0.05)
    with Guard(Pilot(model), tmp_path, SAFETY, motor.send) as guard:
        guard.arm()
        assert "stood still" in guard.wait()
        assert [guard.step(new()) and motor.throttle for _ in range(3)] == [0, 0, 0]


def test_an_unproved_model_is_refused(motor, tmp_path):
    with pytest.raises(InputError, match="not proved.*allow_unproved=True"):  # noqa: RUF043
        Guard(Pilot(tiny_model()), tmp_path, SAFETY, motor.send)
    assert not list(tmp_path.iterdir())
    with Guard(Pilot(tiny_model()), tmp_path, SAFETY, motor.send, allow_unproved=True) as guard:
        assert summarise(guard.log.folder).header["allow_unproved"]


@pytest.mark.parametrize("call", ["stop", "close"])
@pytest.mark.parametrize("place", ["tick", "watchdog", "send"])
def test_a_signal_handler_stops_the_car_at_once_and_for_good_wherever_it_lands(
    guard, motor, monkeypatch, place, call
):
    seen, bus = [], threading.Lock()

    def handler():
        if not seen:
            seen.append("called")
            getattr(guard, call)()
            if place != "send":  # there the user's own lock keeps the stop back
                wait_until(lambda: motor.throttle == 0, 5)

    def locked_send(_):
        assert bus.acquire(timeout=30)
        handler()
        bus.release()

    if place == "tick":
        advance = controller.advance
        monkeypatch.setattr(controller, "advance", lambda *a: (advance(*a), handler())[0])
    elif place == "watchdog":
        feed = guard._watchdog.feed

        def interrupted_feed(timeout_s):
            with guard._watchdog._lock:
                handler()
            feed(timeout_s)

        monkeypatch.setattr(guard._watchdog, "feed", interrupted_feed)
    else:
        motor.before = locked_send
    guard.step(new())
    assert (seen, motor.throttle, guard.mode) == (["called"], 0, "stopped")
    assert (guard.step(new()) is None, motor.throttle) == (call == "close", 0)
    assert [kind for kind, _ in events(guard)] == ["armed", "stop"]


IN_C = "c, m = ctypes.CDLL(None), ctypes.create_string_buffer(64); [c.pthread_mutex_lock(m) for _ in 'ab']"
TERMINATED_IN_C = f"threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start(); {IN_C}"
WAKEUP_TAKEN = "w = os.pipe()[1]; os.set_blocking(w, False); signal.set_wakeup_fd(w); "
PROGRAM = """
import ctypes, multiprocessing, itertools, os, signal, threading, time, numpy, lapproof
safety = lapproof.SafetySettings(throttle=0.3, slow_throttle=0.2, max_throttle=0.4, timeout_s=1)
guard = lapproof.Guard(lapproof.Pilot.load("m"), "logs", safety, lambda _, t: os.write(1, b"%%f\\n" %% t))
def camera():
    for n in itertools.count():
        image = numpy.full((32, 32, 3), 128, "u1")
        image[0, 0, 0] = n %% 256
        if guard.step(image) and guard.mode == "stopped":
            return
        time.sleep(0.01)
threading.Thread(target=camera, daemon=%s).start()
guard.arm()
while guard.mode != "driving":
    time.sleep(0.01)
time.sleep(0.1)
%s
"""


@pytest.mark.parametrize(
    ("daemon", "ending", "code", "cause"),
    [
        (True, "", 0, "the program ended"),
        (False, "raise RuntimeError", 1, "the program ended"),
        (True, "signal.raise_signal(signal.SIGTERM); time.sleep(60)", -15, "the program got SIGTERM"),
        (True, TERMINATED_IN_C, -15, "the program got SIGTERM"),
        (
            True,
            f"{WAKEUP_TAKEN}signal.raise_signal(signal.SIGTERM); time.sleep(60)",
            -15,
            "the program got SIGTERM",
        ),
        (
            True,
            "signal.signal(15, lambda *_: 0); signal.raise_signal(15); time.sleep(0.5)",
            0,
            "the program ended",
        ),
        (
            True,
            "child = multiprocessing.get_context('fork').Process(target=time.sleep, args=(60,)); "
            "child.start(); child.terminate(); child.join(); time.sleep(0.5); assert child.exitcode == -15",
            0,
            "the program ended",
        ),
        (
            True,
            "[signal.raise_signal(signal.SIGHUP) for _ in 'ab']; time.sleep(60)",
            -1,
            "the program got SIGHUP",
        ),
    ],
)
def test_a_program_that_ends_with_no_clean_up_stops_the_car(model, tmp_path, daemon, ending, code, cause):
    save_model(model, tmp_path / "m")
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM % (daemon, ending)],
        cwd=tmp_path,
        capture_output=True,
        timeout=120,
        preexec_fn=default_signals,
    )
    throttles = list(map(float, done.stdout.split()))
    assert (done.returncode, max(throttles) >= 0.2, throttles[-1]) == (code, True, 0), done.stderr
    assert summarise(tmp_path / "logs" / "drive-0001").events[1].detail == cause


@pytest.mark.parametrize(
    "ending",
    [
        "guard.close(); assert signal.getsignal(15) == signal.SIG_DFL; assert signal.set_wakeup_fd(-1) == -1",
        f"{WAKEUP_TAKEN}t = threading.Thread(target=guard.close); t.start(); t.join()",
    ],
)
def test_a_closed_guard_leaves_signals_as_it_found_them(model, tmp_path, ending):
    save_model(model, tmp_path / "m")
    command = [sys.executable, "-c", PROGRAM % (True, f"{ending}; {TERMINATED_IN_C}")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=60, preexec_fn=default_signals)
    assert done.returncode == -signal.SIGTERM, done.stderr


def test_ctrl_z_stops_the_car_before_the_program_is_suspended_once(model, tmp_path):
    save_model(model, tmp_path / "m")
    ending = "signal.signal(signal.SIGCONT, lambda *_: (time.sleep(1), os._exit(7))); "
    ending += "signal.raise_signal(signal.SIGTSTP); [time.sleep(0.1) for _ in range(600)]"
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM % (True, ending)],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: (os.setpgrp(), default_signals()),
    ) as program:
        try:
            assert os.WIFSTOPPED(os.waitpid(program.pid, os.WUNTRACED)[1])
            throttles = list(map(float, program.stdout.read1(1 << 16).split()))
            program.send_signal(signal.SIGCONT)
            assert program.wait(60) == 7
        finally:
            program.kill()
    assert (max(throttles) >= 0.2, throttles[-1]) == (True, 0)
