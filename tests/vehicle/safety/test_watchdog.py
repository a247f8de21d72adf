import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
from emulators import CARS, other_program, wait_until

from lapproof.vehicle.actuators import keepalive
from lapproof.vehicle.actuators.link import stop_directly
from lapproof.vehicle.car.settings import load_car
from lapproof.vehicle.safety.signals import stopping_on_signals
from lapproof.vehicle.safety.watchdog import Watchdog

NEVER_S = 300  # a timeout so long that any stop seen here has another cause


@pytest.fixture
def start(tmp_path):
    def start(preset, timeout_s=NEVER_S):
        device = CARS[preset](tmp_path)
        car = load_car(preset).changed({"actuator.port": str(device.port), "actuator.settle_s": 0}, "test")
        return device, Watchdog(car, timeout_s)

    return start


def drive(watchdog, device, arming):
    def moves():
        watchdog.drive(arming, 0.0, 0.2)
        return device.moving

    wait_until(moves)


def watchdog_pid():
    children = [
        pid for tasks in Path("/proc/self/task").glob("*/children") for pid in tasks.read_text().split()
    ]
    [pid] = [int(pid) for pid in children if "watchdog_process" in Path(f"/proc/{pid}/cmdline").read_text()]
    return pid


def test_a_signal_stops_the_car_with_no_help_from_the_loop(start):
    device, watchdog = start("f1tenth")
    with device, watchdog, stopping_on_signals(watchdog) as seen:
        assert os.getpgid(watchdog_pid()) != os.getpgrp()
        for arming, number in enumerate((signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCONT), 1):
            drive(watchdog, device, arming)
            signal.raise_signal(number)
            wait_until(lambda arming=arming: watchdog.status.ended == arming and not device.moving)
            assert signal.strsignal(number) in watchdog.status.cause
    assert (seen.ending, seen.paused) == ("SIGHUP", True)


def test_a_killed_watchdog_is_replaced_by_one_that_waits_for_a_new_arming(start):
    device, watchdog = start("f1tenth", 1.0)
    with device, watchdog:
        drive(watchdog, device, 1)
        os.kill(watchdog_pid(), signal.SIGKILL)
        wait_until(lambda: "died" in (watchdog.status.problem or ""))
        wait_until(lambda: watchdog.status.problem is None)
        stopped_s = device.stopped_at()
        watchdog.drive(1, 0.0, 0.2)
        time.sleep(0.2)
        assert not device.moved_since(stopped_s)
        drive(watchdog, device, 2)


def test_a_link_that_returns_after_the_drive_has_ended_still_gets_neutral(start, monkeypatch):
    monkeypatch.setattr("lapproof.vehicle.safety.watchdog.CLOSE_S", 1)
    device, watchdog = start("maestro")
    with device:
        with watchdog:
            drive(watchdog, device, 1)
            device.unplug()
            wait_until(lambda: watchdog.status.problem)
        assert device.moving
        device.received = b""
        device.plug_in()
        wait_until(lambda: not device.moving)
        assert device.received.startswith(bytes.fromhex("8401702E"))
        wait_until(lambda: not watchdog._guard.is_alive())


def test_an_mm1_is_sent_no_more_than_forty_lines_a_second(start):
    device, watchdog = start("donkeycar-mm1")
    with device:
        with watchdog:
            start_s = time.monotonic()
            for _ in range(300):
                watchdog.drive(1, 0.0, 0.2)
                time.sleep(0.002)
            sending_s = time.monotonic() - start_s
        wait_until(lambda: not device.moving)
        assert 0 < sum(outputs.moving for outputs in device.history) <= 2 + 40 * sending_s


def keepalives(device):
    found = []
    for command in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += (
                [command]
                if f'"{device.port}"' in (text := command.read_text()) and "keepalive" in text
                else []
            )
    return found


def test_an_mm1_left_with_a_held_trigger_is_kept_at_neutral_until_that_is_released(start):
    device, watchdog = start("donkeycar-mm1")
    with device:
        with watchdog:
            device.receiver = (1500, 1900)
            wait_until(lambda: watchdog.status.hazard)
            device.receiver = None  # the board holds the last value
        for _ in range(2):
            device.received = b""
            wait_until(lambda: b"1500, 1500\r" in device.received)
            time.sleep(0.5)
        with Watchdog(watchdog._wiring, NEVER_S) as again:  # the next drive can have the port
            assert again.status.hazard
        assert keepalives(device)
        device.receiver = (1500, 1500)
        wait_until(lambda: not keepalives(device))
        assert not device.moved_since(0)


def test_one_keepalive_is_left_and_it_pauses_for_another_program(start):
    device, watchdog = start("donkeycar-mm1")
    with device:
        device.receiver = (1500, 1900)
        pids = wait_until(
            lambda: [pid for _ in range(3) if (pid := stop_directly(watchdog._wiring).keepalive)]
        )
        wait_until(lambda: [int(each.parent.name) for each in keepalives(device)] == pids[-1:])
        device.received = b""
        wait_until(lambda: device.received and not device.exclusive)  # it has just had its turn
        with other_program(device):
            time.sleep(keepalive.PERIOD_S)  # for a turn that had begun
            device.received = b""
            time.sleep(1.5 * keepalive.PERIOD_S)
            assert device.received == b""
        wait_until(lambda: b"1500, 1500\r" in device.received)
        device.receiver = (1500, 1500)
        wait_until(lambda: not keepalives(device))


def test_a_keepalive_ends_once_the_board_has_long_been_silent(start, monkeypatch):
    monkeypatch.setattr(keepalive, "SILENCE_S", 1.0)
    monkeypatch.setattr(keepalive, "PERIOD_S", 0.05)
    device, watchdog = start("donkeycar-mm1")
    with device:
        device.mute = True
        thread = threading.Thread(
            target=keepalive.main, args=(watchdog._wiring.model_dump_json(),), daemon=True
        )
        thread.start()
        thread.join(30)
        assert (thread.is_alive(), b"1500, 1500\r" in device.received) == (False, True)


def test_the_emulated_mm1_sets_off_on_a_held_trigger_when_left_alone(tmp_path):
    with CARS["donkeycar-mm1"](tmp_path) as device:
        device.receiver, device.fall_back_s = (1500, 1900), 0.2
        wait_until(lambda: (device.throttle or 0) >= 1899)
        device.receiver = None
        port = os.open(device.port, os.O_WRONLY | os.O_NOCTTY)
        os.write(port, b"1500, 1500\r")
        os.close(port)
        wait_until(
            lambda: [outputs.throttle for outputs in device.history[-2:]] in ([1500, 1899], [1500, 1900])
        )
