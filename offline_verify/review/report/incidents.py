"""A log's incidents as `verify` groups them, each with its worst frame and the neurons that were out."""

from __future__ import annotations

import math
from dataclasses import dataclass

from lapproof.monitor.bounds import Bounds
from lapproof.monitor.box import neuron_scale
from lapproof.monitor.enlargement.quarantine import BENIGN_ALARMS
from lapproof.monitor.incidents import Incident, IncidentTracker
from lapproof.monitor.log.reader import Log, Pictures
from lapproof.monitor.log.records import FAILURE, TROUBLE, Event, FrameRecord
from lapproof.monitor.monitor import EARLY, NON_FINITE, Monitor
from lapproof.offline_verify.review.drive_table import DriveTable


@dataclass(frozen=True)
class Neuron:
    tap: str  # the backbone's output: "features" or "early"
    index: int
    value: float
    amount: float  # past the upper bound if positive, past the lower if negative
    widths: float | None  # the same in widths, if the bounds that it left are at hand

    @property
    def excess(self) -> float:
        distance = abs(self.amount if self.widths is None else self.widths)
        return math.inf if math.isnan(distance) else distance


@dataclass(frozen=True, eq=False)
class Finding:
    drive: DriveTable
    incident: Incident
    frame: int  # the worst one, of those with an image if there are any
    score: float  # the worst of the whole incident
    neurons: list[Neuron]  # those outside their bounds in `frame`, furthest first
    novel: bool  # some finite frame is outside the given model's bounds
    notes: list[Event]  # the faults and marks

    @property
    def within_bounds(self) -> bool:
        """Only the bounds fired, and the given model's have since grown to hold every frame."""
        return not self.novel and set(self.incident.causes) <= {*BENIGN_ALARMS, EARLY}


@dataclass(frozen=True, eq=False)
class _Worst:
    pictured: bool
    score: float
    record: FrameRecord
    by_model: bool  # the score is from the given model's monitor, not from the log


def review(drive: DriveTable, bounds: Bounds | None) -> tuple[list[Finding], list[int]]:
    """The incidents, and the numbers of the frames that have an image."""
    log = Log(drive.folder)
    monitor, tracker, pictures = bounds and Monitor(bounds), IncidentTracker(log.id), Pictures(log)
    pictured: list[int] = []
    worst: dict[str, _Worst] = {}
    scores: dict[str, float] = {}
    notes: dict[str, list[Event]] = {}
    novel: set[str] = set()
    latest = None
    for item in log.read():
        if isinstance(item, FrameRecord):
            alarms = monitor.alarms(item.features, item.early) if monitor else ()
            tracker.frame(item.number, item.time_ns, alarms + item.alarms)
            if item.generated:
                tracker.trouble(item.number, item.time_ns, item.generated)
            if has_image := pictures.at(item.number) is not None:
                pictured.append(item.number)
            score = monitor.explain(item.features, item.early).score if monitor and alarms else item.score
            latest = _Worst(has_image, score, item, bool(alarms))
            if not (alarms or item.alarms or item.generated):
                continue
            if alarms and NON_FINITE not in alarms and item.generated != FAILURE:
                novel.add(tracker.incidents[-1].id)
        elif isinstance(item, Event) and item.kind in TROUBLE:
            tracker.trouble(item.frame, item.time_ns, item.kind)
            notes.setdefault(tracker.incidents[-1].id, []).append(item)
        else:
            continue
        if latest:
            name = tracker.incidents[-1].id
            worst[name] = max(worst.get(name, latest), latest, key=lambda each: (each.pictured, each.score))
            scores[name] = max(scores.get(name, -math.inf), latest.score)
    findings = [
        Finding(
            drive=drive,
            incident=each,
            frame=worst[each.id].record.number if each.id in worst else each.first,
            score=scores.get(each.id, 0.0),
            neurons=_neurons(worst[each.id], bounds) if each.id in worst else [],
            novel=each.id in novel,
            notes=notes.get(each.id, []),
        )
        for each in tracker.incidents
    ]
    return findings, pictured


def _neurons(worst: _Worst, bounds: Bounds | None) -> list[Neuron]:
    record = worst.record
    excursions, boxes = (record.flatten_out, record.early_out), (None, None)
    measured = bounds if worst.by_model else None
    if measured:
        explanation = Monitor(measured).explain(record.features, record.early)
        excursions = explanation.flatten, explanation.early
    found = []
    taps = zip(
        ("features", "early"),
        (record.features, record.early),
        excursions,
        (measured.flatten, measured.early) if measured else boxes,
        strict=True,
    )
    for tap, values, excursion, box in taps:
        if excursion is None or values is None:
            continue
        scale = neuron_scale(box.width) if box else None
        for index, amount in zip(excursion.neurons.tolist(), excursion.amounts.tolist(), strict=True):
            widths = None if scale is None else amount / float(scale[index])
            found.append(Neuron(tap, index, float(values[index]), amount, widths))
    return sorted(found, key=lambda neuron: -neuron.excess)
