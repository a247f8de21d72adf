"""`drive`, `calibrate-car`, `doctor` and `stop`."""

from __future__ import annotations

import argparse
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from lapproof.cli.command import BAD_INPUT, Commands, Output, add_command
from lapproof.cli.options import add_images, add_inference, add_view, live_view, seconds
from lapproof.errors import InputError

if TYPE_CHECKING:
    from lapproof.vehicle.car.settings import CarSettings

OVERRIDES = {  # the setting in the car file that each flag replaces
    "port": "actuator.port",
    "camera": "camera.source",
    "provider": "inference.provider",
    "threads": "inference.threads",
    "gamepad": "operator.gamepad.device",
    "deadman": "operator.deadman",
    "on_incident": "safety.on_incident",
    "record": "log.record",
    "image_format": "log.image_format",
}


def register(commands: Commands) -> None:
    example = "lapproof calibrate-car --car jetracer --gamepad /dev/input/js0 --out mycar.toml"
    calibrate = add_command(
        commands, "calibrate-car", _calibrate, "set channels, signs, neutral and limits, wheels up", example
    )
    _add_car(calibrate, required=True)
    _add_devices(calibrate)
    calibrate.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="the new car file, which keeps these flags"
    )

    example = "lapproof doctor m1 --car mycar.toml"
    doctor = add_command(commands, "doctor", _doctor, "check that everything is ready for a drive", example)
    doctor.add_argument("model", type=Path, nargs="?", metavar="MODEL", help="the model that is to drive")
    _add_car(doctor, required=False)
    _add_devices(doctor)
    doctor.add_argument("--out", type=Path, default=Path(), metavar="DIR", help="where logs will go")

    _register_drive(commands)

    summary = "send neutral to a car that a killed program left driving"
    _add_car(add_command(commands, "stop", _stop, summary, "lapproof stop --car mycar.toml"), required=True)


def _register_drive(commands: Commands) -> None:
    example = (
        "lapproof drive m1 --car mycar.toml --out lap1\n  lapproof drive --manual --car mycar.toml --out laps"
    )
    drive = add_command(commands, "drive", _drive, "drive the car, under the monitor and a watchdog", example)
    drive.add_argument(
        "model", type=Path, nargs="?", metavar="MODEL", help="a model's folder; --manual needs none"
    )
    _add_car(drive, required=True)
    where = drive.add_mutually_exclusive_group(required=True)
    where.add_argument("--out", type=Path, metavar="LOG", help="a new folder for the log")
    where.add_argument(
        "--out-in", type=Path, metavar="DIR", help="or the next of DIR/drive-0001, drive-0002..."
    )
    _add_devices(drive)
    who = drive.add_mutually_exclusive_group()
    who.add_argument("--manual", action="store_true", help="drive by hand, and record examples for 'train'")
    who.add_argument("--shadow", action="store_true", help="drive by hand while the model's monitor watches")
    drive.add_argument("--arm", action="store_true", help="arm without waiting for a key or button")
    drive.add_argument("--no-deadman", action="store_true", help="let the car move with nobody holding it")
    drive.add_argument("--allow-unproved", action="store_true", help="let a model that is not proved drive")
    drive.add_argument("--on-incident", choices=("log", "slow", "stop"), help="the response to the monitor")
    add_images(drive)
    drive.add_argument("--seconds", type=seconds, metavar="S", help="end the drive after this long")
    add_view(drive)


def _add_car(parser: argparse.ArgumentParser, required: bool) -> None:
    presets = "f1tenth, jetracer, jetracer-waveshare, donkeycar, donkeycar-mm1, maestro"
    parser.add_argument("--car", required=required, metavar="FILE", help=f"a car file, or one of {presets}")
    parser.add_argument("--port", metavar="DEV", help="the actuator's serial port or I2C bus")


