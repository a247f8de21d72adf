"""`lapproof calibrate` and `lapproof evaluate`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from lapproof.cli.command import Commands, Output, add_command
from lapproof.cli.options import (
    add_frame_range,
    add_model,
    add_new_model,
    add_timeout,
    add_weights,
    finite,
    positive,
    whole,
)
from lapproof.cli.terminal import progress_bars
from lapproof.cli.text.models import dataset_lines, monitor_lines, watching_lines
from lapproof.cli.text.verdicts import describe

if TYPE_CHECKING:
    from lapproof.offline_verify.testing.evaluate import Evaluation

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
    add_new_model(calibrate)
    add_weights(calibrate)
    add(
        "--incidents-per-minute",
        type=positive,
        metavar="RATE",
        help="false ones (default: the model's, or 1)",
    )
    add(
        "--flagged-share", type=finite, metavar="X", help="of ordinary frames (default: the model's, or 0.01)"
    )
    add("--boxes", type=whole(), metavar="N", help="make the domain a union of N clustered boxes")
    add("--patterns", action=argparse.BooleanOptionalAction, help="also flag new on/off activation patterns")
    add_timeout(calibrate, 120)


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
    add_frame_range(evaluate, "the recording")
    add("--samples", type=whole(1), default=100, metavar="N", help="frames for each fault (default: 100)")


def _calibrate(arguments: argparse.Namespace) -> Output:
    from lapproof.offline_verify.models.calibrate import calibrate_model

    with progress_bars() as progress:
        result = calibrate_model(
            arguments.model,
            arguments.data,
            arguments.out,
            incidents_per_minute=arguments.incidents_per_minute,
            flagged_share=arguments.flagged_share,
            boxes=arguments.boxes,
            patterns=arguments.patterns,
            weights=arguments.weights,
            first=arguments.first,
            last=arguments.last,
            keep_outliers=arguments.keep_outliers,
            timeout_s=arguments.timeout,
            workers=None,
            progress=progress,
        )
    lines = [
        *dataset_lines(result.dataset),
        *monitor_lines(result.monitor),
        *watching_lines(result.proof.model),
    ]
    if result.forgot_logs:
        lines.append("What 'verify --logs' took in is forgotten, unless these recordings hold it.")
    return Output(result, "\n".join([*lines, "", describe(result.proof), f"Wrote {result.model}"]))


def _evaluate(arguments: argparse.Namespace) -> Output:
    from lapproof.offline_verify.testing.evaluate import evaluate_monitor

    with progress_bars() as progress:
        result = evaluate_monitor(
            arguments.model,
            arguments.data,
            first=arguments.first,
            last=arguments.last,
            samples=arguments.samples,
            progress=progress,
        )
    lines = [*_clean_lines(result), "", *_fault_lines(result), "", *_error_lines(result)]
    return Output(result, "\n".join(lines))


def _clean_lines(result: Evaluation) -> list[str]:
    lines = [
        f"Clean frames flagged: {len(result.flagged)} of {result.frames} ({result.flagged_share:.1%}). "
        f"Incidents: {result.incidents} in {result.minutes:.1f} minutes."
    ]
    if result.known_frames:
        lines.append(f"The model was made from {result.known_frames} of these frames, which flatters it.")
    elif result.known_name:
        lines.append("The model was made from a recording of this name. If it is this one, that flatters it.")
    if result.flagged_share > _NOT_CLEAN_ABOVE:
        lines.append("This recording is out of distribution as it is, so the shares below say little.")
    return lines + [line for recording in result.recordings for line in recording.lines]


def _fault_lines(result: Evaluation) -> list[str]:
    lines = [f"Flagged, of {result.samples} frames".ljust(28) + "fault   a third of it"]
    lines += [
        f"  {_FAULTS[name]:<24}{detection.flagged:>7.0%}{detection.faint_flagged:>16.0%}"
        for name, detection in result.faults.items()
    ]
    after_s = result.frozen_after_s
    frozen = "is not noticed" if after_s is None else f"opens an incident after {after_s:.2f} s"
    lines += [
        f"A frozen camera {frozen}.",
        "",
        "Faint faults found, with each detector set to flag 1% of the clean frames",
    ]
    return lines + [f"  {name:<24}{share:>7.0%}" for name, share in result.faint_detection.items()]


def _error_lines(result: Evaluation) -> list[str]:
    if not result.errors:
        return ["The waypoint error was not measured, since the recording has no labels of the model's kind."]
    lines = [f"{'Waypoint error, px (frames)':<28}{'not flagged':>14}{'flagged':>14}{'ratio':>8}"]
    for name, errors in result.errors.items():
        quiet = _error_cell(errors.quiet_px, errors.quiet_frames)
        flagged = _error_cell(errors.flagged_px, errors.flagged_frames)
        ratio = "-" if errors.ratio is None else f"{errors.ratio:.2f}"
        lines.append(f"  {name:<26}{quiet:>14}{flagged:>14}{ratio:>8}")
    return lines


def _error_cell(error_px: float | None, frames: int) -> str:
    return "-" if error_px is None else f"{error_px:.1f} ({frames})"
