"""The car file. See docs/car-file.md."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import model_validator

from lapproof.errors import InputError
from lapproof.settings import load_settings, parse_settings, preset_path
from lapproof.vehicle.actuators.wiring import Wiring
from lapproof.vehicle.cameras.settings import CameraSettings
from lapproof.vehicle.controls.operator import OperatorSettings
from lapproof.vehicle.inference.providers import InferenceSettings
from lapproof.vehicle.recorder import LogSettings
from lapproof.vehicle.safety.supervisor import SafetySettings
from lapproof.vehicle.steering import SteeringSettings

PRESETS = ("f1tenth", "jetracer", "jetracer-waveshare", "donkeycar", "donkeycar-mm1", "maestro")


class CarSettings(Wiring):
    version: Literal[1] = 1
    safety: SafetySettings
    camera: CameraSettings
    operator: OperatorSettings = OperatorSettings()
    waypoint: SteeringSettings = SteeringSettings()
    inference: InferenceSettings = InferenceSettings()
    log: LogSettings = LogSettings()

    @model_validator(mode="after")
    def _check_rc(self) -> CarSettings:
        if self.operator.rc and self.actuator.kind != "mm1":
            raise ValueError("only an mm1 reports RC channels. Remove 'rc' from [operator]")
        return self

    def changed(self, changes: Mapping[str, Any], source: str) -> CarSettings:
        """With new values, checked as a file's are. Keys are like "actuator.port"; None changes nothing."""
        tables = self.model_dump(exclude_unset=True)
        for key, value in changes.items():
            if value is not None:
                *path, name = key.split(".")
                table = tables
                for part in path:
                    table = table.setdefault(part, {})
                table[name] = value
        return parse_settings(_toml(tables), CarSettings, source)

    def as_toml(self) -> str:
        return _toml({"version": self.version, **self.model_dump(exclude_unset=True)})


def load_car(name: str) -> CarSettings:
    """A car file, or a preset by its name. There is no default: a wrong one sends steering to the motor."""
    if Path(name).is_file():
        return load_settings(Path(name), CarSettings)
    if name in PRESETS:
        return load_settings(preset_path(name), CarSettings)
    raise InputError(f"{name}: no such car file or preset. Give a TOML file or one of: {', '.join(PRESETS)}.")


def _toml(table: Mapping[str, Any], path: str = "") -> str:
    """JSON's numbers, booleans and strings are also TOML's."""
    values = "".join(
        f"{key} = {json.dumps(value, ensure_ascii=False)}\n"
        for key, value in table.items()
        if value is not None and not isinstance(value, dict)
    )
    return values + "".join(
        f"\n[{path}{key}]\n{_toml(value, f'{path}{key}.')}"
        for key, value in table.items()
        if isinstance(value, dict)
    )
