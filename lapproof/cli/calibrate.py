"""`lapproof calibrate` and `lapproof evaluate`."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lapproof.cli.command import Commands, Output, add_command
from lapproof.cli.options import add_model, add_timeout, number, positive, whole

_MAX_BOXES = 64
_MAX_SAMPLES = 5000
_NOT_CLEAN_ABOVE = 0.1  # of the frames
_FAULTS = {
    "dark": "brightness x 0.3",
    "blur": "blur, sigma 4",
    "patch": "an 80 px black patch",
    "glare": "glare, +110",
    "swapped": "red and blue swapped",
    "black": "a black frame",
    "dirt": "dirt over 5%",
    "noise": "noise, sigma 25",
    "rolled": "rolled 20 degrees",
}


def register(commands: Commands) -> None:
    _register_calibrate(commands)
    _register_evaluate(commands)


def _register_calibrate(commands: Commands) -> None:
    calibrate = add_command(
        commands,
        "calibrate",
        _calibrate,
        "give a model a new monitor from ordinary driving, and prove it again",
        "lapproof calibrate m1 mycar/data --incidents-per-minute 0.5 --out m2",
    )
    add = calibrate.add_argument
    add_model(calibrate)
    add("data", type=Path, nargs="+", metavar="DATA", help="all the driving that is to count as ordinary")
    add("--out", type=Path, required=True, metavar="MODEL", help="the folder to create")
    add(
        "--incidents-per-minute",
        type=positive,
        metavar="RATE",
        help="false ones (default: the model's, or 1)",
    )
    share = number(lambda share: 0 < share < 1, "above 0 and below 1")
    add("--flagged-share", type=share, metavar="X", help="of ordinary frames (default: the model's, or 0.01)")
    add(
        "--boxes",
        type=whole(1, _MAX_BOXES),
        metavar="N",
        help="make the domain a union of N clustered boxes",
    )
    add("--patterns", action=argparse.BooleanOptionalAction, help="also flag new on/off activation patterns")
    add_keep_outliers(calibrate)
    add_timeout(calibrate, 120)


def add_keep_outliers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep-outliers", action="store_true", help="learn from stretches that look like a crash too"
    )


def _register_evaluate(commands: Commands) -> None:
    evaluate = add_command(
        commands,
        "evaluate",
        _evaluate,
        "measure a monitor's false alarms, and the synthetic faults that it detects",
        "lapproof evaluate m1 mycar/day2",
    )
    add = evaluate.add_argument
    add_model(evaluate)
    add("data", type=Path, metavar="DATA", help="ordinary driving that the model has not seen")
    add("--first", type=whole(), default=0, metavar="FRAME", help="leave out the frames before this one")
    add("--last", type=whole(), metavar="FRAME", help="and those after this one")
    add(
        "--samples",
        type=whole(1, _MAX_SAMPLES),
        default=100,
        metavar="N",
        help="frames for each fault (default: 100)",
    )


def _calibrate(arguments: argparse.Namespace) -> Output:
    from lapproof.cli.terminal import progress_bars
    from lapproof.cli.text.verdicts import describe
    from lapproof.offline_verify.continuous.prove_model import prove_and_save
    from lapproof.offline_verify.models.calibrate import recalibrated
    from lapproof.offline_verify.prove import Options
    from lapproof.offline_verify.spec.properties import parse_properties
    from lapproof.staging import require_new
    from lapproof.vehicle.model.folder import PROPERTIES, load_model

    require_new(arguments.out)
    old = load_model(arguments.model)
    parse_properties(old.properties, str(arguments.model / PROPERTIES))  # before the long work
    asked = {
        "false_incidents_per_minute": arguments.incidents_per_minute,
        "false_alarm_rate": arguments.flagged_share,
        "boxes": arguments.boxes,
        "patterns": arguments.patterns,
    }
    with progress_bars() as progress:
        settings = {key: value for key, value in asked.items() if value is not None}
        new = recalibrated(old, arguments.data, progress, arguments.keep_outliers, **settings)
        proof = prove_and_save(new, arguments.out, old, Options(timeout_s=arguments.timeout), progress)
    facts = {key: value for key, value in new.history[-1].items() if key not in ("step", "held_out_frames")}
    lines = [f"Note: {note}" for note in facts["notes"]]
    lines += [*left_out_lines(facts["left_out"]), *monitor_lines(facts["monitor"])]
    if any(step.get("frames_taken_in") for step in old.history):
        lines.append("What 'verify --logs' took in is forgotten, unless these recordings hold it.")
    return Output(
        {**facts, **proof.facts, "model": str(arguments.out)},
        "\n".join([*lines, "", describe(proof), f"Wrote {arguments.out}"]),
    )


def left_out_lines(stretches: Sequence[Mapping[str, Any]]) -> list[str]:
    if not stretches:
        return []
    lines = [
        f"Left out {sum(each['frames'] for each in stretches)} frames around outliers, such as a crash or a "
        "trip off the track. Nothing is learnt from them:"
    ]
    for each in stretches:
        outliers = ", ".join(_span(*run) for run in each["outliers"])
        lines.append(f"  {each['data']} frames {_span(each['first'], each['last'])} (outliers: {outliers})")
    return [*lines, "If all of these are ordinary driving, add --keep-outliers."]


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"


def monitor_lines(report: Mapping[str, Any]) -> list[str]:
    from lapproof.monitor.calibration import WEAK_BELOW

    rate = report["false_incidents_per_minute"]
    lines = [
        f"Monitor: set for at most {rate:g} false incident{'s' * (rate != 1)} a minute and "
        f"{100 * report['false_alarm_rate']:g}% of frames, from {report['minutes']:.1f} minutes of driving."
    ]
    if not report["enough_data"]:
        lines.append(
            f"That is too little data for a rate that low, which takes {report['minutes_needed']:.3g} "
            f"min and {report['frames_needed']} frames. Expect more alarms, or record more."
        )
    if (found := report["rehearsed_flagged"]) is not None and found < WEAK_BELOW:
        lines.append(
            f"WARNING: it flags only {found:.0%} of frames with a rolled camera or swapped colours. This "
            "network's early layers may miss other faults and crashes too; 'lapproof evaluate' shows which."
        )
    return lines


def _evaluate(arguments: argparse.Namespace) -> Output:
    from dataclasses import asdict

    from lapproof.cli.terminal import progress_bars
    from lapproof.offline_verify.testing.evaluate import evaluate
    from lapproof.vehicle.pilot import Pilot
    from lapproof.vehicle.recordings import open_recording

    pilot, recording = Pilot.load(arguments.model), open_recording(arguments.data)
    with progress_bars() as progress:
        data = asdict(
            evaluate(pilot, recording, arguments.first, arguments.last, arguments.samples, progress)
        )
    lines = [*_clean_lines(data), "", *_fault_lines(data), "", *_error_lines(data)]
    return Output(data, "\n".join(lines).rstrip())


def _clean_lines(data: Mapping[str, Any]) -> list[str]:
    lines = [
        f"Clean frames flagged: {len(data['flagged'])} of {data['frames']} ({data['flagged_share']:.1%}). "
        f"Incidents: {data['incidents']} in {data['minutes']:.1f} minutes."
    ]
    if data["known_frames"]:
        lines.append(f"The model was made from {data['known_frames']} of these frames, which flatters it.")
    elif data["known_name"]:
        lines.append("The model was made from a recording of this name. If it is this one, that flatters it.")
    if data["flagged_share"] > _NOT_CLEAN_ABOVE:
        lines.append("This recording is strange to the monitor as it is, so the shares below say little.")
    if data["damaged_frames"]:
        lines.append(f"Damaged frames skipped: {data['damaged_frames']}.")
    return lines


def _fault_lines(data: Mapping[str, Any]) -> list[str]:
    lines = [f"Flagged, of {data['samples']} frames".ljust(28) + "fault   a third of it"]
    lines += [
        f"  {_FAULTS[name]:<24}{each['flagged']:>7.0%}{each['faint_flagged']:>16.0%}"
        for name, each in data["faults"].items()
    ]
    after_s = data["frozen_after_s"]
    frozen = "is not noticed" if after_s is None else f"opens an incident after {after_s:.2f} s"
    lines += [
        f"A frozen camera {frozen}.",
        "",
        "Faint faults found, with each detector set to flag 1% of the clean frames",
    ]
    return lines + [f"  {name:<24}{share:>7.0%}" for name, share in data["faint_detection"].items()]


def _error_lines(data: Mapping[str, Any]) -> list[str]:
    if not data["errors"]:
        return ["The waypoint error was not measured, since the recording has no labels of the model's kind."]
    lines = [f"{'Waypoint error, px (frames)':<28}{'not flagged':>14}{'flagged':>14}{'ratio':>8}"]
    for name, each in data["errors"].items():
        cells = [
            "-" if each[f"{kind}_px"] is None else f"{each[f'{kind}_px']:.1f} ({each[f'{kind}_frames']})"
            for kind in ("quiet", "flagged")
        ]
        ratio = "-" if each["ratio"] is None else f"{each['ratio']:.2f}"
        lines.append(f"  {name:<26}{cells[0]:>14}{cells[1]:>14}{ratio:>8}")
    return lines
