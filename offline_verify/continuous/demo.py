"""The whole cycle on the simulator: prove, drive, flag, enlarge, prove again, drive again."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from lapproof.monitor.enlargement.enlarge import Enlargement
from lapproof.monitor.log.summary import Summary
from lapproof.offline_verify.continuous.diagnose import enlarge_model, next_model
from lapproof.offline_verify.continuous.prove_model import Verification, prove_model
from lapproof.progress import Progress, silent
from lapproof.staging import staged_folder
from lapproof.vehicle.model.folder import load_model, save_model
from lapproof.vehicle.model.model import Model
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.replay import drive_simulation
from lapproof.vehicle.simulator import Conditions, Simulation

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


def run_demo(out: Path, progress: Progress = silent) -> Demo:
    """Write the models m1 and m2 and the logs daylight, dusk and dusk-again into the new folder `out`."""
    with staged_folder(out) as draft:
        first_proof = prove_model(load_model(SHIPPED_MODEL))
        old = first_proof.model
        save_model(old, draft / "m1")
        daylight = _drive(old, Conditions(), draft / "daylight", progress)
        dusk = _drive(old, DUSK, draft / "dusk", progress)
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
        second_proof = prove_model(wider, previous=old)
        save_model(second_proof.model, draft / "m2")
        dusk_again = _drive(second_proof.model, DUSK, draft / "dusk-again", progress)
    return Demo(first_proof, daylight, dusk, enlargement, second_proof, dusk_again)


def _drive(model: Model, light: Conditions, log: Path, progress: Progress) -> Drive:
    def named(stage: str, done: int, total: int | None) -> None:
        progress(f"{stage}: {log.name}", done, total)

    simulation = Simulation(TRACK, schedule={DUSK_FROM_S: light})
    summary = drive_simulation(Pilot(model), simulation, log, laps=LAPS, progress=named)
    return Drive(summary, simulation.laps)
