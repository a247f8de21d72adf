"""`lapproof demo`."""

from __future__ import annotations

import argparse
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lapproof.cli.command import EXIT_CODES, Commands, Output, add_command

if TYPE_CHECKING:
    from lapproof.offline_verify.continuous.demo import Drive

FOLDER = "lapproof-demo"
REPORT = "report.html"


def register(commands: Commands) -> None:
    parser = add_command(commands, "demo", _run, "run the whole cycle on the simulator", "lapproof demo")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help=f"the folder to create (default: {FOLDER}, numbered if taken)"
    )


def _run(arguments: argparse.Namespace) -> Output:
    from lapproof.cli.terminal import progress_bars
    from lapproof.offline_verify.continuous.demo import run_demo
    from lapproof.offline_verify.review.report.page import write_report

    names = itertools.chain([FOLDER], (f"{FOLDER}-{number}" for number in itertools.count(2)))
    out = arguments.out or next(Path(name) for name in names if not os.path.lexists(name))
    with progress_bars() as progress:
        demo = run_demo(out, progress)
        write_report([out / "daylight", out / "dusk"], out / REPORT, out / "m1", progress=progress)
    data = {
        "out": str(out),
        "report": str(out / REPORT),
        "verdict": demo.second_proof.verdict,
        "first_proof": demo.first_proof.as_json(),
        "daylight": _drive_data(demo.daylight),
        "dusk": _drive_data(demo.dusk),
        "widened_neurons": demo.enlargement.widened_neurons,
        "widened_early_neurons": demo.enlargement.widened_early_neurons,
        "second_proof": demo.second_proof.as_json(),
        "dusk_again": _drive_data(demo.dusk_again),
    }
    return Output(data, _story(data), EXIT_CODES[demo.second_proof.verdict])


def _drive_data(drive: Drive) -> dict[str, Any]:
    return {
        "laps": drive.laps,
        "frames": drive.summary.frames,
        "flagged_frames": len(drive.summary.flagged),
        "outside_domain": drive.summary.outside_domain,
        "incidents": [
            {"id": each.id, "first": each.first, "last": each.last} for each in drive.summary.incidents
        ],
    }


def _story(data: Mapping[str, Any]) -> str:
    widened = "the domain widens on {widened_neurons} neurons, the early check on {widened_early_neurons}"
    steps = [
        ("Prove the turn contracts", _proof_text(data["first_proof"])),
        ("Drive in daylight", _drive_text(data["daylight"])),
        ("Drive into dusk", _drive_text(data["dusk"])),
        ("Accept that incident", widened.format_map(data)),
        ("Prove again", _proof_text(data["second_proof"])),
        ("Drive the same dusk again", _drive_text(data["dusk_again"])),
    ]
    lines = [f"{number}. {step:<27}{result}" for number, (step, result) in enumerate(steps, 1)]
    return "\n".join(
        [*lines, f"Models and logs are in {data['out']}. Open {data['report']} to see steps 2 and 3."]
    )


def _proof_text(proof: Mapping[str, Any]) -> str:
    methods = dict.fromkeys(each["method"] for each in proof["properties"] if not each["by_construction"])
    return f"{proof['verdict']} in {1000 * proof['solve_s']:.1f} ms ({', '.join(methods)})"


def _drive_text(drive: Mapping[str, Any]) -> str:
    text = f"{drive['laps']:.1f} laps, {drive['flagged_frames']} of {drive['frames']} frames flagged"
    if drive["incidents"]:
        text += f" from frame {drive['incidents'][0]['first']}, {drive['outside_domain']} outside the proof"
    return text
