"""What `inspect` says about a log."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from lapproof.files import PathName
from lapproof.monitor.incidents import Incident, IncidentTracker
from lapproof.monitor.log.reader import Log, Loss, Report
from lapproof.monitor.log.records import TROUBLE, Event, FrameRecord, ImageRecord
from lapproof.monitor.log.writer import IMAGES, ORDINARY


@dataclass(frozen=True)
class Latency:
    p50: float
    p99: float
    max: float


@dataclass(frozen=True)
class Summary:
    """Plain values, so that `dataclasses.asdict` gives JSON."""

    id: str
    frames: int
    complete: bool  # closed in good order, with every record and image that it was asked to keep
    duration_s: float
    flagged: list[int]
    outside_domain: int  # frames about which the proof said nothing
    incidents: list[Incident]
    events: list[Event]
    images: int
    latency_ms: Latency | None  # from frame to command, to three significant figures
    counts: dict[str, int]
    losses: list[Loss]
    header: dict[str, Any]


def summarise(folder: PathName, progress: Report | None = None) -> Summary:
    log = Log(folder)
    tracker = IncidentTracker(log.id)
    flagged, events, losses = [], [], []
    latencies: Counter[float] = Counter()  # a histogram, so that memory does not grow with the drive
    images = outside_domain = start_ns = end_ns = 0
    for item in log.read(images=True, progress=progress):
        if isinstance(item, FrameRecord):
            start_ns, end_ns = (start_ns if latencies else item.time_ns), item.time_ns
            latencies[float(f"{item.latency_ns / 1e6:.3g}")] += 1
            tracker.frame(item.number, item.time_ns, item.alarms)
            if item.generated:
                tracker.trouble(item.number, item.time_ns, item.generated)
            outside_domain += item.outside_domain
            if item.alarms:
                flagged.append(item.number)
        elif isinstance(item, Event):
            events.append(item)
            if item.kind in TROUBLE:
                tracker.trouble(item.frame, item.time_ns, item.kind)
        elif isinstance(item, ImageRecord):
            images += 1
        else:
            losses.append(item)
    return Summary(
        id=log.id,
        frames=latencies.total(),
        complete=not losses and not any(log.counts.get(lost.counter) for lost in (ORDINARY, IMAGES)),
        duration_s=(end_ns - start_ns) / 1e9,
        flagged=flagged,
        outside_domain=outside_domain,
        incidents=tracker.incidents,
        events=events,
        images=images,
        latency_ms=Latency(*(_quantile(latencies, q) for q in (0.5, 0.99, 1))) if latencies else None,
        counts=log.counts,
        losses=losses,
        header=log.header,
    )


def _quantile(histogram: Counter[float], share: float) -> float:
    left = math.ceil(share * histogram.total())
    for value in sorted(histogram):
        left -= histogram[value]
        if left <= 0:
            break
    return value
