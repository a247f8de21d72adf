"""`lapproof explore` and `lapproof coverage`."""

from __future__ import annotations

import argparse
import math
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lapproof.cli.command import Commands, Output, add_command
from lapproof.cli.options import (
    add_model,
    add_seed,
    add_workers,
    number,
    open_workers,
    positive,
    seconds,
    use_one_blas_thread,
    whole,
)
from lapproof.cli.train import require_training_extra

DEFAULT_SECONDS = 60.0
NETWORK = "a model's folder, or a plain ONNX file"
SEEDS = "a recording, or a CSV file for a network on features"

_share = number(lambda value: 0 < value <= 1, "a share above 0, and at most 1")
_weight = number(lambda value: 0 <= value <= 1e6, "a number from 0 to 1e6")
_threshold = number(lambda value: 0 <= value < 1, "a number from 0, and below 1")


def register(commands: Commands) -> None:
    explore = add_command(
        commands,
        "explore",
        _explore,
        "generate frames on which a model fails, and on which its monitor stays quiet",
        "lapproof explore m1 --seeds mycar/day2 --out found --seconds 60",
    )
    add = explore.add_argument
    add(
        "models", type=Path, nargs="+", metavar="MODEL", help=f"{NETWORK}; several are set against each other"
    )
    add("--seeds", type=Path, required=True, metavar="DATA", help=SEEDS)
    add("--out", type=Path, required=True, metavar="DIR", help="the folder to create")
    add(
        "--seconds",
        type=seconds,
        metavar="S",
        help="stop after this long (default: 60, unless --count is given)",
    )
    add(
        "--count",
        type=whole(1, 100_000),
        metavar="N",
        help="stop after this many seeds, so that a run repeats",
    )
    add_seed(explore)
    _add_changes(explore)
    _add_search(explore)
    coverage = add_command(
        commands,
        "coverage",
        _coverage,
        "measure the share of a network's neurons that recordings switch on",
        "lapproof coverage m1 mycar/data",
    )
    add_model(coverage, NETWORK)
    coverage.add_argument("data", type=Path, nargs="+", metavar="DATA", help=SEEDS)
    _add_common(explore)
    _add_common(coverage)


