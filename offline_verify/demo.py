"""The whole cycle on the simulator: prove, drive, flag, enlarge, prove again, drive again."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from monitor.enlargement import Enlargement
from monitor.log.summary import Summary
from offline_verify.cycle import enlarge_model, next_model
from offline_verify.verification import Verification, verify_model
from vehicle.model import Model
from vehicle.model_folder import load_model, save_model
from vehicle.pilot import Pilot
from vehicle.progress import Report, silent
from vehicle.replay import drive_simulation
from vehicle.simulator import Conditions, Simulation
from vehicle.staging import staged_folder

SHIPPED_MODEL = Path(__file__).with_name("demo_model")
TRACK = 0
LAPS = 2
DUSK = Conditions(brightness=0.35, warmth=0.7)
DUSK_FROM_S = 5.0


@dataclass(frozen=True)
class Drive:
    summary: Summary
    laps: float


@dataclass(frozen=True, eq=False)
class Demo:
    first_proof: Verification
    daylight: Drive
    dusk: Drive
    enlargement: Enlargement
    second_proof: Verification
    dusk_again: Drive


def run_demo(out: Path, report: Report = silent) -> Demo:
    """Write the models m1 and m2 and the logs daylight, dusk and dusk-again into the new folder `out`."""
    with staged_folder(out) as draft:
        first_proof = verify_model(load_model(SHIPPED_MODEL))
        old = first_proof.model
        save_model(old, draft / "m1")
        daylight = _drive(old, Conditions(), draft / "daylight", report)
        dusk = _drive(old, DUSK, draft / "dusk", report)
        incidents = [each.id for each in dusk.summary.incidents]
        enlargement = enlarge_model(old, [draft / "dusk"], accept=incidents)
        wider = next_model(
            old,
            enlargement.bounds,
            old.properties,
            logs=["dusk"],
            widened_neurons=enlargement.widened_neurons,
            accepted=incidents,
        )
        second_proof = verify_model(wider, previous=old)
        save_model(second_proof.model, draft / "m2")
        dusk_again = _drive(second_proof.model, DUSK, draft / "dusk-again", report)
    return Demo(first_proof, daylight, dusk, enlargement, second_proof, dusk_again)


def _drive(model: Model, light: Conditions, log: Path, report: Report) -> Drive:
    def named(stage: str, done: int, total: int | None) -> None:
        report(f"{stage}: {log.name}", done, total)

    simulation = Simulation(TRACK, schedule={DUSK_FROM_S: light})
    summary = drive_simulation(Pilot(model), simulation, log, laps=LAPS, report=named)
    return Drive(summary, simulation.laps)
