"""A log's incidents as `verify` groups them, each with its worst frame and the neurons that were out."""

from __future__ import annotations

import math
from dataclasses import dataclass

from lapproof.monitor.bounds import Bounds
from lapproof.monitor.box import neuron_scale
from lapproof.monitor.detectors.boxes import BoxDetector
from lapproof.monitor.detectors.detector import layers_of
from lapproof.monitor.incidents import Incident
from lapproof.monitor.log.reader import Log, Pictures
from lapproof.monitor.log.records import FAILURE, Event, FrameRecord
from lapproof.monitor.log.scan import IncidentScan
from lapproof.monitor.monitor import NON_FINITE, STATELESS_ALARMS, Monitor
from lapproof.offline_verify.review.drive_table import DriveTable


@dataclass(frozen=True)
class Neuron:
    """A neuron that was outside its bounds."""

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
    """An incident, with what the report shows of it."""

    drive: DriveTable
    incident: Incident
    frame: int  # the worst one, of those with an image if there are any
    score: float  # the worst of the whole incident
    neurons: list[Neuron]  # those outside their bounds in `frame`, furthest first
    novel: bool  # some finite frame is outside the given model's bounds
    notes: list[Event]  # the faults and marks

    @property
    def within_bounds(self) -> bool:
        """Whether only the bounds fired, and the given model's have since grown to hold every frame."""
        return not self.novel and STATELESS_ALARMS.issuperset(self.incident.causes)


@dataclass(frozen=True, eq=False)
class _Candidate:
    """A frame that may be its incident's worst."""

    pictured: bool
    score: float
    record: FrameRecord
    by_model: bool  # the score is from the given model's monitor, not from the log


def review(drive: DriveTable, bounds: Bounds | None) -> tuple[list[Finding], list[int]]:
    """The incidents, and the numbers of the frames that have an image."""
    log = Log(drive.folder)
    scan, pictures = IncidentScan(log, bounds), Pictures(log)
    monitor = Monitor(bounds) if bounds else None
    pictured: list[int] = []
    worst: dict[str, _Candidate] = {}
    scores: dict[str, float] = {}
    notes: dict[str, list[Event]] = {}
    novel: set[str] = set()
    latest = None  # a fault or a mark is shown with the frame before it
    for item, alarms, name in scan.read():
        if isinstance(item, FrameRecord):
            has_image = pictures.at(item.number) is not None
            if has_image:
                pictured.append(item.number)
            score = monitor.explain(*layers_of(item)).score if monitor and alarms else item.score
            latest = _Candidate(has_image, score, item, bool(alarms))
            if name and alarms and NON_FINITE not in alarms and item.generated != FAILURE:
                novel.add(name)
        elif name and isinstance(item, Event):
            notes.setdefault(name, []).append(item)
        if name and latest:
            worst[name] = max(
                worst.get(name, latest), latest, key=lambda frame: (frame.pictured, frame.score)
            )
            scores[name] = max(scores.get(name, -math.inf), latest.score)
    findings = [
        Finding(
            drive=drive,
            incident=incident,
            frame=worst[incident.id].record.number if incident.id in worst else incident.first,
            score=scores.get(incident.id, 0.0),
            neurons=_neurons(worst[incident.id], monitor) if incident.id in worst else [],
            novel=incident.id in novel,
            notes=notes.get(incident.id, []),
        )
        for incident in scan.incidents
    ]
    return findings, pictured


def _neurons(worst: _Candidate, monitor: Monitor | None) -> list[Neuron]:
    """The neurons to blame in a frame, furthest out first."""
    record = worst.record
    excursions, scales = record.excursions, {}
    if monitor and worst.by_model:
        excursions = monitor.explain(*layers_of(record)).excursions
        boxes = (detector for detector in monitor.bounds.detectors if isinstance(detector, BoxDetector))
        scales = {box.layer: neuron_scale(box.hull.width) for box in boxes}
    found = []
    for layer, excursion in excursions.items():
        values = getattr(record, layer)
        if values is None:
            continue
        for index, amount in zip(excursion.neurons.tolist(), excursion.amounts.tolist(), strict=True):
            widths = amount / float(scales[layer][index]) if layer in scales else None
            found.append(Neuron(layer, index, float(values[index]), amount, widths))
    return sorted(found, key=lambda neuron: -neuron.excess)
