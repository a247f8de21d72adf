"""Boxes: a lower and an upper bound for each neuron, and how they are widened."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Activations = NDArray[np.float32]


def freeze(value: object, element: type[np.generic], *names: str) -> None:
    """Replace these fields of a frozen dataclass with read-only copies."""
    for name in names:
        array = np.array(getattr(value, name), dtype=element, order="C")
        array.flags.writeable = False
        object.__setattr__(value, name, array)


@dataclass(frozen=True, eq=False)
class Box:
    """A closed box. Bounds are float32, as activations are, so the monitor and the proof mean one set."""

    lower: Activations
    upper: Activations

    def __post_init__(self) -> None:
        freeze(self, np.float32, "lower", "upper")
        if self.lower.ndim != 1 or self.lower.shape != self.upper.shape:
            raise ValueError("a box needs two vectors of one length")
        if not np.all(np.isfinite(self.lower) & np.isfinite(self.upper) & (self.lower <= self.upper)):
            raise ValueError("a box needs finite bounds, with no lower one above its upper one")

    @property
    def size(self) -> int:
        return len(self.lower)

    @property
    def width(self) -> Activations:
        """May hold zeros: some neurons never move."""
        return self.upper - self.lower

    def contains(self, point: Activations) -> bool:
        # NaN loses both comparisons and so counts as outside.
        return bool(((self.lower <= point) & (point <= self.upper)).all())

    def holds(self, points: Activations) -> NDArray[np.bool_]:
        """`contains` for each row of a (frames, neurons) array."""
        return np.asarray(((self.lower <= points) & (points <= self.upper)).all(axis=-1))


def hull(boxes: Sequence[Box]) -> Box:
    return Box(np.min([box.lower for box in boxes], axis=0), np.max([box.upper for box in boxes], axis=0))


def neuron_scale(width: Activations, narrowest: float = 0.25) -> Activations:
    """Each width, but at least that share of the median. A neuron that has hardly moved is no surer."""
    moving = width[width > 0]
    floor = narrowest * float(np.median(moving)) if len(moving) else 1.0
    return np.maximum(width, np.float32(max(floor, float(np.finfo(np.float32).tiny))))


def excess(box: Box, points: Activations, unit: Activations) -> Activations:
    """How far each point's worst neuron lies past its bound, in units. Negative inside."""
    return np.asarray((np.maximum(box.lower - points, points - box.upper) / unit).max(axis=-1))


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
