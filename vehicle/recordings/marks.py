"""The mark inside a generated picture, which goes with the file wherever it is copied."""

from __future__ import annotations

import struct
import zlib
from pathlib import Path

import cv2

from vehicle.preprocessing import Image

KEYWORD = b"lapproof\0"
AFTER_HEADER = 33  # a PNG's signature and its IHDR chunk
SEARCHED_BYTES = 4096  # a program that keeps the mark may put other chunks before it


def png(image: Image, mark: str | None = None) -> bytes:
    """The picture without loss, and the mark as a text chunk."""
    content = cv2.imencode(".png", image)[1].tobytes()
    if mark is None:
        return content
    chunk = b"tEXt" + KEYWORD + mark.encode("ascii") + b";"
    framed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return content[:AFTER_HEADER] + framed + content[AFTER_HEADER:]


def mark_of(file: Path | None) -> str | None:
    """What `png` wrote there, or None for a camera's picture."""
    if file is None:
        return None
    with file.open("rb") as content:
        _, found, rest = content.read(SEARCHED_BYTES).partition(b"tEXt" + KEYWORD)
    return rest.partition(b";")[0].decode("ascii", "replace") if found else None
