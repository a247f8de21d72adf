"""Logs written straight from activations, at 20 frames a second."""

import numpy as np

from lapproof.monitor.bounds import Bounds
from lapproof.monitor.box import Box
from lapproof.monitor.log.records import Event, FrameRecord
from lapproof.monitor.log.writer import LogWriter
from lapproof.monitor.monitor import Monitor

BACKBONE = "b" * 64
BOUNDS = Bounds(Box(np.zeros(4), np.ones(4)), Box(np.zeros(2), np.ones(2)))
PERIOD_NS = 50_000_000


def record(number, features=(0.5,) * 4, early=(0.5,) * 2, bounds=BOUNDS, **fields):
    features, early = np.float32(features), np.float32(early)
    alarms = Monitor(bounds).alarms(features, early)
    return FrameRecord(number, number * PERIOD_NS, features, early, alarms, **fields)


def open_writer(folder, backbone=BACKBONE, **options):
    folder.mkdir()
    return LogWriter(folder, backbone, {"source": "test"}, **options)


def write_log(folder, frames, features=None, early=None, events=None, complete=True, backbone=BACKBONE):
    """Frames are in the middle of both boxes, except where the mappings, by frame number, say otherwise.

    An event is written as "kind" or "kind: detail".
    """
    writer = open_writer(folder, backbone, lossless=True)
    for number in range(frames):
        writer.put(
            record(number, (features or {}).get(number, [0.5] * 4), (early or {}).get(number, [0.5] * 2))
        )
        if number in (events or {}):
            writer.put(Event(number, number * PERIOD_NS, *events[number].split(": ", 1)))
    writer.close(complete)
    return writer.id
