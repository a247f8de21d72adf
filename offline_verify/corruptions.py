"""Image corruptions that stand for camera faults, and the harmless changes of another day."""

from __future__ import annotations

import math
from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from lapproof.monitor.detectors.cells import Region
from lapproof.vehicle.model.preprocessing import Image

Fault = Callable[[Image, Generator], Image]

SIDE_PX = 224  # lengths below are for a frame of this size, and scale with the frame
BLUR_SIGMA_PX = 4
PATCH_PX = 80
SPOT_RADII_PX = (4, 12)
DIRT_FRACTION = 0.05
DIRT_COLOUR = (30, 45, 60)
ROLL_DEGREES = 20
FAINT_FRACTION = 1 / 3
JPEG_QUALITIES = (40, 96)  # the range of those that are harmless
RECTANGLE_FRACTION = 0.02  # of the picture's area
GROUND: Region = (0.15, 0.45, 0.85, 1.0)


def dark(image: Image, _: Generator) -> Image:
    return _pixels(0.3 * image)


def blur(image: Image, _: Generator) -> Image:
    down, across = (BLUR_SIGMA_PX * side / SIDE_PX for side in image.shape[:2])
    return _pixels(cv2.GaussianBlur(image, (0, 0), sigmaX=across, sigmaY=down))


def patch(image: Image, random: Generator) -> Image:
    size = np.array(image.shape[:2]) * PATCH_PX // SIDE_PX
    top, left = random.integers(0, image.shape[:2] - size + 1)
    covered = image.copy()
    covered[top : top + size[0], left : left + size[1]] = 0
    return covered


def glare(image: Image, _: Generator) -> Image:
    return _pixels(image + 110.0)


def swapped(image: Image, _: Generator) -> Image:
    return image[..., ::-1].copy()


def black(image: Image, _: Generator) -> Image:
    return np.zeros_like(image)


def dirt(image: Image, random: Generator) -> Image:
    height, width = image.shape[:2]
    spots = np.zeros((height, width), np.uint8)
    while np.count_nonzero(spots) < DIRT_FRACTION * spots.size:
        radius = round(random.uniform(*SPOT_RADII_PX) * min(height, width) / SIDE_PX)
        cv2.circle(spots, (int(random.integers(width)), int(random.integers(height))), radius, (1,), -1)
    return np.where(spots[..., None], np.array(DIRT_COLOUR, np.uint8), image)


def noise(image: Image, random: Generator) -> Image:
    return _pixels(image + 25 * random.standard_normal(image.shape, np.float32))


def rolled(image: Image, random: Generator) -> Image:
    return turned(image, math.copysign(ROLL_DEGREES, random.uniform(-1, 1)))


def turned(image: Image, degrees: float, zoom: float = 1.0) -> Image:
    """The image rotated and zoomed about its centre. Empty corners are filled with its mirror image."""
    height, width = image.shape[:2]
    turn = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, zoom)
    return _pixels(cv2.warpAffine(image, turn, (width, height), borderMode=cv2.BORDER_REFLECT))


FAULTS: dict[str, Fault] = {
    fault.__name__: fault for fault in (dark, blur, patch, glare, swapped, black, dirt, noise, rolled)
}


def harmless_change(image: Image, random: Generator) -> Image:
    """The image at another exposure and white balance, and perhaps softer, noisier or compressed."""
    gains = random.uniform(0.8, 1.2) * np.array([random.uniform(0.87, 1.13), 1, random.uniform(0.87, 1.13)])
    changed = np.asarray(image * gains.astype(np.float32), np.float32)
    if random.random() < 0.5:
        changed = np.asarray(cv2.GaussianBlur(changed, (0, 0), random.uniform(0.3, 0.7)))
    if random.random() < 0.5:
        changed += random.uniform(0, 4) * random.standard_normal(changed.shape, np.float32)
    return (
        compressed(_pixels(changed), int(random.integers(*JPEG_QUALITIES)))
        if random.random() < 0.5
        else _pixels(changed)
    )


def compressed(image: Image, quality: int) -> Image:
    """The image after a JPEG of that quality."""
    _, jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR), np.uint8)


def _gains(blue: float, green: float, red: float) -> Fault:
    return lambda image, _: _pixels(image * np.array([blue, green, red], np.float32))


# One change at a time, to measure a monitor with.
HARMLESS: dict[str, Fault] = {
    "jpeg_50": lambda image, _: compressed(image, 50),
    "jpeg_85": lambda image, _: compressed(image, 85),
    "darker": _gains(0.85, 0.85, 0.85),
    "brighter": _gains(1.15, 1.15, 1.15),
    "warmer": _gains(0.9, 1, 1.1),
    "cooler": _gains(1.1, 1, 0.9),
    "noise": lambda image, random: _pixels(image + 3 * random.standard_normal(image.shape, np.float32)),
}


def with_rectangle(image: Image, random: Generator) -> tuple[Image, Region]:
    """The image with a small rectangle of a random colour wholly on the `GROUND`, and where that is."""
    size = np.array(image.shape[1::-1])  # this and the rest are (x, y)
    stretch = math.sqrt(2) ** random.uniform(-1, 1)
    sides = np.maximum(np.rint(size * RECTANGLE_FRACTION**0.5 * stretch ** np.array([1, -1])), 1).astype(int)
    low, high = np.ceil(size * GROUND[:2]).astype(int), (size * GROUND[2:]).astype(int) - sides
    start = random.integers(np.minimum(low, high).clip(0), high.clip(0) + 1)
    end, covered = start + sides, image.copy()
    covered[start[1] : end[1], start[0] : end[0]] = random.integers(0, 256, 3)
    left, top, right, bottom = np.append(start / size, end / size).tolist()
    return covered, (left, top, right, bottom)


def faint(clean: Image, faulty: Image) -> Image:
    """The clean image with a third of the faulty one blended in."""
    return _pixels(cv2.addWeighted(faulty, FAINT_FRACTION, clean, 1 - FAINT_FRACTION, 0))


def _pixels(values: np.typing.NDArray[np.number]) -> Image:
    return np.asarray(values if values.dtype == np.uint8 else values.round().clip(0, 255), dtype=np.uint8)
