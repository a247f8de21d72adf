"""The one scan from a log to its incidents, so that every command gives an incident the same id."""

from __future__ import annotations

from collections.abc import Iterator

from lapproof.errors import InputError
from lapproof.monitor.bounds import Bounds
from lapproof.monitor.detectors.detector import layers_of
from lapproof.monitor.incidents import Incident, IncidentTracker
from lapproof.monitor.log.reader import Item, Log
from lapproof.monitor.log.records import TROUBLE, Event, FrameRecord
from lapproof.monitor.monitor import Monitor, is_hazard
from lapproof.monitor.wording import alarms_in_words
from lapproof.progress import Progress


def frame_cause(frame: FrameRecord, alarms: tuple[str, ...] = ()) -> str:
    """A frame's logged alarms, and these too, in plain words. A released log stores no words."""
    if frame.cause and (frame.hazard or not is_hazard(alarms)):
        return frame.cause
    return alarms_in_words(alarms + frame.alarms)


class IncidentScan:
    """One pass through a log that groups its flagged and generated frames, faults and marks into incidents.

    With `bounds`, each frame is also checked against them. The logged alarms still count: what fired on the
    car stays an incident when the bounds have grown.
    """

    def __init__(self, log: Log, bounds: Bounds | None = None) -> None:
        self._log = log
        self._tracker = IncidentTracker(log.id)
        self._monitor = Monitor(bounds) if bounds else None
        self._detectors = bounds.detectors if bounds else ()

    @property
    def incidents(self) -> list[Incident]:
        """Those found so far. The last may still grow."""
        return self._tracker.incidents

    def read(
        self, images: bool = False, progress: Progress | None = None
    ) -> Iterator[tuple[Item, tuple[str, ...], str | None]]:
        """Each item of `Log.read`, the alarms that the bounds raise on it, and its incident's id or None.

        A clean frame between two flagged ones has none.
        """
        for item in self._log.read(images, progress):
            alarms: tuple[str, ...] = ()
            incident = None
            if isinstance(item, FrameRecord):
                if self._monitor:
                    self._require_sizes(item)
                    alarms = self._monitor.check(layers_of(item), None)
                fired = alarms + item.alarms
                hazard, cause = is_hazard(fired), frame_cause(item, alarms) if fired else ""
                incident = self._tracker.frame(item.number, item.time_ns, fired, hazard, cause)
                if item.generated:
                    incident = self._tracker.trouble(item.number, item.time_ns, item.generated)
            elif isinstance(item, Event) and item.kind in TROUBLE:
                incident = self._tracker.trouble(item.frame, item.time_ns, item.kind)
            yield item, alarms, incident

    def _require_sizes(self, frame: FrameRecord) -> None:
        for detector in self._detectors:
            if not detector.fits(getattr(frame, detector.layer)):
                raise InputError(
                    f"{self._log.folder}: frame {frame.number} has other neurons than this model's monitor. "
                    "Replay the recording with this model, and give that log."
                )
