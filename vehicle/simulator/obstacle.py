"""A drum that stands in the lane: how it looks, and how near the car is to it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import cv2
import numpy as np

from lapproof.vehicle.model.preprocessing import Image
from lapproof.vehicle.simulator.bicycle import WHEELBASE_M, CarState
from lapproof.vehicle.simulator.camera import floor_to_image

RADIUS_M = 0.08
HEIGHT_M = 0.2
CAR_RADIUS_M = 0.09  # the car's body is all that lies this near to the line between its axles
NEAREST_M = 0.02  # to the camera; what is nearer is not drawn
# Each part's colour, and the fractions of the height between which it lies.
BANDS = (((40, 50, 200), 0.0, 1.0), ((225, 225, 225), 0.35, 0.6))

_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)


@dataclass(frozen=True)
class Obstacle:
    """The place of the drum's middle, on the floor."""

    x_m: float
    y_m: float

    def gap_m(self, car: CarState) -> float:
        """The distance to the car's body: 0 or less in contact."""
        cos, sin = math.cos(car.heading_rad), math.sin(car.heading_rad)
        east, north = self.x_m - car.x_m, self.y_m - car.y_m
        along = min(max(east * cos + north * sin, 0.0), WHEELBASE_M)
        return math.hypot(east - along * cos, north - along * sin) - RADIUS_M - CAR_RADIUS_M

    def draw(self, scene: Image, car: CarState) -> None:
        """Paint it into the car's view, in place."""
        x_m, y_m = self.x_m + RADIUS_M * np.cos(_ANGLES), self.y_m + RADIUS_M * np.sin(_ANGLES)
        rim = np.array([x_m, y_m, np.ones_like(x_m)])
        for colour, *fractions in BANDS:
            points = np.hstack([floor_to_image(car, part * HEIGHT_M) @ rim for part in fractions])
            points = points[:, points[2] > NEAREST_M]
            if points.size:
                sixteenths = np.rint(16 * points[:2] / points[2]).T.astype(np.int32)
                cv2.fillConvexPoly(scene, cv2.convexHull(sixteenths), colour, cv2.LINE_AA, shift=4)