def _add_common(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--threshold", type=_threshold, metavar="T", help="a neuron is on above this (default: 0.25)")
    add(
        "--preset",
        choices=("rgb", "donkey", "jetracer", "jetbot"),
        help="how a plain ONNX file's pictures are scaled, as for 'import' (default: rgb)",
    )
    add_workers(parser)


def _add_changes(explore: argparse.ArgumentParser) -> None:
    add = explore.add_argument_group("what may change").add_argument
    add(
        "--constraints",
        nargs="+",
        action="extend",
        choices=("lighting", "rectangle", "dirt", "features"),
        metavar="NAME",
        help="any of lighting, rectangle and dirt; or features (default: all that suit the input)",
    )
    add(
        "--levels",
        dest="brightness",
        type=whole(1, 255),
        metavar="N",
        help="of brightness, up or down (default: 40)",
    )
    add("--rectangle", type=_share, metavar="SHARE", help="of the frame, at most (default: 0.05)")
    add("--dirt", type=_share, metavar="SHARE", help="of the frame, at most (default: 0.01)")
    add("--added", type=whole(1, 10_000), metavar="N", help="features that may go from 0 to 1 (default: 10)")
    add(
        "--addable",
        type=whole(),
        nargs="+",
        action="extend",
        metavar="COLUMN",
        help="the features that may, counted from 0 (default: all that are binary)",
    )
    add = explore.add_argument_group("what is a failure").add_argument
    add("--failure-px", type=whole(1, 223), metavar="PX", help="a waypoint that moves further (default: 20)")
    add("--harmless-px", type=whole(0, 223), metavar="PX", help="up to this a frame is harmless (default: 5)")
    add("--task", choices=("regression", "classifier"), help="of plain files (default: by their outputs)")
    add("--output-index", type=whole(), metavar="N", help="the output of a plain regression (default: 0)")
    add("--tolerance", type=positive, metavar="X", help="how far that output may move (default: 0.2)")


def _add_search(explore: argparse.ArgumentParser) -> None:
    add = explore.add_argument_group("the search").add_argument
    add("--difference-weight", type=_weight, metavar="W", help="on moving one network's answer (default: 1)")
    add("--coverage-weight", type=_weight, metavar="W", help="on neurons not yet covered (default: 1)")
    add("--monitor-weight", type=_weight, metavar="W", help="on keeping the monitor quiet (default: 4)")
    add("--step", type=whole(1, 255), metavar="LEVELS", help="of lighting and rectangles (default: 25)")
    add("--steps", type=whole(1, 10_000), metavar="N", help="for each seed and constraint (default: 12)")
    add("--worst", action="store_true", help="use every step, and keep each seed's largest failure")
    add("--fresh", action="store_true", help="search every seed by itself, and copy no rectangle")
    add("--batch", type=whole(1, 256), metavar="N", help="seeds that are searched together (default: 4)")


def _explore(arguments: argparse.Namespace) -> Output:
    started_s = time.monotonic()
    use_one_blas_thread()
    if not arguments.cluster:
        require_training_extra("Exploring", ("torch",))
    from dataclasses import fields

    from lapproof.cli.terminal import progress_bars
    from lapproof.offline_verify.testing.explore.models import load_models
    from lapproof.offline_verify.testing.explore.run import MAX_SEEDS, Budget, explore
    from lapproof.offline_verify.testing.explore.settings import Search

    given = {
        each.name: value for each in fields(Search) if (value := getattr(arguments, each.name)) is not None
    }
    limit_s = arguments.seconds or (math.inf if arguments.count else DEFAULT_SECONDS)
    budget = Budget(limit_s, arguments.count or MAX_SEEDS, started_s)
    subjects = load_models(arguments.models, arguments.preset)
    source, out, search = arguments.seeds, arguments.out, Search(**given)
    with open_workers(arguments, fresh=True) as workers, progress_bars() as progress, _one_stop() as hold:
        explored = explore(subjects, source, out, search, budget, workers, progress, before_writing=hold)
    data = explored.as_json() | {"out": str(arguments.out)}
    return Output(data, "\n".join([*_summary(data, explored.stored.limit), *_next_steps(data, arguments)]))


@contextmanager
def _one_stop() -> Iterator[Callable[[], None]]:
    """SIGTERM and SIGHUP act as Ctrl-C. All are ignored after the first, or a call of what is yielded."""
    stops = [
        each
        for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(each) != signal.SIG_IGN
    ]

    def hold() -> None:
        for each in stops:
            signal.signal(each, signal.SIG_IGN)

    def stop(*_: object) -> None:
        hold()
        raise KeyboardInterrupt

    earlier = {each: signal.signal(each, stop) for each in stops}
    try:
        yield hold
    finally:
        for each, handler in earlier.items():
            signal.signal(each, handler)


def _summary(data: Mapping[str, Any], limit: float) -> list[str]:
    from lapproof.offline_verify.review.report.advice import count

    monitored = data["kind"] == "waypoint"
    failure = {
        "waypoint": f"the waypoint moves by more than {limit:g} px",
        "regression": f"the output moves by more than {limit:g}",
        "classifier": "the class changes",
    }[data["kind"]] + ", and the networks disagree" * (len(data["models"]) > 1)
    lines = [
        "Interrupted. " * (data["stopped_by"] == "interrupt")
        + f"Searched {count(data['searched'], 'seed')} in {data['seconds']:.1f} s, "
        + f"and found {count(data['found'], 'failure')} on {data['failing_seeds']:,} of them: {failure}."
    ]
    if not data["seeds"] and data["stopped_by"] == "seconds":
        lines.append("The time ran out before any seed was done. Give more --seconds.")
    if data["disagreed"]:
        lines.append(f"Passed over {count(data['disagreed'], 'seed')} with no agreed answer to begin with.")
    if monitored and data["found"]:
        lines.append(
            f"Silent, with the monitor quiet: {data['silent']:,}, on {data['silent_rate']:.0%} of the seeds."
        )
    if data["copied"]:
        lines.append(f"With a rectangle copied from another seed: {data['copied']:,}. --fresh copies none.")
    if data["constraints"]:
        lines += ["", "Constraint    seeds   failures" + "   silent" * monitored]
    for name, counts in data["constraints"].items():
        lines.append(
            f"  {name:<10}{counts['searched']:>7}{counts['found']:>11}" + f"{counts['silent']:>9}" * monitored
        )
    before, after = data["coverage_before"], data["coverage_after"]
    return [
        *lines,
        "",
        f"Neuron coverage: {before:.1%} by the seeds, and {after:.1%} with what was generated.",
    ]


def _next_steps(data: Mapping[str, Any], arguments: argparse.Namespace) -> list[str]:
    from lapproof.offline_verify.review.report.commands import gallery_command, tuning_command

    lines = [f"Wrote {arguments.out}"]
    if data["found"] and data["kind"] == "waypoint":
        lines.append(f"To see the failures: {gallery_command(arguments.out)}")
        lines.append(f"To tune a fitted head on them: {tuning_command(arguments.models[0], arguments.out)}")
    return lines


def _coverage(arguments: argparse.Namespace) -> Output:
    use_one_blas_thread()
    from lapproof.cli.terminal import progress_bars
    from lapproof.offline_verify.testing.explore.coverage import measure_coverage
    from lapproof.offline_verify.testing.explore.models import load_models
    from lapproof.offline_verify.testing.explore.settings import Search

    (subject,) = load_models([arguments.model], arguments.preset)
    threshold = Search.threshold if arguments.threshold is None else arguments.threshold
    with open_workers(arguments, fresh=True) as workers, progress_bars() as progress:
        data = measure_coverage(subject, arguments.data, threshold, workers, progress)
    width = max(len(layer["name"]) for layer in data["layers"])
    lines = [
        f"Neuron coverage is {data['coverage']:.1%}: {data['covered']} of {data['neurons']} neurons are "
        f"above {threshold:g} on at least one of {data['frames']} inputs.",
        *[f"Damaged frames that were skipped: {data['damaged_frames']}."] * bool(data["damaged_frames"]),
        "",
        *(f"  {each['name']:<{width}}{each['covered']:>6} of {each['neurons']}" for each in data["layers"]),
    ]
    return Output(data, "\n".join(lines))
