"""Judging one log: which of its new frames are taken in, and which are held back as too near trouble."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from monitor.bounds import Bounds
from monitor.box import Activations
from monitor.check import EARLY, FLATTEN, FROZEN, NON_FINITE, PATTERN, Monitor
from monitor.envelope import Envelope
from monitor.errors import InputError
from monitor.incidents import LEAD_UP_NS, Incident, IncidentTracker
from monitor.intake import Intake, Point
from monitor.log.reader import Log, Loss
from monitor.log.records import FAILURE, FAULT, HARMLESS, MARK, TROUBLE, Event, FrameRecord
from monitor.widening import cores

ORDINARY = (FLATTEN, PATTERN)  # every other alarm is trouble, and so is any that a later release adds
REASONS = {
    NON_FINITE: "the network gave NaN or infinity",
    FAULT: "a device failed",
    MARK: "the operator marked it",
    EARLY: "the early check fired",
    FROZEN: "the camera froze",
    HARMLESS: "'explore' generated it",
    FAILURE: "'explore' found it to be a failure, which is never taken in",
}


@dataclass(frozen=True)
class Judgement:
    held_back: list[tuple[Incident, str]]  # each with its reason
    accepted: list[tuple[Incident, str]]
    frames_taken_in: int
    widening_frames: list[int]
    losses: list[Loss]


class _Novel(NamedTuple):
    """A finite frame that would change the bounds."""

    frame: int
    time_ns: int
    features: Activations
    early: Activations | None  # if the early tap is what was new
    widens: bool  # the domain
    incident: str | None  # None if it is not flagged, and only lies in the buffer


@dataclass(frozen=True)
class _Scan:
    incidents: list[Incident]
    novel: list[_Novel] = field(default_factory=list)
    gaps_ns: list[tuple[float, float]] = field(default_factory=list)  # where the log lost something
    losses: list[Loss] = field(default_factory=list)


def judge(
    log: Log, bounds: Bounds, wanted: Collection[str], accept_all: bool, envelope: Envelope | None
) -> tuple[Judgement, Intake]:
    scan = _scan(log, bounds)
    novel, held, held_back, accepted = {each.incident for each in scan.novel}, [], [], []
    for incident, reason in _reasons(scan, wanted):
        if incident.id in wanted or (accept_all and reason and incident.id in novel):
            accepted.append((incident, reason or ""))
        elif reason:
            held.append(incident)
            held_back += [(incident, reason)] * (incident.id in novel)
    taken = scan.novel if accept_all else _clear_of_trouble(scan, held, wanted)
    features = [Point(log.id, each.frame, each.features) for each in taken]
    early = [Point(log.id, each.frame, each.early) for each in taken if each.early is not None]
    widening = [each.frame for each in taken if each.widens]
    judgement = Judgement(held_back, accepted, len(taken), widening, scan.losses)
    return judgement, Intake.of(bounds, features, early, envelope)


def _scan(log: Log, bounds: Bounds) -> _Scan:
    monitor, tracker, inner = Monitor(bounds), IncidentTracker(log.id), cores(bounds.domain, bounds.buffer)
    scan = _Scan(tracker.incidents)
    time_ns, in_gap = -math.inf, False
    for item in log.read():
        if isinstance(item, FrameRecord):
            _require_sizes(item, bounds, log)
            time_ns = item.time_ns
            if in_gap:
                scan.gaps_ns[-1], in_gap = (scan.gaps_ns[-1][0], time_ns), False
            alarms = monitor.alarms(item.features, item.early)
            # The logged alarms count too: what fired on the car stays trouble when the bounds have grown.
            tracker.frame(item.number, item.time_ns, alarms + item.alarms)
            if item.generated:
                tracker.trouble(item.number, item.time_ns, item.generated)
            widens = not any(core.contains(item.features) for core in inner)
            if (alarms or widens) and NON_FINITE not in alarms and item.generated in (None, HARMLESS):
                early = item.early if EARLY in alarms else None
                incident = tracker.incidents[-1].id if alarms or item.generated else None
                scan.novel.append(_Novel(item.number, item.time_ns, item.features, early, widens, incident))
        elif isinstance(item, Event) and item.kind in TROUBLE:
            tracker.trouble(item.frame, item.time_ns, item.kind)
        elif isinstance(item, Loss) and item.records:
            scan.losses.append(item)
            if not in_gap:
                scan.gaps_ns.append((time_ns, math.inf))
            in_gap = True
    return scan


def _require_sizes(frame: FrameRecord, bounds: Bounds, log: Log) -> None:
    early_fits = bounds.early is None or (frame.early is not None and len(frame.early) == bounds.early.size)
    if not (early_fits and len(frame.features) == bounds.flatten.size):
        raise InputError(
            f"{log.folder}: frame {frame.number} has other neurons than this model's monitor. "
            "Replay the recording with this model, and give that log."
        )


def _trouble(scan: _Scan, accepted: Collection[str]) -> list[tuple[float, float, str]]:
    """The times near trouble that nobody accepted, and what each is near."""
    # A lost part may have held anything, and a log that ends abruptly may have ended at a wall.
    trouble = [(start, end, "a part of the log that is lost") for start, end in scan.gaps_ns]
    trouble += [
        (incident.start_ns, incident.end_ns, f"incident {incident.id}")
        for incident in scan.incidents
        if _own_reason(incident) and incident.id not in accepted
    ]
    # The seconds after count like those before: a quiet early check does not put the car back on the road.
    return [(start - LEAD_UP_NS, end + LEAD_UP_NS, name) for start, end, name in trouble]


def _reasons(scan: _Scan, accepted: Collection[str]) -> list[tuple[Incident, str | None]]:
    """Why each incident should be held back. Trouble that is accepted no longer holds its neighbours."""
    own = [_own_reason(incident) for incident in scan.incidents]
    starts, ends = [i.start_ns for i in scan.incidents], [i.end_ns for i in scan.incidents]
    for start_ns, end_ns, name in _trouble(scan, accepted):
        for near in range(bisect_left(ends, start_ns), bisect_right(starts, end_ns)):
            own[near] = own[near] or f"within {LEAD_UP_NS / 1e9:g} s of {name}"
    return list(zip(scan.incidents, own, strict=True))


def _own_reason(incident: Incident) -> str | None:
    causes = [REASONS.get(cause, f"alarm '{cause}'") for cause in incident.causes if cause not in ORDINARY]
    return " and ".join(causes) or None


def _clear_of_trouble(scan: _Scan, held: Sequence[Incident], accepted: Collection[str]) -> list[_Novel]:
    """A flagged frame shares its incident's fate. Any other must be away from trouble and what is held."""
    spans = [span[:2] for span in _trouble(scan, accepted)] + [(i.start_ns, i.end_ns) for i in held]
    starts, ends = np.sort(
        np.array([span for span in spans if span[0] <= span[1]], float).reshape(-1, 2), axis=0
    ).T
    times_ns = np.array([each.time_ns for each in scan.novel], float)
    near = np.searchsorted(starts, times_ns, "right") > np.searchsorted(ends, times_ns, "left")
    ids = {incident.id for incident in held}
    return [
        each
        for each, is_near in zip(scan.novel, near, strict=True)
        if (each.incident not in ids if each.incident else not is_near)
    ]
