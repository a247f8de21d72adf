"""From the arguments of `lapproof sample` to signed distances. Only its handler imports this."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lapproof.cli.options import open_workers
from lapproof.cli.terminal import progress_bars
from lapproof.errors import InputError
from lapproof.offline_verify.spec.network import Array
from lapproof.offline_verify.testing.sampling.guarantee import Target
from lapproof.offline_verify.testing.sampling.sets import Ball, Polytope, Shape, signed_distances

_DISTURBANCES = ("brightness", "warmth", "noise")


@dataclass(frozen=True, eq=False)
class Drawn:
    shape: Shape
    distances: Array
    source: str
    notes: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)


def draw(arguments: argparse.Namespace, source: str, target: Target) -> Drawn:
    if arguments.norm is not None and not arguments.ball:
        raise InputError("--norm is the norm of --ball. Leave it out.")
    if source == "outputs":
        return _from_file(arguments, target)
    sampler = {"network": _from_network, "frames": _from_frames, "simulate": _from_simulator}[source]
    return sampler(arguments, target.count(arguments.samples), np.random.default_rng(arguments.seed))


def _shape(arguments: argparse.Namespace, outputs: int) -> Shape:
    if arguments.set:
        from lapproof.offline_verify.testing.sampling.sets import read_set

        shape = read_set(arguments.set)
    elif arguments.ball and len(arguments.ball[1]) == 1:
        centre, (radius,) = arguments.ball
        shape = Ball(centre, radius, 2 if arguments.norm is None else arguments.norm)
    elif getattr(arguments, "class") is not None:
        shape = Polytope.of_class(getattr(arguments, "class"), outputs)
    else:
        raise InputError("give the set: --ball CENTRE RADIUS with one radius, --class K or --set FILE.")
    if outputs:
        signed_distances(shape, np.zeros((1, outputs)))  # refuses a mismatch before the long work
    return shape


def _measure(shape: Shape, batches: Iterable[Array], count: int) -> tuple[Array, list[str]]:
    distances, done = np.empty(count), 0
    with progress_bars() as progress:
        for batch in batches:
            distances[done : done + len(batch)] = signed_distances(shape, batch)
            done += len(batch)
            progress("Measuring", done, count)
    lost = np.count_nonzero(np.isinf(distances))
    return distances, [f"Samples that are not finite count as outside: {lost:,}."] * bool(lost)


def _from_file(arguments: argparse.Namespace, target: Target) -> Drawn:
    from lapproof.offline_verify.testing.sampling.outputs import read_outputs

    # Unnamed columns must match the set exactly, or a column of run numbers could pass for an output.
    width = None if getattr(arguments, "class") is not None else _shape(arguments, 0).dimensions or 1
    assumed: list[str] = []
    with progress_bars() as progress:
        progress("Reading", 0, None)
        rows = read_outputs(arguments.outputs, arguments.column or (), width, assumed.append)
    count = target.count(len(rows) if arguments.samples is None else arguments.samples)
    if count > len(rows):
        raise InputError(f"{arguments.outputs}: it has only {len(rows):,} samples. Lower --samples.")
    shape = _shape(arguments, rows.shape[1])
    distances, notes = _measure(shape, np.array_split(rows[:count], 1 + count // 10_000), count)
    notes.append("This holds if the rows are independent draws, and their number was fixed beforehand.")
    return Drawn(shape, distances, str(arguments.outputs), [*assumed, *notes])


def _from_network(arguments: argparse.Namespace, count: int, random: np.random.Generator) -> Drawn:
    from lapproof.offline_verify.testing.sampling.networks import Distribution, open_network

    given = [
        Distribution(kind, *map(np.array, getattr(arguments, kind)))
        for kind in ("normal", "uniform", "cauchy")
        if getattr(arguments, kind)
    ]
    if len(given) != 1:
        raise InputError("give the inputs' distribution with one of --normal, --uniform and --cauchy.")
    network = open_network(arguments.network, not arguments.no_normalise)
    shape = _shape(arguments, network.outputs)
    distances, notes = _measure(shape, network.sample(given[0], count, random), count)
    return Drawn(shape, distances, f"{arguments.network} on inputs from {given[0]}", notes)


def _given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    if not arguments.model:
        raise InputError("name the model that is to be sampled, with --model MODEL.")
    return {name: getattr(arguments, name) for name in names if getattr(arguments, name) is not None}


def _from_frames(arguments: argparse.Namespace, count: int, random: np.random.Generator) -> Drawn:
    from lapproof.offline_verify.testing.sampling.camera import EVERYDAY, ONE_CORE, sample_frames
    from lapproof.vehicle.pilot import Pilot
    from lapproof.vehicle.recordings import open_recording

    shape, disturbance = _shape(arguments, 1), replace(EVERYDAY, **_given(arguments, *_DISTURBANCES))
    pilot, recording = Pilot.load(arguments.model, inference=ONE_CORE), open_recording(arguments.frames)
    with open_workers(arguments, fresh=True) as workers, progress_bars() as progress:
        shifts = sample_frames(pilot, recording, disturbance, count, random, progress, workers)
    distances, notes = _measure(shape, [shifts.pixels[:, None]], count)
    notes.append(f"The monitor flagged {shifts.flagged_share:.1%} of the disturbed frames.")
    notes.append("Frames were drawn at random, so this is about that recording and not about other drives.")
    source = f"the waypoint's shift in pixels on {arguments.frames}, with {disturbance}"
    return Drawn(shape, distances, source, notes, {"flagged_share": shifts.flagged_share})


def _from_simulator(arguments: argparse.Namespace, count: int, random: np.random.Generator) -> Drawn:
    from lapproof.offline_verify.testing.sampling.camera import ONE_CORE, Disturbance
    from lapproof.offline_verify.testing.sampling.laps import Course, drive_many
    from lapproof.vehicle.pilot import Pilot

    shape, disturbance = _shape(arguments, 1), Disturbance(**_given(arguments, *_DISTURBANCES))
    course, pilot, runs = (
        Course(**_given(arguments, "track", "laps", "response")),
        Pilot.load(arguments.model, inference=ONE_CORE),
        [],
    )
    with open_workers(arguments, fresh=True) as workers, progress_bars() as progress:
        seeds = (int(random.integers(2**63)) for _ in range(count))
        for run in drive_many(pilot, course, disturbance, seeds, workers):
            runs.append(run)
            progress("Driving", len(runs), count)
    worst_m = np.array([[run.worst_m] for run in runs])
    facts = {
        "flagged_runs": sum(run.flagged for run in runs),
        "stopped_runs": sum(run.stopped for run in runs),
        "lost_runs": int(np.isinf(worst_m).sum()),
    }
    notes = [
        "Runs flagged: {flagged_runs}. Stopped early, and measured until at rest: {stopped_runs}. "
        "Left the lane or got nowhere, and outside any set: {lost_runs}.".format(**facts),
        "This is about the simulator, whose pictures are cleaner than a camera's.",
    ]
    source = (
        f"the furthest from the centre line, in metres, over {course.laps:g} "
        f"lap{'s' * (course.laps != 1)} of track {course.track}, with {disturbance}, "
        f"and the response '{course.response}'"
    )
    return Drawn(shape, signed_distances(shape, worst_m), source, notes, facts)
