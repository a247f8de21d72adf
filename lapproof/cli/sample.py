"""`lapproof sample`."""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lapproof.cli.command import Commands, Output, add_command
from lapproof.cli.options import (
    add_seed,
    add_workers,
    allow_negative_lists,
    finite,
    number,
    numbers,
    open_workers,
    use_one_blas_thread,
    whole,
)
from lapproof.cli.replay import MAX_LAPS
from lapproof.cli.terminal import progress_bars
from lapproof.errors import InputError

if TYPE_CHECKING:
    from lapproof.offline_verify.testing.sampling.guarantee import Assessment, Target

EXIT_CODES = {"satisfied": 0, "not_satisfied": 10, "inconclusive": 11}
_SOURCES = ("outputs", "network", "frames", "simulate", "logs")
_POINTS = _SOURCES[:4]
_BELONGS_TO = {
    "column": ("outputs",),
    **dict.fromkeys(("normal", "uniform", "cauchy", "no_normalise"), ("network",)),
    **dict.fromkeys(("brightness", "warmth", "noise"), ("frames", "simulate")),
    **dict.fromkeys(("track", "laps", "response"), ("simulate",)),
    **dict.fromkeys(("ball", "norm", "set", "samples", "method", "epsilon"), _POINTS),
    "class": ("outputs", "network"),
    **dict.fromkeys(("model", "workers", "cluster"), ("frames", "simulate", "logs")),
}


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "sample",
        _sample,
        "estimate by sampling how likely an output is to lie in a set",
        "lapproof sample --outputs runs.csv --column error --ball 0 1 --delta 0.1\n"
        "  lapproof sample --network net.onnx --normal 0 0.5 --class 7\n"
        "  lapproof sample --model m1 --simulate --ball 0 0.1 --delta 0.1",
    )
    allow_negative_lists(parser)
    _add_sources(parser)
    shapes = parser.add_argument_group("the set")
    add = shapes.add_mutually_exclusive_group().add_argument
    add("--ball", nargs=2, type=numbers, metavar=("CENTRE", "RADIUS"), help="CENTRE is a or a,b,...")
    add("--class", type=whole(), metavar="K", help="the logits in which class K wins, counted from 0")
    add("--set", type=Path, metavar="FILE", help="balls, polytopes and their combinations, in TOML")
    shapes.add_argument("--norm", type=float, metavar="P", help="of the ball: 1, 2 (default) or inf")
    add = parser.add_argument_group("the guarantee").add_argument
    add("--delta", type=float, default=0.01, metavar="D", help="the chance of being outside (default: 0.01)")
    add("--beta", type=float, default=0.001, metavar="B", help="the risk of a wrong verdict (default: 0.001)")
    add("--method", choices=("exact", "dkw", "scenario"), help="default: exact, which needs fewest samples")
    add("--epsilon", type=float, metavar="E", help="the error that dkw allows for (default: delta)")
    add(
        "--samples", type=whole(1), metavar="N", help="default: all rows of a file, or the fewest that can do"
    )
    add_seed(parser)
    add_workers(parser)


def _add_sources(parser: argparse.ArgumentParser) -> None:
    add = (
        parser.add_argument_group("where the samples come from")
        .add_mutually_exclusive_group(required=True)
        .add_argument
    )
    add("--outputs", type=Path, metavar="FILE.csv", help="a sample in each row")
    add("--network", type=Path, metavar="NET", help="an ONNX or .nnet file, on random inputs")
    add("--frames", type=Path, metavar="SOURCE", help="the waypoint's shift in pixels, on disturbed frames")
    add("--simulate", action="store_true", default=None, help="a run's worst distance from the centre, in m")
    add(
        "--logs",
        type=Path,
        nargs="+",
        action="extend",
        metavar="LOG",
        help="the share of frames inside the proof's domain",
    )
    details = parser.add_argument_group("details of the source")
    for kind, names in (
        ("normal", ("MEAN", "SD")),
        ("uniform", ("LOW", "HIGH")),
        ("cauchy", ("MEDIAN", "SCALE")),
    ):
        details.add_argument(f"--{kind}", nargs=2, type=numbers, metavar=names, help="each is a or a,b,...")
    add = details.add_argument
    add("--no-normalise", action="store_true", default=None, help="ignore a .nnet file's header")
    add("--column", action="append", metavar="NAME", help="of the CSV file; repeat it for a vector")
    add("--model", type=Path, metavar="MODEL", help="for --frames and --simulate; optional for --logs")
    add("--brightness", nargs=2, type=float, metavar=("LOW", "HIGH"), help="factors (--frames: 0.8 1.2)")
    add("--warmth", type=finite, metavar="W", help="the strongest tint, from 0 to 1 (--frames: 0.1)")
    add("--noise", type=finite, metavar="SD", help="on each pixel, in grey levels (--frames: 4)")
    laps = number(lambda value: 0 < value <= MAX_LAPS, f"a number above 0, and at most {MAX_LAPS}")
    add("--track", type=whole(), metavar="N", help="the simulator's layout (default: 0)")
    add("--laps", type=laps, metavar="L", help="of each run (default: 1)")
    add("--response", choices=("log", "slow", "stop"), help="to a flagged frame (default: slow; log is none)")


