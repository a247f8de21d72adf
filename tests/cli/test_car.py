import os
import shlex
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from car_rig import left_curve, save_proved_model, save_video
from emulators import Mm1Emulator, Pca9685Emulator, VescEmulator, other_program, vesc_frame, wait_until
from tiny_model import tiny_model

from lapproof import InputError, stop_car
from lapproof.cli.main import build_parser
from lapproof.vehicle.actuators import holders
from lapproof.vehicle.car.doctor import check_car
from lapproof.vehicle.car.preflight import _check_actuator, _check_disk
from lapproof.vehicle.car.settings import PRESETS, load_car
from lapproof.vehicle.model.folder import save_model


def results(done):
    return {check["name"]: (check["result"], check["detail"]) for check in done.data["checks"]}


def test_doctor_passes_a_sound_car_without_moving_it(cli, tmp_path):
    video = save_video(tmp_path / "lap.mp4", [left_curve()] * 15)
    (tmp_path / "car.toml").write_text(load_car("f1tenth").changed({"safety.timeout_s": 1}, "test").as_toml())
    with VescEmulator(tmp_path) as vesc:
        words = ["--car", tmp_path / "car.toml", "--camera", video, "--port", vesc.port, "--out", tmp_path]
        done = cli("doctor", save_proved_model(tmp_path / "m"), *words, "--json")
    checks = results(done)
    assert {
        checks[name][0] for name in ("install", "proof", "provider", "camera", "latency", "actuator")
    } == {"ok"}
    assert "11.8 V" in checks["actuator"][1]
    assert "200 ms" in checks["failsafe"][1]
    assert not vesc.moved_since(0)


def test_doctor_lists_every_failure_with_a_remedy(cli, tmp_path):
    save_model(tiny_model(), tmp_path / "m")
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
    words = [
        "--camera",
        "usb:987",
        "--port",
        tmp_path / "bus",
        "--gamepad",
        tmp_path / "js0",
        "--provider",
        "cuda",
    ]
    (tmp_path / "car.toml").write_text(
        load_car("jetracer").changed({"actuator.settle_s": 0}, "test").as_toml()
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    done = cli("doctor", tmp_path / "m", "--car", tmp_path / "car.toml", *words, "--json", env=environment)
    assert (done.returncode, done.data["ready"]) == (2, False)
    remedies = {
        "onnxruntime": "Uninstall both",
        "proof": "lapproof verify",
        "provider": "ask for 'cpu'",
        "camera": "--camera",
        "actuator": "--port",
        "dead-man": "Switch the gamepad on",
    }
    for name, remedy in remedies.items():
        assert results(done)[name][0] == "failed"
        assert remedy in results(done)[name][1]


def test_doctor_blames_a_damaged_model_and_not_the_provider(tmp_path):
    save_model(tiny_model(), tmp_path / "m")
    (tmp_path / "m" / "backbone.onnx").write_bytes(b"")
    checks = check_car(tmp_path / "m").checks
    assert [check.name for check in checks if check.result == "failed"] == ["model"]


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="needs a machine with no GPU")
def test_doctor_tries_a_provider_without_a_car(cli, tmp_path):
    checks = cli("doctor", save_proved_model(tmp_path / "m"), "--provider", "cuda", "--json").data["checks"]
    assert [check["name"] for check in checks if check["result"] == "failed"] == ["provider"]
    assert "Name one" in cli("doctor", "--provider", "cuda").stderr
    assert "Name a car file" in cli("doctor", tmp_path / "m", "--camera", "usb:0").stderr


