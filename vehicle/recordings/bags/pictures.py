"""The picture in a `sensor_msgs/Image` or `CompressedImage`, blue first."""

from __future__ import annotations

import re
from typing import Any

import cv2
import numpy as np

from lapproof.vehicle.recordings.bags.messages import COMPRESSED
from lapproof.vehicle.recordings.decoding import Samples, decode_samples
from lapproof.vehicle.recordings.recording import MAX_PIXELS

# Channels, and the way to blue first. OpenCV names a Bayer pattern by its second row.
_OF_8_OR_16_BITS = {
    "bgr": (3, None),
    "rgb": (3, cv2.COLOR_RGB2BGR),
    "bgra": (4, cv2.COLOR_BGRA2BGR),
    "rgba": (4, cv2.COLOR_RGBA2BGR),
    "mono": (1, cv2.COLOR_GRAY2BGR),
    "bayer_rggb": (1, cv2.COLOR_BayerBG2BGR),
    "bayer_bggr": (1, cv2.COLOR_BayerRG2BGR),
    "bayer_gbrg": (1, cv2.COLOR_BayerGR2BGR),
    "bayer_grbg": (1, cv2.COLOR_BayerGB2BGR),
}
_ENCODINGS = {
    **{f"{name}{bits}": layout for name, layout in _OF_8_OR_16_BITS.items() for bits in (8, 16)},
    "8uc1": (1, cv2.COLOR_GRAY2BGR),
    "8uc3": (3, None),
    "8uc4": (4, cv2.COLOR_BGRA2BGR),
    "yuv422": (2, cv2.COLOR_YUV2BGR_UYVY),
    "uyvy": (2, cv2.COLOR_YUV2BGR_UYVY),
    "yuv422_yuy2": (2, cv2.COLOR_YUV2BGR_YUY2),
    "yuyv": (2, cv2.COLOR_YUV2BGR_YUY2),
}
_NO_STILL = re.compile(r"depth|^(16u|32f)c1|h\.?26[45]|hevc|av1|vp[89]|theora|zstd", re.IGNORECASE)


def unreadable_encoding(message: Any) -> str | None:
    """The message's encoding, if it is one that is not read, such as depth or video."""
    if message.__msgtype__ == COMPRESSED:
        return str(message.format) if _NO_STILL.search(message.format) else None
    return None if message.encoding.lower() in _ENCODINGS else str(message.encoding)


def samples_of(message: Any) -> Samples | None:
    """The picture at the depth at which it is stored, or None if it is damaged."""
    if unreadable_encoding(message) is not None:
        return None
    try:
        return _compressed(message) if message.__msgtype__ == COMPRESSED else _raw(message)
    except cv2.error:
        return None


def _compressed(message: Any) -> Samples | None:
    """image_transport writes "SOURCE; CODEC compressed STORED". With nothing stored, it is the source's."""
    samples = decode_samples(message.data.tobytes())
    source, _, codec = message.format.lower().partition(";")
    stored = codec.partition("compressed")[2].strip()
    if samples is None:
        return None
    if stored.startswith("rgb"):
        return np.ascontiguousarray(samples[..., ::-1])
    conversion = _ENCODINGS.get(source.strip(), (0, None))[1]
    if source.startswith("bayer") and conversion is not None and not stored.startswith("bgr"):
        return cv2.cvtColor(np.ascontiguousarray(samples[..., 0]), conversion)
    return samples


def _raw(message: Any) -> Samples | None:
    channels, conversion = _ENCODINGS[message.encoding.lower()]
    kind = np.dtype((">u2" if message.is_bigendian else "<u2") if message.encoding.endswith("16") else "u1")
    height, width, step = message.height, message.width, message.step
    row_bytes = width * channels * kind.itemsize
    if not (0 < height * width <= MAX_PIXELS and row_bytes <= step and len(message.data) == height * step):
        return None
    rows = np.array(message.data.reshape(height, step)[:, :row_bytes]).view(kind)
    pixels = rows.astype(kind.newbyteorder("="), copy=False).reshape(height, width, channels)
    return pixels if conversion is None else cv2.cvtColor(pixels, conversion)
