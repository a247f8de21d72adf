"""The neuron coverage of whole recordings."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from offline_verify.exploring.neurons import Covered, Meter, covered_by
from offline_verify.exploring.rows import read_rows
from offline_verify.exploring.subjects import Item, Subject
from offline_verify.workers import Workers
from vehicle.progress import Report, silent
from vehicle.recordings import open_recording

ITEMS_PER_TASK = 32


def measure_coverage(
    subject: Subject, paths: Sequence[Path], threshold: float, workers: Workers, report: Report = silent
) -> dict[str, Any]:
    """Plain JSON values, for the network and for each layer."""
    if steps := subject.preprocessing:
        recordings = [open_recording(path) for path in paths]
        total = sum(map(len, recordings))
        items: Iterator[Item] = (steps.resize(frame.image) for each in recordings for frame in each)
    else:
        tables = [read_rows(path, subject) for path in paths]
        total, items = sum(map(len, tables)), itertools.chain.from_iterable(tables)
    meter, done = Meter(subject), 0
    covered = np.zeros(meter.size, np.bool_)
    chunks = iter(lambda: list(itertools.islice(items, ITEMS_PER_TASK)), [])
    for _, (part, count) in workers.as_finished(_cover, chunks, workers.prepare(Meter, subject), threshold):
        covered, done = covered | part, done + count
        report("Measuring coverage", done, total or None)
    parts = np.split(covered, np.cumsum([layer.size for layer in meter.layers])[:-1])
    return {
        "coverage": float(covered.mean()),
        "covered": int(covered.sum()),
        "neurons": meter.size,
        "threshold": threshold,
        "frames": done,
        "damaged_frames": sum(each.damaged for each in recordings) if steps else 0,
        "layers": [
            {"name": layer.tensor, "neurons": layer.size, "covered": int(part.sum())}
            for layer, part in zip(meter.layers, parts, strict=True)
        ],
    }


def _cover(items: Sequence[Item], meter: Meter, threshold: float) -> tuple[Covered, int]:
    return covered_by([meter], items, threshold), len(items)
