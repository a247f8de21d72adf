"""The kinematic bicycle model of a 1/10-scale car."""

from __future__ import annotations

import math
from dataclasses import dataclass

WHEELBASE_M = 0.25
MAX_WHEEL_ANGLE_RAD = 0.52
TOP_SPEED_M_S = 8.0  # at full throttle
SPEED_LAG_S = 0.25
AT_REST_M_S = 0.01


@dataclass(frozen=True)
class CarState:
    """The pose and speed of the rear axle's middle. The heading is anticlockwise from east."""

    x_m: float
    y_m: float
    heading_rad: float
    speed_m_s: float = 0.0


def advance(car: CarState, steering: float, throttle: float, duration_s: float) -> CarState:
    """The car after rolling along the exact arc. Commands saturate at -1 and +1; positive steers right."""
    if not (math.isfinite(steering) and math.isfinite(throttle)):
        raise ValueError("steering and throttle must be finite")
    target = TOP_SPEED_M_S * min(1.0, max(-1.0, throttle))
    speed = target + (car.speed_m_s - target) * math.exp(-duration_s / SPEED_LAG_S)
    distance = target * duration_s + (car.speed_m_s - speed) * SPEED_LAG_S
    turn = -distance * math.tan(MAX_WHEEL_ANGLE_RAD * min(1.0, max(-1.0, steering))) / WHEELBASE_M
    chord = distance * (math.sin(turn / 2) / (turn / 2) if abs(turn) > 1e-9 else 1.0)
    bearing = car.heading_rad + turn / 2
    return CarState(
        car.x_m + chord * math.cos(bearing),
        car.y_m + chord * math.sin(bearing),
        car.heading_rad + turn,
        speed,
    )
