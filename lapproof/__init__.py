"""The public names of docs/api.md. Each is imported when it is first used."""

import importlib
import os
from typing import TYPE_CHECKING

# In a checkout, monitor/, vehicle/, offline_verify/ and configs/ lie beside this folder and not in it.
if not os.path.isdir(os.path.join(__path__[0], "vehicle")):
    __path__.append(os.path.dirname(__path__[0]))

_HOMES = {
    "lapproof.errors": ("InputError",),
    "lapproof.monitor.log.reader": ("Log", "Loss"),
    "lapproof.monitor.log.records": ("Event", "FrameRecord", "ImageRecord"),
    "lapproof.monitor.log.summary": ("summarise",),
    "lapproof.offline_verify.audit.model": ("audit_model",),
    "lapproof.offline_verify.audit.network": ("audit_network",),
    "lapproof.offline_verify.standalone.check": ("check_network",),
    "lapproof.offline_verify.audit.results": ("Result",),
    "lapproof.offline_verify.continuous.verify": ("verify_model",),
    "lapproof.vehicle.donkeycar": ("DonkeyMonitor", "DonkeyPilot"),
    "lapproof.vehicle.guard": ("Guard",),
    "lapproof.vehicle.pilot": ("Pilot", "Step"),
    "lapproof.vehicle.inference.providers": ("InferenceSettings",),
    "lapproof.vehicle.recorder": ("LogSettings", "Recorder"),
    "lapproof.vehicle.safety.supervisor": ("SafetySettings",),
    "lapproof.vehicle.steering": ("SteeringSettings",),
}

if TYPE_CHECKING:
    from lapproof.errors import InputError as InputError
    from lapproof.monitor.log.reader import Log as Log
    from lapproof.monitor.log.reader import Loss as Loss
    from lapproof.monitor.log.records import Event as Event
    from lapproof.monitor.log.records import FrameRecord as FrameRecord
    from lapproof.monitor.log.records import ImageRecord as ImageRecord
    from lapproof.monitor.log.summary import summarise as summarise
    from lapproof.offline_verify.audit.model import audit_model as audit_model
    from lapproof.offline_verify.audit.network import audit_network as audit_network
    from lapproof.offline_verify.audit.results import Result as Result
    from lapproof.offline_verify.continuous.verify import verify_model as verify_model
    from lapproof.offline_verify.standalone.check import check_network as check_network
    from lapproof.vehicle.donkeycar import DonkeyMonitor as DonkeyMonitor
    from lapproof.vehicle.donkeycar import DonkeyPilot as DonkeyPilot
    from lapproof.vehicle.guard import Guard as Guard
    from lapproof.vehicle.inference.providers import InferenceSettings as InferenceSettings
    from lapproof.vehicle.pilot import Pilot as Pilot
    from lapproof.vehicle.pilot import Step as Step
    from lapproof.vehicle.recorder import LogSettings as LogSettings
    from lapproof.vehicle.recorder import Recorder as Recorder
    from lapproof.vehicle.safety.supervisor import SafetySettings as SafetySettings
    from lapproof.vehicle.steering import SteeringSettings as SteeringSettings
else:  # out of a type checker's sight, so that it reports a misspelt name
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module 'lapproof' has no attribute {name!r}")

    def __dir__():
        return __all__
