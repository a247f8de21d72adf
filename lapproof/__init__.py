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
    "lapproof.offline_verify.testing.explore.coverage": ("CoverageResult", "measure_coverage"),
    "lapproof.offline_verify.testing.explore.options": ("ExploreOptions",),
    "lapproof.offline_verify.testing.explore.run": ("ExploreResult", "explore_models"),
    "lapproof.offline_verify.testing.sampling.frames": ("sample_frames",),
    "lapproof.offline_verify.testing.sampling.guarantee": ("Assessment", "Target", "assess"),
    "lapproof.offline_verify.testing.sampling.laps": ("sample_laps",),
    "lapproof.offline_verify.testing.sampling.logs": ("sample_logs",),
    "lapproof.offline_verify.testing.sampling.networks": ("Distribution", "sample_network"),
    "lapproof.offline_verify.testing.sampling.outputs": ("sample_outputs",),
    "lapproof.offline_verify.testing.sampling.result": ("SampleResult",),
    "lapproof.offline_verify.testing.sampling.set_file": ("read_set",),
    "lapproof.offline_verify.testing.sampling.sets": (
        "Ball",
        "Combination",
        "Polytope",
        "WinningClass",
        "signed_distances",
    ),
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
    from lapproof.offline_verify.testing.explore.coverage import CoverageResult as CoverageResult
    from lapproof.offline_verify.testing.explore.coverage import measure_coverage as measure_coverage
    from lapproof.offline_verify.testing.explore.options import ExploreOptions as ExploreOptions
    from lapproof.offline_verify.testing.explore.run import ExploreResult as ExploreResult
    from lapproof.offline_verify.testing.explore.run import explore_models as explore_models
    from lapproof.offline_verify.testing.sampling.frames import sample_frames as sample_frames
    from lapproof.offline_verify.testing.sampling.guarantee import Assessment as Assessment
    from lapproof.offline_verify.testing.sampling.guarantee import Target as Target
    from lapproof.offline_verify.testing.sampling.guarantee import assess as assess
    from lapproof.offline_verify.testing.sampling.laps import sample_laps as sample_laps
    from lapproof.offline_verify.testing.sampling.logs import sample_logs as sample_logs
    from lapproof.offline_verify.testing.sampling.networks import Distribution as Distribution
    from lapproof.offline_verify.testing.sampling.networks import sample_network as sample_network
    from lapproof.offline_verify.testing.sampling.outputs import sample_outputs as sample_outputs
    from lapproof.offline_verify.testing.sampling.result import SampleResult as SampleResult
    from lapproof.offline_verify.testing.sampling.set_file import read_set as read_set
    from lapproof.offline_verify.testing.sampling.sets import Ball as Ball
    from lapproof.offline_verify.testing.sampling.sets import Combination as Combination
    from lapproof.offline_verify.testing.sampling.sets import Polytope as Polytope
    from lapproof.offline_verify.testing.sampling.sets import WinningClass as WinningClass
    from lapproof.offline_verify.testing.sampling.sets import signed_distances as signed_distances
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
