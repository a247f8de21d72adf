"""Logs as JSON-encoded MCAP, with the message types that Foxglove and Lichtblick display."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mcap.writer import Writer

from lapproof.monitor.log.reader import Log, Loss, Pictures
from lapproof.monitor.log.records import TROUBLE, Event, FrameRecord, ImageRecord
from lapproof.offline_verify.review.drive_table import MEASURES, measures_of, read_table, readings_of
from lapproof.progress import Progress, silent
from lapproof.staging import staged_file
from lapproof.vehicle.recordings.decoding import decode_image
from lapproof.vehicle.view.overlay import RADIUS_PX, RED, WHITE, Colour, monitor_state, waypoint_in

Json = dict[str, Any]
BETWEEN_LOGS_NS = 1_000_000_000
LAST_NS = (2**32 - 1) * 1_000_000_000  # a Foxglove time has 32 bits for its seconds
INFO, WARNING, ERROR = 2, 3, 4  # of foxglove.LogLevel
CLEAR = {"r": 0, "g": 0, "b": 0, "a": 0}


def _object(**fields: str | Json) -> Json:
    """A JSON schema. The viewers take one type for each field, and no null."""
    kinds = {name: {"type": kind} if isinstance(kind, str) else kind for name, kind in fields.items()}
    return {"type": "object", "properties": kinds}


def _array(item: Json) -> Json:
    return {"type": "array", "items": item}


def _topics(readings: Sequence[str]) -> dict[str, tuple[str, Json]]:
    """Each topic's schema, and its name. A viewer knows a type by that name."""
    time, point = _object(sec="integer", nsec="integer"), _object(x="number", y="number")
    colour = _object(**dict.fromkeys("rgba", "number"))
    placed: dict[str, str | Json] = {"timestamp": time, "position": point}
    circle = _object(**placed, diameter="number", thickness="number", fill_color=colour, outline_color=colour)
    text = _object(**placed, text="string", font_size="number", text_color=colour, background_color=colour)
    data = {"type": "string", "contentEncoding": "base64"}
    image = _object(timestamp=time, frame_id="string", data=data, format="string")
    overlay = _object(circles=_array(circle), points=_array(_object(timestamp=time)), texts=_array(text))
    line = _object(
        timestamp=time, level="integer", message="string", name="string", file="string", line="integer"
    )
    frame = _object(
        **dict.fromkeys(("log", "alarms", "mode"), "string"),
        **dict.fromkeys(("flagged", "outside_domain"), "boolean"),
        **dict.fromkeys(("frame", *MEASURES), "number"),
        telemetry=_object(**dict.fromkeys(readings, "number")),
    )
    return {
        "/camera": ("foxglove.CompressedImage", image),
        "/camera/annotations": ("foxglove.ImageAnnotations", overlay),
        "/events": ("foxglove.Log", line),
        "/frame": ("lapproof.Frame.v1", frame),
    }


def export_mcap(logs: Sequence[Path], out: Path, progress: Progress = silent) -> int:
    """Time starts at 0, and several logs follow one another."""
    with staged_file(out) as draft, draft.open("wb") as file:
        drives = [read_table(log) for log in logs]
        writer, channels = Writer(file), {}
        writer.start(library="lapproof")
        for topic, (name, schema) in _topics(sorted({n for d in drives for n in d.telemetry})).items():
            schema_id = writer.register_schema(name, "jsonschema", json.dumps(schema).encode())
            channels[topic] = writer.register_channel(topic, "json", schema_id)
        begin_ns = 0
        for drive in drives:
            now_ns = begin_ns
            starts = {
                each.first: f"incident {each.id}: {', '.join(each.causes)}"
                for each in drive.summary.incidents
            }
            log = Log(drive.folder)
            pictures = Pictures(log)
            for item in log.read(progress=progress):
                if not isinstance(item, Loss):
                    now_ns = min(max(now_ns, begin_ns + item.time_ns - drive.start_ns), LAST_NS)
                for topic, message in _messages(item, _stamp(now_ns), drive.name, pictures, starts):
                    content = json.dumps(message, allow_nan=False).encode()
                    writer.add_message(channels[topic], log_time=now_ns, data=content, publish_time=now_ns)
            begin_ns = min(now_ns + BETWEEN_LOGS_NS, LAST_NS)
        writer.finish()  # type: ignore[no-untyped-call]
    return sum(len(drive.numbers) for drive in drives)


def _stamp(time_ns: int) -> Json:
    return dict(zip(("sec", "nsec"), divmod(time_ns, 1_000_000_000), strict=True))


def _messages(
    item: object, stamp: Json, name: str, pictures: Pictures, incidents: Mapping[int, str]
) -> Iterator[tuple[str, Json]]:
    def line(level: int, text: str) -> tuple[str, Json]:
        fields = {"timestamp": stamp, "level": level, "message": text, "name": name, "file": "", "line": 0}
        return "/events", fields

    if isinstance(item, Loss):
        yield line(ERROR, f"lost: {item.cause}")
    elif isinstance(item, Event):
        yield line(ERROR if item.kind in TROUBLE else INFO, f"{item.kind} {item.detail}".rstrip())
    elif isinstance(item, FrameRecord):
        yield "/frame", _frame(item, name)
        if item.number in incidents:
            yield line(WARNING, incidents[item.number])
        if picture := pictures.at(item.number):
            data = base64.b64encode(picture.data).decode()
            yield (
                "/camera",
                {"timestamp": stamp, "frame_id": "camera", "data": data, "format": picture.format},
            )
            yield "/camera/annotations", _annotations(item, picture, stamp)


def _frame(frame: FrameRecord, name: str) -> Json:
    def finite(values: Mapping[str, float]) -> Json:
        return {key: value for key, value in values.items() if math.isfinite(value)}  # JSON has no NaN

    return {
        "log": name,
        "frame": frame.number,
        "flagged": bool(frame.alarms),
        "outside_domain": frame.outside_domain,
        "alarms": " ".join(frame.alarms),
        "mode": frame.mode or "",
        **finite(dict(zip(MEASURES, measures_of(frame), strict=True))),
        "telemetry": finite(readings_of(frame)),
    }


def _annotations(frame: FrameRecord, picture: ImageRecord, stamp: Json) -> Json:
    marks: Json = {"circles": [], "points": [], "texts": []}
    if not len(frame.features) or (image := decode_image(picture.data)) is None:
        return marks
    height, width = image.shape[:2]
    scale = height / 224
    if centre := waypoint_in(frame.v, width, height):
        circle = {"diameter": 2 * RADIUS_PX * scale, "thickness": 2 * scale}
        circle_at = {"timestamp": stamp, "position": {"x": centre[0], "y": centre[1]}}
        marks["circles"].append({**circle_at, **circle, "fill_color": CLEAR, "outline_color": _rgba(RED)})
    state, colour = monitor_state(frame.alarms)
    text_at = {"timestamp": stamp, "position": {"x": 2 * scale, "y": height - 2 * scale}}
    text = {
        "text": state,
        "font_size": 9 * scale,
        "text_color": _rgba(WHITE),
        "background_color": _rgba(colour),
    }
    marks["texts"].append({**text_at, **text})
    return marks


def _rgba(colour: Colour) -> Json:
    return {"r": colour[2] / 255, "g": colour[1] / 255, "b": colour[0] / 255, "a": 1}
