"""`lapproof demo`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from lapproof.cli.command import EXIT_CODES, Commands, Output, add_command
from lapproof.cli.terminal import progress_bars

if TYPE_CHECKING:
    from lapproof.monitor.log.summary import LoggedStop
    from lapproof.offline_verify.continuous.demo import DemoDrive, DemoResult
    from lapproof.offline_verify.continuous.results import ModelProof


def register(commands: Commands) -> None:
    parser = add_command(commands, "demo", _demo, "run the whole cycle on the simulator", "lapproof demo")
    meaning = "the folder to create (default: lapproof-demo, numbered if taken)"
    parser.add_argument("--out", type=Path, metavar="DIR", help=meaning)


def _demo(arguments: argparse.Namespace) -> Output:
    from lapproof.offline_verify.continuous.demo import run_demo

    with progress_bars() as progress:
        demo = run_demo(arguments.out, progress=progress)
    return Output(demo, _story(demo), EXIT_CODES[demo.verdict])


def _story(demo: DemoResult) -> str:
    widened = f"the domain widens on {demo.widened_neurons} neurons"
    steps = [
        ("Prove the turn contracts", _proof_text(demo.first_proof)),
        ("Drive in daylight", _drive_text(demo.daylight)),
        ("Drive in new light", _drive_text(demo.new_light)),
        ("Meet an obstacle", _obstacle_text(demo)),
        ("Drive into dusk", _drive_text(demo.dusk)),
        ("Accept that incident", f"{widened}, the early check on {demo.widened_early_neurons}"),
        ("Prove again", _proof_text(demo.second_proof)),
        ("Drive the same dusk again", _drive_text(demo.dusk_again)),
    ]
    lines = [f"{number}. {step:<27}{result}" for number, (step, result) in enumerate(steps, 1)]
    return "\n".join([*lines, f"Models and logs are in {demo.out}. Open {demo.report} to see steps 2 to 5."])


def _proof_text(proof: ModelProof) -> str:
    methods = dict.fromkeys(result.method for result in proof.properties if not result.by_construction)
    return f"{proof.verdict} in {1000 * proof.solve_s:.1f} ms ({', '.join(methods)})"


def _drive_text(drive: DemoDrive) -> str:
    text = f"{drive.laps:.1f} laps, {drive.flagged_frames} of {drive.frames} frames flagged"
    if drive.outside_domain:
        text += f", {drive.outside_domain} outside the proof"
    if drive.stops:
        return f"{text}; would stop: {_cause(drive.stops[0])}"
    return f"{text}; no stop" if drive.flagged_frames else text


def _obstacle_text(demo: DemoResult) -> str:
    if not demo.stops or demo.obstacle_gap_m <= 0:
        return "hits it"
    return f"stops {demo.obstacle_gap_m:.2f} m short of it: {_cause(demo.stops[0])}"


def _cause(stop: LoggedStop) -> str:
    return stop.cause.rpartition(": ")[2]
