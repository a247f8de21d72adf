"""Pictures from their bytes. One that is damaged gives None, never a picture with a part filled in."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from vehicle.preprocessing import Image
from vehicle.recordings import jpeg

MAX_IMAGE_BYTES = 256 << 20
SENSOR_BITS = (8, 10, 12, 14, 16)

Samples = NDArray[Any]  # (height, width, 3), blue first, of 8 or 16 bits


def read_image(file: Path) -> Image | None:
    """The picture, or None if the file is missing, empty, damaged or no picture."""
    samples = read_samples(file)
    return None if samples is None else to_8_bits(samples)


def decode_image(content: bytes) -> Image | None:
    samples = _decode(content)
    return None if samples is None else to_8_bits(samples)


def read_samples(file: Path) -> Samples | None:
    """The picture at the depth at which it is stored."""
    try:
        if not file.is_file() or file.stat().st_size > MAX_IMAGE_BYTES:
            return None
        return _decode(file.read_bytes())
    except OSError:
        return None


def bits_used(pictures: Iterable[Samples]) -> int:
    """The least depth of a sensor that holds every value. Cameras store 10 or 12 bits unscaled in 16."""
    largest = 0
    for samples in pictures:
        largest = max(largest, int(samples.max()))
        if largest >> SENSOR_BITS[-2]:
            break
    return next(bits for bits in SENSOR_BITS if not largest >> bits)


def to_8_bits(samples: Samples, bits: int = 16) -> Image:
    return samples if samples.dtype == np.uint8 else (samples >> (bits - 8)).astype(np.uint8)


def _decode(content: bytes) -> Samples | None:
    if content.startswith(jpeg.START) and jpeg.is_damaged(content):
        return None
    try:  # OpenCV decodes a JPEG too, since it alone obeys the EXIF orientation
        samples = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    except cv2.error:
        return None
    return samples if samples is not None and samples.dtype in (np.uint8, np.uint16) else None