def test_doctor_survives_a_broken_library(cli, tmp_path):
    (tmp_path / "cv2.py").write_text("raise AttributeError('built for numpy 1')")
    done = cli("doctor", "--json", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 2
    assert "cv2 does not import (built for numpy 1)" in results(done)["install"][1]


def test_doctor_alone_names_each_presets_failsafe(cli):
    named = [
        check["detail"] for check in cli("doctor", "--json").data["checks"] if check["name"] == "failsafe"
    ]
    assert tuple(detail.partition(":")[0] for detail in named) == PRESETS


def test_a_disk_with_only_minutes_left_fails(tmp_path, monkeypatch):
    for free_mb, result in ((400, "failed"), (4000, "ok")):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free_mb << 20: SimpleNamespace(free=free))
        assert _check_disk(load_car("f1tenth"), tmp_path / "new" / "log").result == result


def test_stop_brakes_a_car_that_was_left_driving(cli, tmp_path):
    with VescEmulator(tmp_path) as vesc:
        port = os.open(vesc.port, os.O_WRONLY | os.O_NOCTTY)
        os.write(port, vesc_frame(bytes.fromhex("0800001206")))
        os.close(port)
        wait_until(lambda: vesc.moving)
        assert cli("stop", "--car", "f1tenth", "--port", vesc.port).returncode == 0
        assert wait_until(lambda: not vesc.moving)
    assert "no stop was sent" in cli("stop", "--car", "f1tenth", "--port", vesc.port).stderr


def test_stop_brakes_beside_another_program_and_names_it(cli, tmp_path):
    with VescEmulator(tmp_path) as vesc, other_program(vesc) as other:
        done = cli("stop", "--car", "f1tenth", "--port", vesc.port)
    assert (done.returncode, 7 in vesc.ids) == (2, True)
    assert f"a stop was sent, but another program has it open: pid {other.pid}" in done.stderr


def test_stop_waits_for_a_slow_scan_that_finds_another_program(tmp_path, monkeypatch):
    def slowly(port, find=holders.find_holders):
        time.sleep(0.7)
        return find(port)

    monkeypatch.setattr(holders, "find_holders", slowly)
    with VescEmulator(tmp_path) as vesc, other_program(vesc), pytest.raises(InputError, match="has it open"):
        stop_car("f1tenth", port=vesc.port)


@pytest.mark.parametrize(
    ("attribute", "value", "result", "words"),
    [
        ("receiver", None, "ok", "answers"),
        ("mute", True, "failed", "does not answer"),
        ("receiver", (1500, 1900), "failed", "release its trigger"),
    ],
)
def test_doctor_listens_to_an_mm1(tmp_path, attribute, value, result, words):
    with Mm1Emulator(tmp_path) as board:
        setattr(board, attribute, value)
        changes = {"actuator.port": str(board.port), "actuator.settle_s": 0.2, "safety.timeout_s": 1}
        check = _check_actuator(load_car("donkeycar-mm1").changed(changes, "test"))
    assert (check.result, words in check.detail) == (result, True)


def test_calibration_moves_the_real_driver_and_writes_a_car_file(cli, tmp_path):
    chips = Pca9685Emulator(tmp_path, esc_channel=None)
    words = [
        "calibrate-car",
        "--car",
        "jetracer-waveshare",
        "--port",
        chips.port,
        "--out",
        tmp_path / "car.toml",
    ]
    environment = os.environ | chips.environment
    assert cli(*words, input="yes\n", env=environment).returncode == 2
    assert not (tmp_path / "car.toml").exists()
    assert cli(*words, input="yes\nl\n\n\n\nf\n\n\n-\n\n", env=environment).returncode == 0
    assert load_car(str(tmp_path / "car.toml")).safety.max_throttle == 0.49
    assert max(outputs.throttle for outputs in chips.history) == 0.5
    assert not chips.moving


def test_the_systemd_unit_runs_real_commands_and_never_arms():
    unit = (Path(__file__).parents[2] / "scripts" / "lapproof.service").read_text()
    commands = [shlex.split(line)[1:] for line in unit.splitlines() if line.startswith("Exec")]
    drive, stop = map(build_parser().parse_args, commands)
    assert (drive.arm, drive.no_deadman, drive.allow_unproved) == (False, False, False)
    assert stop.car == drive.car