def _sample(arguments: argparse.Namespace) -> Output:
    started = time.perf_counter()
    source = next(name for name in _SOURCES if getattr(arguments, name) is not None)
    for option, sources in _BELONGS_TO.items():
        if getattr(arguments, option) is not None and source not in sources:
            raise InputError(f"--{option.replace('_', '-')} does not go with --{source}. Leave it out.")
    use_one_blas_thread()
    from dataclasses import asdict

    from lapproof.offline_verify.testing.sampling.guarantee import Target

    target = Target(arguments.delta, arguments.beta, arguments.method or "exact", arguments.epsilon)
    found, facts = _of_logs(arguments, target) if source == "logs" else _of_points(arguments, source, target)
    data = {
        "command": "sample",
        **asdict(found),
        **asdict(target),
        "epsilon": target.error if target.method == "dkw" else None,
        "samples_needed": target.samples_needed,
        **facts,
        "seconds": time.perf_counter() - started,
    }
    data |= {"question": _question(data), "findings": _findings(data)}
    lines = [f"{found.verdict.replace('_', ' ')}: {data['question']}", *data["findings"]]
    return Output(data, "\n".join(lines), EXIT_CODES[found.verdict])


def _of_points(
    arguments: argparse.Namespace, source: str, target: Target
) -> tuple[Assessment, dict[str, Any]]:
    import numpy as np

    from lapproof.cli.sample_sources import draw
    from lapproof.offline_verify.testing.sampling.guarantee import assess
    from lapproof.offline_verify.testing.sampling.sets import caveats

    drawn = draw(arguments, source, target)
    quantiles = np.quantile(drawn.distances, np.linspace(0, 1, 21), method="inverted_cdf")
    return assess(drawn.distances, target), {
        "set": str(drawn.shape),
        "source": drawn.source,
        "notes": [*drawn.notes, *caveats(drawn.shape)],
        "distance_quantiles": [value if math.isfinite(value) else None for value in quantiles.tolist()],
        **drawn.facts,
    }


def _of_logs(arguments: argparse.Namespace, target: Target) -> tuple[Assessment, dict[str, Any]]:
    from dataclasses import asdict

    from lapproof.offline_verify.testing.sampling.drives import assess_drives, read_drives
    from lapproof.offline_verify.workers.logs import LogReading
    from lapproof.vehicle.model.folder import load_model

    model = arguments.model and load_model(arguments.model)
    with open_workers(arguments) as workers, progress_bars() as progress:
        drives = read_drives(arguments.logs, model, LogReading(workers, progress))
    notes = [
        f"{each.log}: {each.share_inside:.2%} of {each.frames:,} frames"
        + " (the log is incomplete, and what it lost is not counted)" * (not each.complete)
        for each in drives
    ]
    notes.append("The bounds hold if the drives are independent, and like those to come.")
    if model and (problem := model.proof_problem()):
        notes.append(f"Nothing is known to hold in this domain: {problem}.")
    return assess_drives([each.share_inside for each in drives], target), {
        "method": "hoeffding",
        "set": f"inside the domain of {arguments.model or 'the model that drove'}",
        "source": "whole drives",
        "notes": notes,
        "distance_quantiles": None,
        "logs": [asdict(each) for each in drives],
    }


def _question(data: Mapping[str, Any]) -> str:
    stopped = data.get("stopped_runs")
    return (
        f"{data['set']} with probability {1 - data['delta']:.15g}, at confidence {1 - data['beta']:.15g}"
        + (f"; {stopped:,} of {data['samples']:,} runs were STOPPED early" if stopped else "")
    )


def _findings(data: Mapping[str, Any]) -> list[str]:
    (low, high), theta = data["probability"], data["theta"]
    counted = "on average" if data["inside"] is None else f"({data['inside']:,})"
    lines = [
        f"Samples: {data['samples']:,}, of {data['source']}.",
        f"Inside: {100 * data['share_inside']:.6g}% {counted}.",
        f"The probability is at least {math.floor(1e6 * low) / 1e6:g} and at most "
        f"{math.ceil(1e6 * high) / 1e6:g} ({data['method']}). This is an estimate, and no proof.",
    ]
    if data["reason"]:
        lines.append(data["reason"][0].upper() + data["reason"][1:] + ".")
    if theta is not None:
        change = "grown by that, the set meets the target" if theta > 0 else "the set may shrink by that much"
        lines.append(f"theta = {theta:.6g}: {change}.")
    return [*lines, *data["notes"]]
