"""The command line, and the public names of docs/api.md. Each is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING

_HOMES = {
    "monitor.errors": ("InputError",),
    "monitor.log.reader": ("Log", "Loss"),
    "monitor.log.records": ("Event", "FrameRecord", "ImageRecord"),
    "monitor.log.summary": ("summarise",),
    "offline_verify.audit_job": ("audit_model", "audit_network"),
    "offline_verify.check_job": ("check_network",),
    "offline_verify.result": ("Result",),
    "offline_verify.verify_job": ("verify_model",),
    "vehicle.donkey_part": ("DonkeyMonitor", "DonkeyPilot"),
    "vehicle.guard": ("Guard",),
    "vehicle.pilot": ("Pilot", "Step"),
    "vehicle.providers": ("InferenceSettings",),
    "vehicle.recorder": ("LogSettings", "Recorder"),
    "vehicle.safety.supervisor": ("SafetySettings",),
    "vehicle.steering": ("SteeringSettings",),
}

if TYPE_CHECKING:
    from monitor.errors import InputError as InputError
    from monitor.log.reader import Log as Log
    from monitor.log.reader import Loss as Loss
    from monitor.log.records import Event as Event
    from monitor.log.records import FrameRecord as FrameRecord
    from monitor.log.records import ImageRecord as ImageRecord
    from monitor.log.summary import summarise as summarise
    from offline_verify.audit_job import audit_model as audit_model
    from offline_verify.audit_job import audit_network as audit_network
    from offline_verify.check_job import check_network as check_network
    from offline_verify.result import Result as Result
    from offline_verify.verify_job import verify_model as verify_model
    from vehicle.donkey_part import DonkeyMonitor as DonkeyMonitor
    from vehicle.donkey_part import DonkeyPilot as DonkeyPilot
    from vehicle.guard import Guard as Guard
    from vehicle.pilot import Pilot as Pilot
    from vehicle.pilot import Step as Step
    from vehicle.providers import InferenceSettings as InferenceSettings
    from vehicle.recorder import LogSettings as LogSettings
    from vehicle.recorder import Recorder as Recorder
    from vehicle.safety.supervisor import SafetySettings as SafetySettings
    from vehicle.steering import SteeringSettings as SteeringSettings
else:  # out of a type checker's sight, so that it reports a misspelt name
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module 'lapproof' has no attribute {name!r}")

    def __dir__():
        return __all__
