"""Making a log without a car: from a recording, the simulator or another log.

Such a log loses nothing, and appears whole or not at all. With a live page it is written in place, as a
drive's is, since a person's marks cannot be replayed.
"""

from __future__ import annotations

import math
import shutil
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lapproof.errors import InputError
from lapproof.monitor.log.reader import Item, Log, Loss, Pictures, is_log
from lapproof.monitor.log.records import FAULT, STOP, TROUBLE, Event, FrameRecord, ImageRecord
from lapproof.monitor.log.summary import Summary, summarise
from lapproof.progress import Progress, silent
from lapproof.staging import staged_folder
from lapproof.vehicle.inference.networks import LayerOutputs
from lapproof.vehicle.loop import run_loop, unsupervised
from lapproof.vehicle.pilot import Pilot, Step
from lapproof.vehicle.recorder import LogSettings, Recorder
from lapproof.vehicle.recordings import Frame, Recording
from lapproof.vehicle.recordings.decoding import decode_image
from lapproof.vehicle.simulator import RATE_HZ, Simulation
from lapproof.vehicle.view.observers import Observers

SIMULATOR_THROTTLE = 0.15
OFF_LANE_S = 2.0  # after this long outside its lane, the simulated car has crashed
CARRIED_OVER = ("throttle", "label", "manual_steering", "telemetry", "generated")  # when a log is replayed
STAGE = "Replaying"
AFTER_STOP = "frames_after_the_stop"  # the count of those that were not replayed


def replay_recording(
    pilot: Pilot,
    recording: Recording,
    out: Path,
    settings: LogSettings | None = None,
    progress: Progress = silent,
    audience: Observers | None = None,
) -> Summary:
    audience = audience or Observers()
    original = _Original(Log(recording.path) if is_log(recording.path) else None)

    def frames(recorder: Recorder) -> Iterator[Frame]:
        for done, frame in enumerate(recording, 1):
            original.align(frame)
            original.carry_events(recorder, before=frame.number)
            yield frame
            original.carry_events(recorder, before=frame.number + 1)
            progress(STAGE, done + recording.damaged, len(recording) or None)
            if audience.stops(recorder, round(frame.time_s * 1e9)):
                recorder.writer.count(AFTER_STOP, max(len(recording) - done - recording.damaged, 0))
                return
        original.carry_events(recorder, before=math.inf)

    def as_recorded(frame: Frame, step: Step | None) -> Mapping[str, Any]:
        return {"throttle": original.throttles.get(frame.number, frame.throttle)}

    source = recording.path.absolute().name
    with _recorder(pilot, out, settings, audience, source, recording.notes) as recorder:
        run_loop(frames(recorder), pilot, as_recorded, recorder, watch=audience.watch)
        counts = {**recording.counts, **original.counts, "damaged_frames": recording.damaged}
        counts["frames_without_an_image"] = max(len(original.throttles) - len(recording), 0)
        for name, count in counts.items():
            recorder.writer.count(name, count)
    return summarise(out)


class _Original:
    """What a log holds beside its images. Its marks, faults, stops and gaps must still hold frames back."""

    def __init__(self, log: Log | None) -> None:
        self.throttles: dict[int, float] = {}
        self._times_ns: dict[int, int] = {}
        self._events: deque[Event] = deque()
        self._shift_ns = 0  # from the log's clock to the recording's
        for item in _gaps_as_faults(log.read()) if log else ():
            if isinstance(item, FrameRecord):
                self._times_ns[item.number], self.throttles[item.number] = item.time_ns, item.throttle
            elif isinstance(item, Event) and item.kind in (*TROUBLE, STOP):
                self._events.append(item)
        self.counts = _original_counts(log) if log else {}

    def align(self, frame: Frame) -> None:
        if frame.number in self._times_ns:
            self._shift_ns = round(frame.time_s * 1e9) - self._times_ns[frame.number]

    def carry_events(self, recorder: Recorder, before: float) -> None:
        while self._events and self._events[0].frame < before:
            event = self._events.popleft()
            recorder.event(event.kind, event.detail, event.time_ns + self._shift_ns)


def _original_counts(log: Log) -> dict[str, int]:
    return {f"original_{name}": count for name, count in log.counts.items()}


