"""Making a log without a car: from a recording, the simulator or another log.

Such a log loses nothing, and appears whole or not at all.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from monitor.log.reader import Item, Log, Loss, is_log
from monitor.log.records import FAULT, TROUBLE, Event, FrameRecord, ImageRecord
from monitor.log.summary import Summary, summarise
from vehicle.inference import Taps
from vehicle.loop import Watch, run_loop, unsupervised
from vehicle.pilot import Pilot
from vehicle.progress import Report, silent
from vehicle.recorder import LogSettings, Recorder
from vehicle.recordings import Frame, Recording
from vehicle.recordings.image_files import decode_image
from vehicle.simulator import RATE_HZ, Simulation
from vehicle.staging import staged_folder
from vehicle.view.audience import Audience
from vehicle.view.pictures import Pictures

SIMULATOR_THROTTLE = 0.15
OFF_LANE_S = 2.0  # after this long outside its lane, the simulated car has crashed
CARRIED_OVER = ("label", "manual_steering", "telemetry", "generated")  # when a log is replayed
STAGE = "Replaying"


def replay_recording(
    pilot: Pilot,
    recording: Recording,
    out: Path,
    settings: LogSettings | None = None,
    report: Report = silent,
    audience: Audience | None = None,
) -> Summary:
    def frames(recorder: Recorder) -> Iterator[Frame]:
        stream = _with_trouble(recording, recorder) if is_log(recording.path) else recording
        for done, frame in enumerate(stream, 1):
            yield frame
            report(STAGE, done + recording.damaged, len(recording) or None)

    source = recording.path.absolute().name
    with _recorder(pilot, out, settings, audience, source, recording.notes) as (recorder, watch):
        act = unsupervised(lambda steering, throttle: None, 0.0)
        run_loop(frames(recorder), pilot, act, recorder, watch=watch)
        recorder.writer.count("damaged_frames", recording.damaged)
    return summarise(out)


def _with_trouble(images: Recording, recorder: Recorder) -> Iterator[Frame]:
    """A log's images, with its marks, faults and gaps put in between, so that they still hold frames back."""
    trouble: deque[Event] = deque()
    times_ns = {}
    for item in _gaps_as_faults(Log(images.path).read()):
        if isinstance(item, FrameRecord):
            times_ns[item.number] = item.time_ns
        elif isinstance(item, Event) and item.kind in TROUBLE:
            trouble.append(item)
    shift_ns = 0  # from the log's clock to the recording's
    for frame in images:
        if frame.number in times_ns:
            shift_ns = round(frame.time_s * 1e9) - times_ns[frame.number]
        while trouble and trouble[0].frame < frame.number:
            event = trouble.popleft()
            recorder.event(event.kind, event.detail, event.time_ns + shift_ns)
        yield frame
    for event in trouble:
        recorder.event(event.kind, event.detail, event.time_ns + shift_ns)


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
    report: Report = silent,
    audience: Audience | None = None,
) -> Summary:
    """Drive in closed loop for `frames`, or else for `laps`. A crash ends the drive with a fault."""

    def camera(recorder: Recorder) -> Iterator[Frame]:
        number = off_lane = stalled = 0
        start_laps = best_laps = simulation.laps
        while number < frames if frames else simulation.laps - start_laps < laps:
            yield Frame(number, simulation.frame(), simulation.time_s, simulation.label)
            number += 1
            off_lane = 0 if simulation.in_lane else off_lane + 1
            stalled = 0 if simulation.laps > best_laps else stalled + 1
            best_laps = max(best_laps, simulation.laps)
            if max(off_lane, stalled) > OFF_LANE_S * RATE_HZ:
                cause = "left its lane" if off_lane else "made no headway"
                recorder.event(FAULT, f"the simulated car {cause}", round(simulation.time_s * 1e9))
                return
            report(
                "Driving", number if frames else round(100 * (best_laps - start_laps) / laps), frames or 100
            )

    with _recorder(pilot, out, settings, audience, "simulator") as (recorder, watch):
        act = unsupervised(simulation.step, SIMULATOR_THROTTLE)
        run_loop(camera(recorder), pilot, act, recorder, watch=watch)
    return summarise(out)


def replay_log(
    pilot: Pilot,
    log: Log,
    out: Path,
    settings: LogSettings | None = None,
    report: Report = silent,
    audience: Audience | None = None,
) -> Summary:
    """Run this pilot's monitor and head on stored activations. Events and images carry over.

    The audience is shown the frames that have an image.
    """
    log.require_backbone(
        pilot.model.backbone_digest, "Add --from-images to run its images through this model."
    )
    images = settings is None or settings.record != "none"
    pictures = Pictures(log) if audience else None
    with _recorder(pilot, out, settings, audience, f"log {log.id}") as (recorder, watch):
        for item in _gaps_as_faults(log.read(images)):
            if isinstance(item, FrameRecord):
                step = pilot.step_from(Taps(item.features, item.early), item.time_ns / 1e9)
                kept = {name: getattr(item, name) for name in CARRIED_OVER}
                recorder.frame(step, item.number, item.time_ns, **kept)
                report(STAGE, item.number + 1, None)
                picture = pictures.at(item.number) if pictures else None
                if picture and (image := decode_image(picture.data)) is not None:
                    watch(Frame(item.number, image, item.time_ns / 1e9), step, {"throttle": 0.0})
            elif isinstance(item, Event | ImageRecord):
                recorder.writer.put(item)
        for name, count in log.counts.items():
            recorder.writer.count(f"original_{name}", count)
    return summarise(out)


@contextmanager
def _recorder(
    pilot: Pilot,
    out: Path,
    settings: LogSettings | None,
    audience: Audience | None,
    source: str,
    notes: Sequence[str] = (),
) -> Iterator[tuple[Recorder, Watch]]:
    with staged_folder(Path(out)) as draft:
        draft.rmdir()  # a recorder makes its own folder
        with (
            Recorder(pilot, draft, settings, {"source": source, "notes": notes}, lossless=True) as recorder,
            (audience or Audience()).watching(recorder) as watch,
        ):
            yield recorder, watch
