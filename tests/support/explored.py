"""Explorations for tests, and reading their folders as an outsider would."""

import json

import cv2
import numpy as np

from lapproof.offline_verify.testing.explore.options import ExploreOptions
from lapproof.offline_verify.testing.explore.run import explore_models
from lapproof.vehicle.simulator import Simulation


def save_laps(folder, count=40):
    """Simulator frames of 160 x 120, half a second apart, and a CSV file of their waypoints."""
    folder.mkdir()
    simulation, rows = Simulation(track=1), ["image,waypoint"]
    for number in range(count):
        cv2.imwrite(str(folder / f"{number}.png"), cv2.resize(simulation.frame(), (160, 120)))
        rows.append(f"{number}.png,{simulation.label:.4f}")
        for _ in range(10):
            simulation.step(0.75 * (2 * simulation.label - 1), 0.15)
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder


def run(models, seeds, out, count=8, **settings):
    """In this process. Returns what --json would print."""
    return explore_models(models, seeds, out, count=count, options=ExploreOptions(**settings)).facts


def stored(folder):
    return json.loads((folder / "explore.json").read_text())


def files(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def within_limits(constraint, seed, made, brightness=40, rectangle=0.05, dirt=0.01):
    assert (made.dtype, made.shape) == (np.uint8, seed.shape)
    change = made.astype(int) - seed
    changed = change.any(axis=2)
    if constraint == "lighting":
        offset = change.flat[np.abs(change).argmax()]
        return abs(offset) <= brightness and np.array_equal(made, np.clip(seed.astype(int) + offset, 0, 255))
    if constraint == "dirt":
        return changed.sum() <= dirt * changed.size and not made[changed].any()
    rows, columns = np.nonzero(changed)
    return not changed.any() or (np.ptp(rows) + 1) * (np.ptp(columns) + 1) <= rectangle * changed.size