def _gaps_as_faults(items: Iterable[Item]) -> Iterator[Item]:
    """A fault at each end of a lost part. Or the replay would look whole, and frames near it ordinary."""
    latest, gap = None, None
    for item in items:
        if isinstance(item, Loss) and item.records:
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


def drive_simulation(
    pilot: Pilot,
    simulation: Simulation,
    out: Path,
    frames: int | None = None,
    laps: float = 1.0,
    settings: LogSettings | None = None,
    progress: Progress = silent,
    audience: Observers | None = None,
) -> Summary:
    """Drive in closed loop for `frames`, or else for `laps`. A crash ends the drive with a fault."""
    audience = audience or Observers()

    def camera(recorder: Recorder) -> Iterator[Frame]:
        number = off_lane = stalled = 0
        start_laps = best_laps = simulation.laps
        while number < frames if frames else simulation.laps - start_laps < laps:
            frame = Frame(number, simulation.frame(), simulation.time_s, simulation.label)
            yield frame
            if audience.stops(recorder, round(frame.time_s * 1e9)):
                return
            number += 1
            off_lane = 0 if simulation.in_lane else off_lane + 1
            stalled = 0 if simulation.laps > best_laps else stalled + 1
            best_laps = max(best_laps, simulation.laps)
            if max(off_lane, stalled) > OFF_LANE_S * RATE_HZ:
                cause = "left its lane" if off_lane else "made no headway"
                recorder.event(FAULT, f"the simulated car {cause}", round(simulation.time_s * 1e9))
                return
            progress(
                "Driving", number if frames else round(100 * (best_laps - start_laps) / laps), frames or 100
            )

    with _recorder(pilot, out, settings, audience, "simulator") as recorder:
        act = unsupervised(simulation.step, SIMULATOR_THROTTLE)
        run_loop(camera(recorder), pilot, act, recorder, watch=audience.watch)
    return summarise(out)


def replay_log(
    pilot: Pilot,
    log: Log,
    out: Path,
    settings: LogSettings | None = None,
    progress: Progress = silent,
    audience: Observers | None = None,
) -> Summary:
    """Run this pilot's monitor and head on stored activations. Events and images carry over.

    The audience is shown the frames that have an image.
    """
    log.require_backbone(
        pilot.model.backbone_digest, "Add --from-images to run its images through this model."
    )
    images = settings is None or settings.record != "none"
    pictures = Pictures(log) if audience else None
    audience = audience or Observers()
    last: int | None = None  # the frame at which the audience stopped it
    with _recorder(pilot, out, settings, audience, f"log {log.id}") as recorder:
        # It is read on after a stop, since a frame's image may come seconds after its record.
        for item in _gaps_as_faults(log.read(images)):
            if isinstance(item, FrameRecord) and last is not None:
                recorder.writer.count(AFTER_STOP)
            elif isinstance(item, FrameRecord):
                step = pilot.step_from(LayerOutputs(item.features, item.early), item.time_ns / 1e9)
                kept = {name: getattr(item, name) for name in CARRIED_OVER}
                recorder.frame(step, item.number, item.time_ns, **kept)
                progress(STAGE, item.number + 1, None)
                picture = pictures.at(item.number) if pictures else None
                if picture and (image := decode_image(picture.data)) is not None:
                    audience.watch(Frame(item.number, image, item.time_ns / 1e9), step, kept)
                if audience.stops(recorder, item.time_ns):
                    last = item.number
            elif isinstance(item, Event | ImageRecord) and (last is None or item.frame <= last):
                recorder.writer.put(item)
        for name, count in _original_counts(log).items():
            recorder.writer.count(name, count)
    return summarise(out)


@contextmanager
def _recorder(
    pilot: Pilot,
    out: Path,
    settings: LogSettings | None,
    audience: Observers,
    source: str,
    notes: Sequence[str] = (),
) -> Iterator[Recorder]:
    about = {"source": source, "notes": notes}
    if not audience.view:
        with staged_folder(Path(out)) as draft:
            draft.rmdir()  # a recorder makes its own folder
            with Recorder(pilot, draft, settings, about, lossless=True) as recorder:
                yield recorder
        return
    recorder = Recorder(pilot, out, settings, about, lossless=True)
    try:
        with recorder:
            yield recorder
    except (InputError, OSError) as error:
        if not audience.begun:
            shutil.rmtree(recorder.folder)
            raise
        raise InputError(f"{str(error).rstrip('.')}. The log so far is kept in {out}.") from error
