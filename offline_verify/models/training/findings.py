"""The failures that `explore` found, as material for tuning: each beside the seed that it was made from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lapproof.errors import InputError
from lapproof.monitor.box import Activations
from lapproof.offline_verify.models.dataset import MAX_GAP_SHARE
from lapproof.offline_verify.models.training.head import HeadWeights
from lapproof.offline_verify.models.training.probe import standardisation
from lapproof.progress import Progress
from lapproof.vehicle.inference.networks import Backbone
from lapproof.vehicle.model.model import WAYPOINT_WIDTH_PX, Examples, Model
from lapproof.vehicle.recordings.decoding import read_image
from lapproof.vehicle.recordings.explored import Exploration, read_exploration

SAME_FRAME = 1e-3  # between scaled features; another machine or thread count rounds differently
ROWS_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Pairs:
    seeds: Activations  # (pairs, Flatten neurons)
    failures: Activations
    labels: Activations

    def __getitem__(self, rows: NDArray[np.bool_]) -> Pairs:
        return Pairs(self.seeds[rows], self.failures[rows], self.labels[rows])

    def moves_px(self, head: HeadWeights) -> NDArray[np.float64]:
        return np.asarray(WAYPOINT_WIDTH_PX * np.abs(head(self.failures) - head(self.seeds)))


@dataclass(frozen=True, eq=False)
class Findings:
    names: tuple[str, ...]
    pairs: Pairs
    places: NDArray[np.float64]  # of each seed along its recording
    label_sources: NDArray[np.str_]
    damaged: int

    def unseen(self, trained_on: Examples, held_out: Examples, share: float) -> NDArray[np.bool_]:
        """The pairs whose seeds are held out, or would be if their recording were tuned on later."""
        return (self.places > 1 - share - MAX_GAP_SHARE) | _near(self.pairs.seeds, held_out, trained_on)

    def describe(self, unseen: NDArray[np.bool_], before: HeadWeights, after: HeadWeights) -> dict[str, Any]:
        left_out, sources = self.pairs[unseen], Counter(self.label_sources[~unseen].tolist())
        heads = {"before": before, "after": after}
        return {
            "folders": list(self.names),
            "trained_on": int((~unseen).sum()),
            "labels": {source: sources[source] for source in ("seed", "vote")},
            "left_out": len(left_out.labels),
            "left_out_moved_px": {when: float(left_out.moves_px(head).mean()) for when, head in heads.items()}
            if unseen.any()
            else None,
            "damaged": self.damaged,
        }


def open_findings(folders: Sequence[Path], model: Model) -> dict[Path, Exploration]:
    """Refuses a wrong folder before the long work. One that is named twice counts once."""
    stored = {folder.resolve(): (folder, read_exploration(folder)) for folder in folders}
    for folder, each in stored.values():
        if each.label_kind != model.label_kind:
            has = f"{each.label_kind} labels" if each.label_kind else "no labels"
            raise InputError(
                f"{folder}: has {has}, but the model has {model.label_kind} labels. Explore with this model."
            )
    return dict(stored.values())


def extract_findings(
    stored: dict[Path, Exploration], backbone: Backbone, size: int, progress: Progress
) -> Findings:
    listed = [(folder, *found) for folder, each in stored.items() for found in each.failures]
    rows, kept = [], []
    for done, (folder, seed, made) in enumerate(listed, 1):
        images = [read_image(folder / file) if file else None for file in (seed.file, made.file)]
        features = [backbone(image).features for image in images if image is not None]
        if len(features) == 2 and seed.label is not None and np.isfinite(features).all():
            rows.append(features)
            kept.append(seed)
        progress("Running the backbone on the failures", done, len(listed))
    seeds, failures = np.array(rows, np.float32).reshape(-1, 2, size).swapaxes(0, 1)
    return Findings(
        names=tuple(folder.resolve().name for folder in stored),
        pairs=Pairs(seeds, failures, np.array([seed.label for seed in kept], np.float32)),
        places=np.array([seed.place for seed in kept]),
        label_sources=np.array([seed.label_source for seed in kept]),
        damaged=len(listed) - len(kept),
    )


def _near(points: Activations, held_out: Examples, trained_on: Examples) -> NDArray[np.bool_]:
    """Held-out frames, and those as near to one as its neighbours are, and to no training frame."""
    if not (len(points) and len(held_out.labels)):
        return np.zeros(len(points), np.bool_)
    mean, spread = standardisation(trained_on.features)
    points_at, held, trained = (
        (each - mean) / (spread * np.sqrt(len(spread)))
        for each in (points, held_out.features, trained_on.features)
    )
    usual = float(np.median(np.linalg.norm(np.diff(held, axis=0), axis=1))) if len(held) > 1 else 0.0
    return _nearest(points_at, held) <= np.maximum(
        np.minimum(_nearest(points_at, trained), usual), SAME_FRAME
    )


def _nearest(points: NDArray[np.float64], others: NDArray[np.float64]) -> NDArray[np.float64]:
    squares, parts = np.square(others).sum(axis=1), np.array_split(points, -(-len(points) // ROWS_AT_ONCE))
    least = np.concatenate([(squares - 2 * part @ others.T).min(axis=1) for part in parts])
    return np.asarray(np.sqrt(np.maximum(least + np.square(points).sum(axis=1), 0)))