def _add_devices(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--camera", metavar="SRC", help="csi:N, usb:N, gst:PIPELINE, a video or a recording")
    add_inference(parser)
    parser.add_argument("--gamepad", metavar="DEV", help="a joystick device, such as /dev/input/js0")
    parser.add_argument(
        "--deadman",
        choices=("key", "terminal", "gamepad", "rc"),
        help="what shows that the operator is there",
    )


def _car(arguments: argparse.Namespace) -> CarSettings:
    from lapproof.vehicle.car.settings import load_car

    changes = {key: getattr(arguments, flag, None) for flag, key in OVERRIDES.items()}
    return load_car(arguments.car).changed(changes, arguments.car)


def _drive(arguments: argparse.Namespace) -> Output:
    from lapproof.cli.status_line import status_line
    from lapproof.cli.text.logs import summary_output
    from lapproof.monitor.log.summary import summarise
    from lapproof.vehicle.actuators.link import find_keepalives
    from lapproof.vehicle.car.drive import DriveOptions, prepare_drive
    from lapproof.vehicle.model.folder import load_model
    from lapproof.vehicle.recorder import next_log

    if arguments.shadow and arguments.model is None:
        raise InputError("--shadow needs a MODEL to watch with. Name one, or use --manual.")
    if arguments.manual:
        if arguments.record not in (None, "all"):
            raise InputError("--manual keeps every image, for training. Remove --record, or use --shadow.")
        arguments.record = "all"
    car, out = _car(arguments), arguments.out or next_log(arguments.out_in)
    if arguments.manual and not car.operator.offered():
        raise InputError("--manual has nothing to steer with. Run it in a terminal, or give --gamepad.")
    if arguments.manual and "image_format" not in car.log.model_fields_set:
        # A monitor that is calibrated on JPEGs flags the camera's own pictures.
        car = car.changed({"log.image_format": "png"}, arguments.car)
    by_hand = arguments.manual or arguments.shadow
    options = DriveOptions(
        arguments.arm, arguments.no_deadman, arguments.allow_unproved, by_hand, arguments.seconds
    )
    model = load_model(arguments.model) if arguments.model else None
    with (
        live_view(arguments, model) as view,
        prepare_drive(car, model, out, options) as drive,
        status_line(drive),
    ):
        drive.run(view)
    if hazard := drive.watchdog.status.hazard:
        _warn_of(hazard, max(find_keepalives(car.actuator.port), default=None))
    return summary_output(summarise(out), out)


def _warn_of(hazard: str, keepalive: int | None) -> None:
    text = f"WARNING: {hazard}."
    if keepalive:
        text += (
            f" Until then a background process (pid {keepalive}) sends it neutral, "
            "but not while another program has the port open."
        )
    with suppress(OSError):  # the terminal may have gone
        print(text, file=sys.stderr)


def _calibrate(arguments: argparse.Namespace) -> Output:
    from lapproof.staging import require_new, write_new
    from lapproof.vehicle.car.calibrate import ActuatorCalibration, Mover

    def ask(question: str) -> str:
        print(question, end=" ", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            raise InputError("the answers ended early, and nothing was written. Run it in a terminal.")
        return line

    require_new(arguments.out)
    car = ActuatorCalibration(_car(arguments), ask, Mover()).run()
    write_new(arguments.out, car.as_toml().encode())
    text = f"Wrote {arguments.out}. Next: lapproof doctor --car {arguments.out}"
    return Output({"car": str(arguments.out), "settings": car.model_dump()}, text)


def _doctor(arguments: argparse.Namespace) -> Output:
    from lapproof.vehicle.car.install import check_imports, check_runtimes

    given = {flag: value for flag in OVERRIDES if (value := getattr(arguments, flag, None))}
    if not arguments.car and given.keys() - {"provider", "threads"}:
        raise InputError("the device flags change a car's settings. Add --car.")
    if not (arguments.car or arguments.model) and given:
        raise InputError("--provider and --threads are tried on a model. Name one.")
    checks = [check_imports(), check_runtimes()]
    if checks[0].result == "ok":
        from lapproof.vehicle.car.doctor import check_car
        from lapproof.vehicle.inference.providers import InferenceSettings

        car = _car(arguments) if arguments.car else None
        inference = car.inference if car else InferenceSettings(**given)
        checks += check_car(car, arguments.model, inference, arguments.out)
    failed = [check.name for check in checks if check.result == "failed"]
    lines = [f"{check.result.upper():<7}{check.name:<12}{check.detail}" for check in checks]
    lines.append(f"Not ready: {', '.join(failed)}." if failed else "Every check that was made passed.")
    data = {"ready": not failed, "checks": [vars(check) for check in checks]}
    return Output(data, "\n".join(lines), BAD_INPUT if failed else 0)


def _stop(arguments: argparse.Namespace) -> Output:
    from lapproof.vehicle.safety.watchdog import stop_abandoned

    car = _car(arguments)
    done = stop_abandoned(car)
    if done.hazard:
        _warn_of(done.hazard, done.keepalive)
    if done.unsent:
        raise InputError(f"{car.actuator.port}: no stop was sent: {done.unsent}. Switch the car off by hand.")
    if done.rival:
        raise InputError(
            f"{car.actuator.port}: a stop was sent, but {done.rival}. End it, or switch the car off."
        )
    return Output({"port": car.actuator.port}, f"Sent a stop to {car.actuator.port}.")
