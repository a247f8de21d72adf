"""The check that everything is ready for a drive. This file must load when the libraries do not."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from lapproof.errors import InputError
from lapproof.files import PathName, as_path
from lapproof.progress import Progress, silent
from lapproof.serialise import Serialisable
from lapproof.vehicle.car.install import Check, check_imports, check_runtimes

if TYPE_CHECKING:
    from lapproof.vehicle.controls.operator import Deadman
    from lapproof.vehicle.inference.providers import Provider


@dataclass(frozen=True)
class Readiness(Serialisable):
    """What `check_car` found."""

    ready: bool  # whether no check failed
    checks: tuple[Check, ...]


def check_car(
    model: PathName | None = None,
    car: PathName | None = None,
    *,
    out: PathName = ".",
    port: PathName | None = None,
    camera: PathName | None = None,
    gamepad: PathName | None = None,
    deadman: Deadman | None = None,
    provider: Provider | None = None,
    threads: int | None = None,
    progress: Progress = silent,
) -> Readiness:
    """Check the install, a model, a car's devices and the disk, as `lapproof doctor` does.

    Everything is opened as for a drive, and the actuator is sent only neutral.

    Args:
        model: The folder of the model that is to drive. If None, no model is checked.
        car: A car file, or a preset's name. If None, neither devices nor disk are checked.
        out: The folder in which logs will go.
        port, camera, gamepad, deadman, provider, threads: Each replaces that setting of the car file.
        progress: Is told of each check that has been made.

    Returns:
        Whether all is ready, and each check with its `name`, `result` and `detail`. A check that fails
        raises no error; its detail ends with the remedy.

    Example:
        readiness = check_car("m1", "mycar.toml")
        print([check.detail for check in readiness.checks if check.result == "failed"])
    """
    if not car and (port or camera or gamepad or deadman):
        raise InputError("the device options change a car's settings. Name a car file or a preset (--car).")
    if not (car or model) and (provider or threads):
        raise InputError("the provider and the threads are tried on a model. Name one.")
    checks = [check_imports(), check_runtimes()]
    if checks[0].result == "ok":
        from lapproof.settings import validate_settings
        from lapproof.vehicle.car.preflight import preflight_checks
        from lapproof.vehicle.car.settings import load_car
        from lapproof.vehicle.inference.providers import InferenceSettings

        if car:
            devices = {"port": port, "camera": camera, "gamepad": gamepad, "deadman": deadman}
            settings = load_car(car, provider=provider, threads=threads, **devices)
            inference = settings.inference
        else:
            table = {"provider": provider or "cpu", "threads": threads}
            settings, inference = None, validate_settings(table, InferenceSettings, "doctor")
        for check in preflight_checks(settings, as_path(model) if model else None, inference, as_path(out)):
            checks.append(check)
            progress("Checking", len(checks), None)
    return Readiness(all(check.result != "failed" for check in checks), tuple(checks))
