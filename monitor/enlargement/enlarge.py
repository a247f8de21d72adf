"""Widening the bounds with what drives have logged, holding back what looks like trouble."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from lapproof.errors import InputError
from lapproof.monitor.bounds import Bounds
from lapproof.monitor.box import moved_neurons, widened
from lapproof.monitor.detectors.mahalanobis import MahalanobisDetector
from lapproof.monitor.enlargement.acceptance import parse_acceptance
from lapproof.monitor.enlargement.extremes import NewPoints, Point, values_of
from lapproof.monitor.enlargement.quarantine import (
    Fate,
    Policy,
    TriagedIncident,
    TriageResult,
    count_flagged,
    triage,
)
from lapproof.monitor.log.reader import Log, Loss, fullest_copy

T = TypeVar("T")


class EachLog(Protocol):
    def __call__(
        self, function: Callable[..., T], folders: Sequence[Path], *common: Any
    ) -> Iterator[tuple[int, T]]:
        """Each folder's number and `function(Log(folder), *common)`, in any order."""


def one_by_one(function: Callable[..., T], folders: Sequence[Path], *common: Any) -> Iterator[tuple[int, T]]:
    return enumerate(function(Log(folder), *common) for folder in folders)


class Origin(NamedTuple):
    log: str
    frame: int


@dataclass(frozen=True, eq=False)
class Enlargement:
    bounds: Bounds
    widened_neurons: int  # of the domain
    widened_early_neurons: int
    held_back: list[TriagedIncident]
    accepted: list[TriagedIncident]  # taken in on a person's word
    ordinary: list[TriagedIncident]  # taken in unasked
    frames_taken_in: int  # flagged by the old bounds, or in the old domain's buffer
    widening_frames: dict[str, list[int]]  # for each log, those of them that widen the domain
    lower_set_by: dict[int, Origin]  # for each Flatten neuron whose lower bound moved, the frame that set it
    upper_set_by: dict[int, Origin]
    losses: dict[str, list[Loss]]  # for each damaged log, what could not be read


def enlarge(
    bounds: Bounds,
    backbone_digest: str,
    logs: Sequence[Path],
    accept: Collection[str] = (),
    accept_all: bool = False,
    each_log: EachLog = one_by_one,
    sees_crashes: bool = True,
) -> Enlargement:
    """Take the logs' new frames into `bounds`, except those near trouble that nobody accepted.

    `accept` has incidents' ids, and ranges written as LOG:FIRST-LAST. Without an early check that
    `sees_crashes`, every incident is trouble.
    """
    folders = _distinct(logs, backbone_digest)
    policy = Policy(parse_acceptance(accept, accept_all, folders), sees_crashes)
    names = {log: str(folder) for log, folder in folders.items()}

    def read(envelope: MahalanobisDetector | None) -> tuple[dict[str, TriageResult], NewPoints]:
        found, intake = {}, NewPoints()
        for number, (judgement, part) in each_log(triage, [*folders.values()], bounds, policy, envelope):
            found[number], intake = judgement, intake.joined(part, bounds)
        return {name: found[number] for number, name in enumerate(names.values())}, intake

    judged, intake = read(bounds.envelope)
    _require_found(policy.accepted.incidents.difference(*(one.found for one in judged.values())), logs)

    def listed(fate: Fate) -> list[TriagedIncident]:
        # A cluster's worker reads a copy, under another name.
        return [
            dataclasses.replace(each, log=name)
            for name, one in judged.items()
            for each in one.incidents[fate]
        ]

    new, rest = _holding(bounds, intake), intake
    while rest.sampled and new.envelope:  # centres chosen from a sample may leave some frames outside
        if (rest := read(new.envelope)[1]).unfamiliar:
            new = dataclasses.replace(new, envelope=new.envelope.holding(values_of(rest.unfamiliar)))
    return Enlargement(
        bounds=new,
        widened_neurons=moved_neurons(bounds.domain, new.domain),
        widened_early_neurons=moved_neurons([bounds.early], [new.early]) if bounds.early and new.early else 0,
        held_back=listed("held"),
        accepted=listed("accepted"),
        ordinary=listed("ordinary"),
        frames_taken_in=sum(one.frames_taken_in for one in judged.values()),
        widening_frames={name: one.widening_frames for name, one in judged.items()},
        lower_set_by=_set_by(intake.features, names, -1, new.flatten.lower != bounds.flatten.lower),
        upper_set_by=_set_by(intake.features, names, 1, new.flatten.upper != bounds.flatten.upper),
        losses={name: one.losses for name, one in judged.items() if one.losses},
    )


def still_flagged(
    held: Sequence[TriagedIncident], bounds: Bounds, each_log: EachLog = one_by_one
) -> list[int]:
    """How many frames of each held-back incident the new `bounds` flag."""
    by_folder = {folder: list(parts) for folder, parts in groupby(held, lambda each: Path(each.log))}
    by_id = {Log(folder).id: parts for folder, parts in by_folder.items()}
    counts = dict(each_log(count_flagged, [*by_folder], bounds, by_id))
    return [count for number in range(len(by_folder)) for count in counts[number]]


def _require_found(missing: Collection[str], logs: Sequence[Path]) -> None:
    if missing:
        where = ", ".join(map(str, logs)) if 0 < len(logs) < 5 else "any log given"
        raise InputError(
            f"No incident '{min(missing)}' in {where}. Take the id from what 'lapproof verify --logs' holds "
            "back or from 'lapproof inspect', or give frames as FOLDER:FIRST-LAST."
        )


def _holding(bounds: Bounds, intake: NewPoints) -> Bounds:
    if not intake.features:
        return bounds
    bounds = bounds.with_domain(widened(bounds.domain, values_of(intake.features), bounds.buffer))
    bounds = dataclasses.replace(bounds, patterns=intake.patterns)
    if bounds.early and intake.early:
        bounds = dataclasses.replace(bounds, early=widened([bounds.early], values_of(intake.early))[0])
    if bounds.envelope and intake.unfamiliar:
        bounds = dataclasses.replace(bounds, envelope=bounds.envelope.holding(values_of(intake.unfamiliar)))
    return bounds


def _set_by(
    points: Sequence[Point], names: Mapping[str, str], sign: int, moved: NDArray[np.bool_]
) -> dict[int, Origin]:
    if not points:
        return {}
    furthest = [points[row] for row in np.argmax(sign * values_of(points), axis=0)]
    return {k: Origin(names[furthest[k].log], furthest[k].frame) for k in np.flatnonzero(moved).tolist()}


def _distinct(folders: Sequence[Path], backbone_digest: str) -> dict[str, Path]:
    """Each log's folder by its id. A wrong log is refused before any is read through; a copy counts once."""
    copies: dict[str, list[Path]] = {}
    for folder in map(Path, folders):
        log = Log(folder)
        if not log.id:
            raise InputError(f"{folder}: no part of this log can be read. Copy it again, or leave it out.")
        log.require_backbone(backbone_digest, "Replay the recording with this model, and give that log.")
        copies.setdefault(log.id, []).append(folder)
    return {log_id: fullest_copy(some) for log_id, some in copies.items()}
