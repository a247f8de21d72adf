"""Drawing the waypoint and the monitor's state on a frame."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import TYPE_CHECKING

import cv2

from lapproof.monitor.monitor import FLATTEN
from lapproof.vehicle.model.model import WAYPOINT_ROW_PX, WAYPOINT_WIDTH_PX
from lapproof.vehicle.model.preprocessing import Image

if TYPE_CHECKING:  # the report draws with this file too, and needs no loop
    from lapproof.vehicle.loop import Sent

Colour = tuple[int, int, int]  # blue first
RED: Colour = (0, 0, 255)
WHITE: Colour = (255, 255, 255)
INSIDE: Colour = (70, 125, 20)
FLAGGED: Colour = (0, 105, 200)
OUTSIDE: Colour = (40, 40, 195)
RADIUS_PX = 8  # in a 224 by 224 image


def waypoint_in(v: float | None, width: int, height: int) -> tuple[int, int] | None:
    """The paper's (int(224 v), 75), in an image of any size. One beyond the edge is put on the edge."""
    if v is None or not math.isfinite(v):
        return None
    return min(int(width * min(max(v, 0), 1)), width - 1), height * WAYPOINT_ROW_PX // WAYPOINT_WIDTH_PX


def with_waypoint(image: Image, v: float | None, size: tuple[int, int]) -> Image:
    """A copy of this (width, height), with the red circle of the paper's Figure 3."""
    drawn: Image = cv2.resize(image, size).astype("uint8", copy=False)
    if centre := waypoint_in(v, *size):
        scale = size[1] / WAYPOINT_WIDTH_PX
        for colour, thickness in ((WHITE, 4), (RED, 2)):  # the rim keeps it visible on a red floor
            radius = round(RADIUS_PX * scale)
            cv2.circle(drawn, centre, radius, colour, max(1, round(thickness * scale)), cv2.LINE_AA)
    return drawn


def monitor_state(alarms: Collection[str]) -> tuple[str, Colour]:
    """The monitor's verdict on a frame, in words and as a colour."""
    if FLATTEN in alarms:
        return f"OUTSIDE THE DOMAIN ({', '.join(alarms)})", OUTSIDE
    return (f"FLAGGED ({', '.join(alarms)})", FLAGGED) if alarms else ("inside the domain", INSIDE)


def known_throttle(sent: Sent) -> float | None:
    """The throttle that was sent, or None if the source did not record one."""
    throttle = sent.get("throttle")
    return throttle if throttle is not None and math.isfinite(throttle) else None


def jpeg(image: Image, quality: int) -> bytes:
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
