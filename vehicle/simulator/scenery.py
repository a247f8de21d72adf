"""The painted floor and the walls around it, as the camera sees them."""

from __future__ import annotations

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from lapproof.vehicle.model.preprocessing import Image
from lapproof.vehicle.simulator.bicycle import CarState
from lapproof.vehicle.simulator.camera import SIZE_PX, floor_to_image
from lapproof.vehicle.simulator.track import LANE_WIDTH_M, Points, Track

FLOOR_PX = 1440
PIXELS_PER_M = 120
WALL_ROWS = 46  # the floor is drawn from this row down
PANORAMA_PX = 744  # a full turn, at about the camera's scale on the horizon

CARPET, ROAD, EDGE, DASH = (96, 122, 104), (72, 68, 66), (232, 232, 232), (40, 196, 236)


class Scenery:
    """A track's floor, shadows and walls, painted once."""

    def __init__(self, track: Track, random: np.random.Generator) -> None:
        self._floor = _paint_floor(track, random)
        self._shade = _paint_shade(track, random)
        self._walls = _paint_walls(random)

    def view(self, car: CarState, shadows: float) -> Image:
        metres = np.array([[1, 0, -FLOOR_PX / 2], [0, 1, -FLOOR_PX / 2], [0, 0, PIXELS_PER_M]]) / PIXELS_PER_M
        below_walls = np.array([[1, 0, 0], [0, 1, -WALL_ROWS], [0, 0, 1]])
        homography = below_walls @ floor_to_image(car) @ metres
        size = (SIZE_PX, SIZE_PX - WALL_ROWS)
        floor = cv2.warpPerspective(self._floor, homography, size, borderValue=CARPET)
        if shadows:
            shade = cv2.warpPerspective(self._shade, homography, size)
            light = cv2.cvtColor(cv2.convertScaleAbs(shade, alpha=-shadows, beta=255), cv2.COLOR_GRAY2BGR)
            floor = cv2.multiply(floor, light, scale=1 / 255)
        left = round(-car.heading_rad / (2 * math.pi) * PANORAMA_PX) % PANORAMA_PX
        return np.concatenate([self._walls[:, left : left + SIZE_PX], floor], dtype=np.uint8)


def _pixels(points: Points) -> NDArray[np.int32]:
    """Floor pixels in sixteenths, for OpenCV's `shift=4`."""
    return np.asarray(np.rint(16 * (points * PIXELS_PER_M + FLOOR_PX / 2)), dtype=np.int32)


def _paint_floor(track: Track, random: np.random.Generator) -> Image:
    floor = np.full((FLOOR_PX, FLOOR_PX, 3), CARPET, dtype=np.uint8)
    line = _pixels(track.centre)
    along = np.array([track.direction(index) for index in range(len(track.centre))])
    edges = [_pixels(track.centre + side * along[:, ::-1] * (1, -1) * LANE_WIDTH_M / 2) for side in (-1, 1)]
    cv2.fillPoly(floor, edges, ROAD, cv2.LINE_AA, shift=4)
    cv2.polylines(floor, edges, True, EDGE, 4, cv2.LINE_AA, shift=4)
    cv2.polylines(floor, list(line.reshape(-1, 16, 2)[:, :10]), False, DASH, 3, cv2.LINE_AA, shift=4)
    mottle = random.integers(0, 16, (FLOOR_PX // 12, FLOOR_PX // 12), dtype=np.uint8)
    cv2.add(floor, cv2.cvtColor(cv2.resize(mottle, floor.shape[:2]), cv2.COLOR_GRAY2BGR), dst=floor)
    return floor


def _paint_shade(track: Track, random: np.random.Generator) -> Image:
    """Soft bars across the lane: 255 in full shadow."""
    shade = np.zeros((FLOOR_PX, FLOOR_PX), dtype=np.uint8)
    for middle in track.centre[:: len(track.centre) // 20]:
        reach = random.normal(0, 0.5, 2)
        bar = _pixels(np.array([middle - reach, middle + reach]))
        cv2.polylines(shade, [bar], False, (255,), int(random.integers(15, 50)), shift=4)
    return np.asarray(cv2.blur(shade, (7, 7)), dtype=np.uint8)


def _paint_walls(random: np.random.Generator) -> Image:
    """A panorama of furniture, with its start repeated at its end so that any view is one slice."""
    walls = np.full((WALL_ROWS, PANORAMA_PX, 3), (176, 184, 190), dtype=np.uint8)
    for _ in range(28):
        left, top, width = random.integers((0, 4, 8), (PANORAMA_PX, WALL_ROWS - 8, 40))
        walls[top:, left : left + width] = random.integers(70, 170) + random.integers(-25, 25, 3)
    return np.concatenate([walls, walls[:, :SIZE_PX]], axis=1)
