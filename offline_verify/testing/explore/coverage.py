"""The neuron coverage of whole recordings."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lapproof.offline_verify.testing.explore.features import read_features
from lapproof.offline_verify.testing.explore.models import Item, ModelUnderTest
from lapproof.offline_verify.testing.explore.neurons import CoverageTracker, Covered, covered_by
from lapproof.offline_verify.workers import Workers
from lapproof.progress import Progress, silent
from lapproof.vehicle.recordings import open_recording

ITEMS_PER_TASK = 32


def measure_coverage(
    subject: ModelUnderTest,
    paths: Sequence[Path],
    threshold: float,
    workers: Workers,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Plain JSON values, for the network and for each layer."""
    if steps := subject.preprocessing:
        recordings = [open_recording(path) for path in paths]
        total = sum(map(len, recordings))
        items: Iterator[Item] = (steps.resize(frame.image) for each in recordings for frame in each)
    else:
        tables = [read_features(path, subject) for path in paths]
        total, items = sum(map(len, tables)), itertools.chain.from_iterable(tables)
    meter, done = CoverageTracker(subject), 0
    covered = np.zeros(meter.size, np.bool_)
    chunks = iter(lambda: list(itertools.islice(items, ITEMS_PER_TASK)), [])
    for _, (part, count) in workers.as_finished(
        _cover, chunks, workers.prepare(CoverageTracker, subject), threshold
    ):
        covered, done = covered | part, done + count
        progress("Measuring coverage", done, total or None)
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


def _cover(items: Sequence[Item], meter: CoverageTracker, threshold: float) -> tuple[Covered, int]:
    return covered_by([meter], items, threshold), len(items)
