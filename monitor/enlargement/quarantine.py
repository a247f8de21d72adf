"""Judging one log: which of its new frames are taken in, and which are held back as too near trouble."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import Literal, NamedTuple

import numpy as np

from lapproof.errors import InputError
from lapproof.monitor.bounds import Bounds
from lapproof.monitor.box import Activations, cores
from lapproof.monitor.detectors.mahalanobis import MahalanobisDetector
from lapproof.monitor.enlargement.acceptance import Acceptance, FrameRange
from lapproof.monitor.enlargement.extremes import NewPoints, Point
from lapproof.monitor.incidents import LEAD_UP_NS, Incident, IncidentTracker
from lapproof.monitor.log.reader import Log, Loss
from lapproof.monitor.log.records import (
    FAILURE,
    FAULT,
    HARMLESS,
    MARK,
    TROUBLE,
    Event,
    FrameRecord,
    stopped_by,
)
from lapproof.monitor.monitor import EARLY, FLATTEN, FROZEN, NON_FINITE, PATTERN, Monitor
from lapproof.monitor.motion import changes_of, standstills, still_below

BENIGN_ALARMS = (FLATTEN, PATTERN)  # every other alarm is trouble, and so is any that a later release adds
REASONS = {
    NON_FINITE: "the network gave NaN or infinity",
    FAULT: "a device failed",
    MARK: "the operator marked it",
    EARLY: "the early check fired",
    FROZEN: "the camera froze",
    HARMLESS: "'explore' generated it",
    FAILURE: "'explore' found it to be a failure, which is never taken in",
}
SAMPLED_NEURONS = 64
BRISK_FRAMES = 2400  # before an event, that show how fast the picture changes while the car drives
NO_EARLY_CHECK = "this model has no early check that could tell it from a crash"


Fate = Literal["ordinary", "accepted", "held"]


@dataclass(frozen=True)
class TriagedIncident:
    """An incident or a part of one, and why it was held back or would have been."""

    id: str
    log: str  # the folder, as it was given
    first: int
    last: int
    reason: str  # empty for ordinary driving
    frames: int  # those in it that are new to the bounds
    flagged: int  # those of them that the bounds flag; the rest lie in the buffer


@dataclass(frozen=True)
class Policy:
    accepted: Acceptance = field(default_factory=Acceptance)
    sees_crashes: bool = True  # whether the early check can be trusted to fire in one


@dataclass(frozen=True)
class TriageResult:
    incidents: dict[Fate, list[TriagedIncident]]
    frames_taken_in: int  # of those incidents, and frames that were not flagged
    widening_frames: list[int]
    losses: list[Loss]
    found: set[str]  # the accepted ids that are in this log


class _Novel(NamedTuple):
    """A finite frame that would change the bounds."""

    frame: int
    time_ns: int
    features: Activations
    early: Activations | None  # if the early tap is what was new
    widens: bool  # the domain
    flagged: bool
    incident: str | None  # None if it only lies in the buffer


class _Moment(NamedTuple):
    """As much of a frame as tells whether the car stood."""

    number: int
    time_ns: int
    stopped: bool  # by the supervisor
    sample: Activations  # of its Flatten neurons


@dataclass
class _Scan:
    incidents: list[Incident]
    novel: list[_Novel] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)  # marks, faults and stops
    gaps_ns: list[tuple[float, float]] = field(default_factory=list)  # where the log lost something
    losses: list[Loss] = field(default_factory=list)
    frames: list[_Moment] = field(default_factory=list)


class _Span(NamedTuple):
    start_ns: float
    end_ns: float
    name: str


class _Spans:
    """Stretches of time, each with a name. They may overlap.

    The seconds after one count like those before: a quiet early check does not put the car back on the road.
    """

    def __init__(self, spans: Iterable[_Span], margin_ns: int = LEAD_UP_NS) -> None:
        self._spans, self._margin_ns = sorted(spans), margin_ns
        self._reach_ns = list(accumulate((span.end_ns for span in self._spans), max))

    def near(self, start_ns: float, end_ns: float) -> str | None:
        """The name of the earliest one within the margin of this stretch."""
        first = bisect_left(self._reach_ns, start_ns - self._margin_ns)
        if first < len(self._spans) and self._spans[first].start_ns <= end_ns + self._margin_ns:
            return self._spans[first].name
        return None


class _Rules:
    """The fate of each new frame of one log, by the rules of docs/monitor.md."""

    def __init__(
        self, scan: _Scan, accepted: Acceptance, ranges: Sequence[FrameRange], sees_crashes: bool
    ) -> None:
        self._accepted, self._ranges = accepted, ranges
        own = {each.id: _own_reason(each, sees_crashes) for each in scan.incidents}
        # What a person or a device has reported. Only a range of frames overrules it.
        reported = [*_with_stands(scan, [each for each in scan.events if stopped_by(each) != "monitor"])]
        self._reported = _Spans(reported)
        # A lost part may have held anything, and a log that ends abruptly may have ended at a wall.
        trouble = [_Span(*gap, "a part of the log that is lost") for gap in scan.gaps_ns]
        trouble += [_during(each) for each in scan.incidents if own[each.id]]
        trouble += [*reported, *(_at(each) for each in scan.events if stopped_by(each) == "monitor")]
        self._trouble = _Spans(trouble)
        self._reasons = {
            each.id: own[each.id] or _near(self._trouble, each.start_ns, each.end_ns)
            for each in scan.incidents
        }
        doubtful = [each for each in scan.incidents if self._reasons[each.id]]
        self._in_doubt = _Spans(map(_during, doubtful), margin_ns=0)
        self._vouched = _Spans(
            (_during(each) for each in doubtful if each.id in accepted.incidents), margin_ns=0
        )

    def fate(self, frame: _Novel) -> tuple[Fate, str]:
        """What becomes of the frame, and why it is or would have been held back."""
        moment = frame.time_ns, frame.time_ns
        if frame.incident:
            reason, vouched = self._reasons[frame.incident], frame.incident in self._accepted.incidents
        else:
            reason = _near(self._trouble, *moment) or _near(self._in_doubt, *moment)
            vouched = self._vouched.near(*moment) is not None
        if not reason:
            return "ordinary", ""
        reported = _near(self._reported, *moment)
        if any(each.first <= frame.frame <= each.last for each in self._ranges):
            return "accepted", reported or reason
        if not (vouched or self._accepted.everything):
            return "held", reason
        return ("held", reported) if reported else ("accepted", reason)


def triage(
    log: Log, bounds: Bounds, policy: Policy, envelope: MahalanobisDetector | None
) -> tuple[TriageResult, NewPoints]:
    """Sort a log's new frames, and gather those taken in. `envelope` is that of `bounds`, or a later one."""
    scan = _scan(log, bounds)
    ranges = [each for each in policy.accepted.ranges if each.log == log.id]
    for each in ranges:
        _require_frames(each, scan, log)
    rules = _Rules(scan, policy.accepted, ranges, bounds.early is not None and policy.sees_crashes)
    fates = [(each, *rules.fate(each)) for each in scan.novel]
    taken = [each for each, fate, _ in fates if fate != "held"]
    judgement = TriageResult(
        incidents=_by_fate(scan, fates, str(log.folder)),
        frames_taken_in=len(taken),
        widening_frames=[each.frame for each in taken if each.widens],
        losses=scan.losses,
        found={each.id for each in scan.incidents} & policy.accepted.incidents,
    )
    features = [Point(log.id, each.frame, each.features) for each in taken]
    early = [Point(log.id, each.frame, each.early) for each in taken if each.early is not None]
    return judgement, NewPoints.of(bounds, features, early, envelope)


