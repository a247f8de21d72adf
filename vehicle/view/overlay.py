"""Drawing the waypoint, the peak cell and the monitor's state on a frame."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import TYPE_CHECKING

import cv2

from lapproof.monitor.detectors.cells import Region
from lapproof.monitor.wording import alarms_in_words, grade_of
from lapproof.vehicle.model.model import WAYPOINT_ROW_PX, WAYPOINT_WIDTH_PX
from lapproof.vehicle.model.preprocessing import Image

if TYPE_CHECKING:  # the report draws with this file too, and needs no loop
    from lapproof.vehicle.loop import Sent

Colour = tuple[int, int, int]  # blue first
RED: Colour = (0, 0, 255)
WHITE: Colour = (255, 255, 255)
BLACK: Colour = (0, 0, 0)
YELLOW: Colour = (0, 230, 255)
GRADE_COLOURS: dict[str | None, Colour] = {
    None: (70, 125, 20),
    "notice": (0, 105, 200),
    "hazard": (40, 40, 195),
}
RADIUS_PX = 8  # in a 224 by 224 image


def waypoint_in(v: float | None, width: int, height: int) -> tuple[int, int] | None:
    """The paper's (int(224 v), 75), in an image of any size. One beyond the edge is put on the edge."""
    if v is None or not math.isfinite(v):
        return None
    return min(int(width * min(max(v, 0), 1)), width - 1), height * WAYPOINT_ROW_PX // WAYPOINT_WIDTH_PX


def corners_of(cell: Region, width: int, height: int) -> list[tuple[int, int]]:
    """The cell's corners in an image of any size, clockwise from the top left."""
    left, right = (round(side * (width - 1)) for side in cell[::2])
    top, bottom = (round(side * (height - 1)) for side in cell[1::2])
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def with_waypoint(image: Image, v: float | None, size: tuple[int, int], cell: Region | None = None) -> Image:
    """A copy of this (width, height), with the red circle of the paper's Figure 3 and a box around `cell`."""
    drawn: Image = cv2.resize(image, size).astype("uint8", copy=False)
    scale = size[1] / WAYPOINT_WIDTH_PX
    if cell:
        top_left, _, bottom_right, _ = corners_of(cell, *size)
        for colour, thickness in ((BLACK, 4), (YELLOW, 2)):
            cv2.rectangle(drawn, top_left, bottom_right, colour, max(1, round(thickness * scale)))
    if centre := waypoint_in(v, *size):
        for colour, thickness in ((WHITE, 4), (RED, 2)):  # the rim keeps it visible on a red floor
            radius = round(RADIUS_PX * scale)
            cv2.circle(drawn, centre, radius, colour, max(1, round(thickness * scale)), cv2.LINE_AA)
    return drawn


def monitor_state(alarms: Collection[str], cause: str | None) -> tuple[str, Colour]:
    """The monitor's verdict on a frame, in words and as a colour."""
    grade = grade_of(alarms)
    words = f"{grade.upper()}: {cause or alarms_in_words(alarms)}" if grade else "inside the domain"
    return words, GRADE_COLOURS[grade]


def known_throttle(sent: Sent) -> float | None:
    """The throttle that was sent, or None if the source did not record one."""
    throttle = sent.get("throttle")
    return throttle if throttle is not None and math.isfinite(throttle) else None


def jpeg(image: Image, quality: int) -> bytes:
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
