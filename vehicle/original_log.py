"""What a replay carries over from the log that it replays: its events, gaps, throttles and counts."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator

from lapproof.monitor.log.reader import Item, Log, Loss
from lapproof.monitor.log.records import (
    FAULT,
    STOP,
    TROUBLE,
    Event,
    FrameRecord,
    ImageRecord,
)
from lapproof.vehicle.recorder import Recorder
from lapproof.vehicle.recordings import Frame


class OriginalLog:
    """What a log holds beside its images. Its marks, faults, stops and gaps must still hold frames back."""

    def __init__(self, log: Log | None) -> None:
        self.throttles: dict[int, float] = {}
        self._times_ns: dict[int, int] = {}
        self._events: deque[Event] = deque()
        self._shift_ns = 0  # from the log's clock to the recording's
        for item in gaps_as_faults(log.read()) if log else ():
            if isinstance(item, FrameRecord):
                self._times_ns[item.number] = item.time_ns
                self.throttles[item.number] = item.throttle
            elif isinstance(item, Event) and item.kind in (*TROUBLE, STOP):
                self._events.append(item)
        self.counts = original_counts(log) if log else {}

    def align(self, frame: Frame) -> None:
        if frame.number in self._times_ns:
            self._shift_ns = frame.time_ns - self._times_ns[frame.number]

    def carry_events(self, recorder: Recorder, before: float) -> None:
        while self._events and self._events[0].frame < before:
            event = self._events.popleft()
            recorder.event(event.kind, event.detail, event.time_ns + self._shift_ns)


def original_counts(log: Log) -> dict[str, int]:
    """What the log dropped or left out, and every log that it was replayed from."""
    counts: Counter[str] = Counter()
    for name, count in log.counts.items():
        counts[f"original_{name.removeprefix('original_')}"] += count
    return counts


def gaps_as_faults(items: Iterable[Item]) -> Iterator[FrameRecord | Event | ImageRecord]:
    """The records, with a fault at each end of a lost part, so that frames near it do not look ordinary."""
    latest, gap = None, None
    for item in items:
        if isinstance(item, Loss):
            if item.records:
                gap = f"in the log that was replayed, {item.cause}"
                if latest:
                    yield Event(latest.number, latest.time_ns, FAULT, gap)
            continue
        yield item
        if isinstance(item, FrameRecord):
            if gap:
                yield Event(item.number, item.time_ns, FAULT, gap)
            latest, gap = item, None
    if gap and not latest:
        yield Event(0, 0, FAULT, gap)