def count_flagged(log: Log, bounds: Bounds, parts: Mapping[str, Sequence[TriagedIncident]]) -> list[int]:
    """How many frames `bounds` flag in each of `parts[log.id]`, which are in order."""
    monitor, own = Monitor(bounds), parts[log.id]
    counts, lasts = [0] * len(own), [each.last for each in own]
    for frame in log.frames():
        index = bisect_left(lasts, frame.number)
        if index < len(own) and own[index].first <= frame.number:
            alarms = monitor.alarms(frame.features, frame.early)
            counts[index] += bool(alarms) and _could_be_learnt(frame, alarms)
    return counts


def _by_fate(
    scan: _Scan, fates: Iterable[tuple[_Novel, Fate, str]], log: str
) -> dict[Fate, list[TriagedIncident]]:
    """Each incident with new frames: whole, or in parts where their fates differ."""
    listed: dict[Fate, list[TriagedIncident]] = {"ordinary": [], "accepted": [], "held": []}
    incidents = {each.id: each for each in scan.incidents}
    for name, its_own in groupby((each for each in fates if each[0].incident), lambda each: each[0].incident):
        parts = [(key, [each[0] for each in part]) for key, part in groupby(its_own, lambda each: each[1:])]
        whole = incidents[str(name)]
        for (fate, reason), frames in parts:
            first, last = (frames[0].frame, frames[-1].frame) if len(parts) > 1 else (whole.first, whole.last)
            flagged = sum(each.flagged for each in frames)
            listed[fate].append(TriagedIncident(whole.id, log, first, last, reason, len(frames), flagged))
    return listed


