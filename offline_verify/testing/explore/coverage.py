"""The neuron coverage of whole recordings, after DeepXplore (Pei et al., 2017)."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lapproof.errors import InputError
from lapproof.files import PathName, as_path, as_paths
from lapproof.offline_verify.testing.explore.features import read_features
from lapproof.offline_verify.testing.explore.models import NetworkInput, load_models
from lapproof.offline_verify.testing.explore.neurons import CoverageTracker, Covered, covered_by
from lapproof.offline_verify.testing.explore.options import ExploreOptions, checked_threshold
from lapproof.offline_verify.workers import Workers
from lapproof.progress import Progress, silent
from lapproof.serialise import Serialisable
from lapproof.vehicle.recordings import Recording, RecordingSummary, open_recording
from lapproof.vehicle.recordings.recording import require_no_span

ITEMS_PER_TASK = 32


@dataclass(frozen=True)
class LayerCoverage:
    """How many of one layer's neurons were covered. Its name is that of its last tensor."""

    name: str
    neurons: int
    covered: int


@dataclass(frozen=True)
class CoverageResult(Serialisable):
    """A network's neuron coverage. The fields are the keys of `--json`."""

    coverage: float  # from 0 to 1
    covered: int
    neurons: int
    threshold: float
    frames: int  # or rows of features
    damaged_frames: int  # that were skipped
    layers: tuple[LayerCoverage, ...]
    recordings: tuple[RecordingSummary, ...]


def measure_coverage(
    model: PathName,
    data: PathName | Iterable[PathName],
    *,
    threshold: float = ExploreOptions.threshold,
    preset: str | None = None,
    first: int = 0,
    last: int | None = None,
    workers: int | Workers | None = 1,
    cluster: str | None = None,
    progress: Progress = silent,
) -> CoverageResult:
    """Measure the share of a network's neurons that at least one input switches on. This needs no torch.

    Args:
        model: a model's folder, or a plain ONNX file.
        data: recordings, or CSV files for a network on features.
        threshold: a neuron is on above this, once its layer is scaled to 0..1.
        preset: the scaling of a plain file's pictures, as for `explore_models`.
        first, last: the numbers of the first and the last frame to read of each recording.
        workers, cluster: a number of processes, None for one a core; or a Dask scheduler's address.
        progress: is called with a stage's name, the steps done and the steps in all.

    Returns:
        The coverage of the network, and of each layer.

    Example:
        >>> print(measure_coverage("m1", "mycar/data", threshold=0.1).coverage)
    """
    threshold = checked_threshold(threshold)
    paths = as_paths(data)
    if not paths:
        raise InputError("there is no data. Give at least one recording or CSV file.")
    (tested,) = load_models([as_path(model)], preset)
    recordings: list[Recording] = []
    items: Iterator[NetworkInput]
    if preprocessing := tested.preprocessing:
        recordings = [open_recording(path, first=first, last=last) for path in paths]
        total = sum(map(len, recordings))
        items = (preprocessing.resize(frame.image) for recording in recordings for frame in recording)
    else:
        require_no_span(first, last, "a table of features")
        tables = [read_features(path, tested) for path in paths]
        total = sum(map(len, tables))
        items = itertools.chain.from_iterable(tables)
    tracker = CoverageTracker(tested)
    covered, done = np.zeros(tracker.size, np.bool_), 0
    chunks = iter(lambda: list(itertools.islice(items, ITEMS_PER_TASK)), [])
    with Workers.given(workers, cluster, fresh=True) as pool:
        workers_tracker = pool.prepare(CoverageTracker, tested)
        for _, (by_chunk, count) in pool.as_finished(_cover, chunks, workers_tracker, threshold):
            covered |= by_chunk
            done += count
            progress("Measuring coverage", done, total or None)
    by_layer = np.split(covered, np.cumsum([layer.size for layer in tracker.layers])[:-1])
    return CoverageResult(
        coverage=float(covered.mean()),
        covered=int(covered.sum()),
        neurons=tracker.size,
        threshold=threshold,
        frames=done,
        damaged_frames=sum(recording.damaged for recording in recordings),
        recordings=tuple(recording.summary() for recording in recordings),
        layers=tuple(
            LayerCoverage(layer.tensor, layer.size, int(part.sum()))
            for layer, part in zip(tracker.layers, by_layer, strict=True)
        ),
    )


def _cover(items: Sequence[NetworkInput], tracker: CoverageTracker, threshold: float) -> tuple[Covered, int]:
    return covered_by([tracker], items, threshold), len(items)
