"""A pinhole camera over the front axle, and what can be wrong with its light or its lens."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from lapproof.vehicle.model.model import WAYPOINT_ROW_PX, WAYPOINT_WIDTH_PX
from lapproof.vehicle.model.preprocessing import Image
from lapproof.vehicle.simulator.bicycle import WHEELBASE_M, CarState
from lapproof.vehicle.simulator.track import Track

SIZE_PX = WAYPOINT_WIDTH_PX
FOCAL_PX = 94.0  # a field of view of 100 degrees
HEIGHT_M = 0.22
PITCH_RAD = 0.654  # puts the horizon at row 40


@dataclass(frozen=True)
class Conditions:
    """The light, the lens and the lane of a `Simulation`. A value out of range raises `ValueError`.

    Example:
        dusk = Conditions(brightness=0.35, warmth=0.7)
    """

    brightness: float = 1.0  # a factor on every channel
    warmth: float = 0.0  # from -1 (blue) to +1 (orange)
    shadows: float = 0.0  # the fraction of the light that shadows on the floor take away
    glare: float = 0.0  # from 0 to 1: a lamp shining into the lens; at 1 its middle is white
    occlusion: float = 0.0  # the fraction of the frame that a dark square covers
    obstacle: float = 0.0  # a drum is put on the centre line, this many metres ahead of the car; 0 for none

    def __post_init__(self) -> None:
        limits = {"brightness": (0, 4), "warmth": (-1, 1), "obstacle": (0, 15)}
        for name, value in vars(self).items():
            low, high = limits.get(name, (0, 1))
            if not low <= value <= high:
                raise ValueError(f"{name} must be from {low} to {high}, not {value}")


def floor_to_image(car: CarState, height_m: float = 0.0) -> NDArray[np.float64]:
    """The homography from (x, y, 1) on the floor, or this far above it, to (column, row, 1) times depth.

    Pixel centres have whole coordinates, as in OpenCV.
    """
    cos, sin = math.cos(car.heading_rad), math.sin(car.heading_rad)
    ahead = np.array([cos, sin, -car.x_m * cos - car.y_m * sin - WHEELBASE_M])
    right = np.array([sin, -cos, -car.x_m * sin + car.y_m * cos])
    drop = np.array([0.0, 0.0, HEIGHT_M - height_m])
    depth = ahead * math.cos(PITCH_RAD) + drop * math.sin(PITCH_RAD)
    down = drop * math.cos(PITCH_RAD) - ahead * math.sin(PITCH_RAD)
    middle = (SIZE_PX - 1) / 2
    return np.array([FOCAL_PX * right + middle * depth, FOCAL_PX * down + middle * depth, depth])


def waypoint_label(track: Track, car: CarState) -> float:
    """v such that the centre line, followed from the car onwards, first reaches row 75 at column 224 v.

    A crossing outside the frame gives 0 or 1. So does a car turned so far that there is no crossing
    in the next quarter of a lap: the label is then the side on which that stretch ends.
    """
    start, _ = track.locate(car.x_m, car.y_m)
    stretch = track.centre.take(np.arange(start, start + len(track.centre) // 4), axis=0, mode="wrap")
    homography = floor_to_image(car)
    column, row, depth = homography[:, :2] @ stretch.T + homography[:, 2:]
    short = row - WAYPOINT_ROW_PX * depth  # linear on the floor, and zero on the line that the row shows
    crossings = np.flatnonzero((short[:-1] > 0) & (short[1:] <= 0))
    if not len(crossings):
        return float(column[-1] > depth[-1] * SIZE_PX / 2)
    pair = [crossings[0] + 1, crossings[0]]
    column_px = np.interp(0, short[pair], column[pair]) / np.interp(0, short[pair], depth[pair])
    return float(np.clip((column_px + 0.5) / SIZE_PX, 0, 1))


def through_lens(scene: Image, conditions: Conditions) -> Image:
    """Apply light, glare and occlusion, in place. Shadows lie on the floor, so the scenery draws them."""
    if conditions.brightness != 1 or conditions.warmth:
        tint = np.array([1 - 0.4 * conditions.warmth, 1, 1 + 0.4 * conditions.warmth])
        cv2.transform(scene, np.diag(conditions.brightness * tint), dst=scene)
    if conditions.glare:
        cv2.addWeighted(scene, 1, _lamp(), conditions.glare, 0, dst=scene)
    side = round(SIZE_PX * conditions.occlusion**0.5)
    corner = (SIZE_PX - side) // 2
    scene[corner : corner + side, corner : corner + side] = 12
    return scene


@cache
def _lamp() -> Image:
    row, column = np.mgrid[:SIZE_PX, :SIZE_PX]
    spot = 255 * np.exp(-((row - 55) ** 2 + (column - 150) ** 2) / (2 * 55**2))
    return np.repeat(spot[..., None], 3, axis=2).astype(np.uint8)