def _scan(log: Log, bounds: Bounds) -> _Scan:
    monitor, tracker, inner = Monitor(bounds), IncidentTracker(log.id), cores(bounds.domain, bounds.buffer)
    scan = _Scan(tracker.incidents)
    time_ns, in_gap = -math.inf, False
    for item in log.read():
        if isinstance(item, FrameRecord):
            _require_sizes(item, bounds, log)
            sample = item.features[:: len(item.features) // SAMPLED_NEURONS + 1].copy()
            scan.frames.append(_Moment(item.number, item.time_ns, item.mode == "stopped", sample))
            time_ns = item.time_ns
            if in_gap:
                scan.gaps_ns[-1], in_gap = (scan.gaps_ns[-1][0], time_ns), False
            alarms = monitor.alarms(item.features, item.early)
            # The logged alarms count too: what fired on the car stays trouble when the bounds have grown.
            tracker.frame(item.number, item.time_ns, alarms + item.alarms)
            if item.generated:
                tracker.trouble(item.number, item.time_ns, item.generated)
            widens = not any(core.contains(item.features) for core in inner)
            if (alarms or widens) and _could_be_learnt(item, alarms):
                early = item.early if EARLY in alarms else None
                incident = tracker.incidents[-1].id if alarms or item.generated else None
                scan.novel.append(
                    _Novel(item.number, item.time_ns, item.features, early, widens, bool(alarms), incident)
                )
        elif isinstance(item, Event) and item.kind in TROUBLE:
            tracker.trouble(item.frame, item.time_ns, item.kind)
            scan.events.append(item)
        elif isinstance(item, Event) and stopped_by(item):
            scan.events.append(item)
        elif isinstance(item, Loss) and item.records:
            scan.losses.append(item)
            if not in_gap:
                scan.gaps_ns.append((time_ns, math.inf))
            in_gap = True
    return scan


def _could_be_learnt(frame: FrameRecord, alarms: Sequence[str]) -> bool:
    return NON_FINITE not in alarms and frame.generated in (None, HARMLESS)


def _require_sizes(frame: FrameRecord, bounds: Bounds, log: Log) -> None:
    early_fits = bounds.early is None or (frame.early is not None and len(frame.early) == bounds.early.size)
    if not (early_fits and len(frame.features) == bounds.flatten.size):
        raise InputError(
            f"{log.folder}: frame {frame.number} has other neurons than this model's monitor. "
            "Replay the recording with this model, and give that log."
        )


def _require_frames(wanted: FrameRange, scan: _Scan, log: Log) -> None:
    numbers = [each.number for each in scan.frames]
    if not any(wanted.first <= number <= wanted.last for number in numbers):
        has = f"frames {min(numbers)} to {max(numbers)}" if numbers else "no frames"
        raise InputError(
            f"{log.folder}: has {has}, and none from {wanted.first} to {wanted.last}. Check the range."
        )


def _own_reason(incident: Incident, sees_crashes: bool) -> str:
    causes = [
        REASONS.get(cause, f"alarm '{cause}'") for cause in incident.causes if cause not in BENIGN_ALARMS
    ]
    return " and ".join(causes) or ("" if sees_crashes else NO_EARLY_CHECK)


def _during(incident: Incident) -> _Span:
    return _Span(incident.start_ns, incident.end_ns, f"incident {incident.id}")


def _at(event: Event) -> _Span:
    name = {"monitor": "the monitor's stop", "person": "the operator's stop"}.get(stopped_by(event) or "")
    return _Span(event.time_ns, event.time_ns, f"{name or 'the ' + event.kind} at frame {event.frame}")


def _with_stands(scan: _Scan, events: Sequence[Event]) -> Iterator[_Span]:
    """Each event, drawn out over the time for which the car stood before and after it, as at a wall."""
    if not (events and scan.frames):
        yield from map(_at, events)
        return
    frames = sorted(scan.frames, key=lambda each: each.time_ns)
    times_ns, stopped = (
        np.array([each.time_ns for each in frames]),
        np.array([each.stopped for each in frames]),
    )
    points, times_s = np.nan_to_num([each.sample for each in frames], posinf=0, neginf=0), times_ns / 1e9
    changes = changes_of(points, times_s)
    for event in events:
        row = max(int(np.searchsorted(times_ns, event.time_ns)), BRISK_FRAMES // 10)
        still = standstills(points, times_s, changes, still_below(changes[max(row - BRISK_FRAMES, 0) : row]))
        moments_ns = np.union1d(times_ns[still | stopped], [event.time_ns])
        stand = np.r_[0, np.cumsum(np.diff(moments_ns) > LEAD_UP_NS)]
        own_ns = moments_ns[stand == stand[np.searchsorted(moments_ns, event.time_ns)]]
        name = _at(event).name
        if own_ns[-1] - own_ns[0] > LEAD_UP_NS:
            name = f"the standstill around {name}"
        yield _Span(int(own_ns[0]), int(own_ns[-1]), name)


def _near(spans: _Spans, start_ns: int, end_ns: int) -> str:
    name = spans.near(start_ns, end_ns)
    return f"within {LEAD_UP_NS / 1e9:g} s of {name}" if name else ""
