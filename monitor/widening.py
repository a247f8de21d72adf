"""Widening boxes so that they hold more points, each with a buffer around it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from monitor.box import Activations, Box, excess, neuron_scale

# Another thread count or provider rounds differently, and the same frame must then still be inside.
MARGIN_OF_SCALE = 1e-3
MARGIN_OF_VALUE = 1e-5
BUFFER_KEPT = 0.99  # a point with this much of its buffer left moves no bound


def cores(boxes: Sequence[Box], buffer: Activations | None) -> Sequence[Box]:
    """The parts of the boxes in which a point has its buffer around it already."""
    if buffer is None:
        return boxes
    rooms = (np.minimum(BUFFER_KEPT * buffer, BUFFER_KEPT * box.width / 2) for box in boxes)
    return [Box(box.lower + room, box.upper - room) for box, room in zip(boxes, rooms, strict=True)]


def nearest_box(boxes: Sequence[Box], points: Activations, buffer: Activations | None) -> NDArray[np.intp]:
    unit = neuron_scale(boxes[0].width) if buffer is None else buffer
    with np.errstate(over="ignore"):
        return np.asarray(np.argmin([excess(core, points, unit) for core in cores(boxes, buffer)], axis=0))


def widened(boxes: Sequence[Box], points: Activations, buffer: Activations | None = None) -> list[Box]:
    """Each point widens the box that it is nearest to."""
    inner, nearest = cores(boxes, buffer), nearest_box(boxes, points, buffer)
    result = []
    for index, (box, core) in enumerate(zip(boxes, inner, strict=True)):
        own, room = points[nearest == index], MARGIN_OF_SCALE * neuron_scale(box.width)
        room = room if buffer is None else room + buffer
        result.append(
            Box(-_moved(-box.lower, -core.lower, -own, room), _moved(box.upper, core.upper, own, room))
        )
    return result


def moved_neurons(old: Sequence[Box], new: Sequence[Box]) -> int:
    moved = [(a.lower != b.lower) | (a.upper != b.upper) for a, b in zip(old, new, strict=True)]
    return int(np.any(moved, axis=0).sum())


def _moved(upper: Activations, core: Activations, points: Activations, room: Activations) -> Activations:
    reach = np.vstack([core, points]).max(axis=0).astype(np.float64)
    further = np.minimum(reach + room + MARGIN_OF_VALUE * np.abs(reach), np.finfo(np.float32).max)
    return np.where(reach > core, np.maximum(further, upper), upper).astype(np.float32)
