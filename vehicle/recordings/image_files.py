"""Recordings that keep a file for each frame."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import cv2
import numpy as np

from vehicle.model import LabelKind
from vehicle.preprocessing import Image
from vehicle.recordings.marks import mark_of
from vehicle.recordings.recording import ASSUMED_PERIOD_S, Frame, Recording

IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"})
MAX_PAUSE_S = 3600.0  # a longer one is a wall clock being set, or another day
MAX_IMAGE_BYTES = 256 << 20
JPEG_START, JPEG_SCAN, JPEG_END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"


@dataclass(frozen=True)
class Entry:
    number: int
    file: Path | None  # None if the record that should name it is damaged
    clock_s: float | None = None  # the recorder's wall clock, which may jump
    label: float | None = None


class ImageFiles(Recording):
    def __init__(self, path: Path, format_name: str, kind: LabelKind | None, entries: Sequence[Entry]):
        labelled = any(entry.label is not None for entry in entries)
        super().__init__(path, format_name, kind if labelled else None)
        self._entries = entries
        steps_s = (step_s(before.clock_s, now.clock_s) for before, now in pairwise(entries))
        self._times_s = list(accumulate(steps_s, initial=0.0))

    def __len__(self) -> int:
        return len(self._entries)

    def file_of(self, frame: Frame) -> Path | None:
        return next(entry.file for entry in self._entries if entry.number == frame.number)

    def _read(self) -> Iterator[Frame | None]:
        return self.frames_at(range(len(self)))

    def frames_at(self, positions: Iterable[int]) -> Iterator[Frame | None]:
        """Those frames alone, with None for a damaged one."""
        for position in positions:
            entry = self._entries[position]
            if entry.file is None or (image := read_image(entry.file)) is None:
                yield None
                continue
            label = None if entry.label is None else min(max(entry.label, 0.0), 1.0)
            yield Frame(entry.number, image, self._times_s[position], label, generated=mark_of(entry.file))


def step_s(before_s: float | None, now_s: float | None) -> float:
    if before_s is None or now_s is None or now_s <= before_s:
        return ASSUMED_PERIOD_S
    return min(now_s - before_s, MAX_PAUSE_S)


def read_image(file: Path) -> Image | None:
    """The picture, or None if the file is missing, empty, cut short or no picture."""
    try:
        if not file.is_file() or file.stat().st_size > MAX_IMAGE_BYTES:
            return None
        return decode_image(file.read_bytes())
    except OSError:
        return None


def decode_image(content: bytes) -> Image | None:
    # The decoder would fill in the missing part of a cut JPEG, and the monitor would learn from it.
    if content.startswith(JPEG_START) and content.rfind(JPEG_END) < content.rfind(JPEG_SCAN):
        return None
    try:
        image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)
    except cv2.error:
        return None
    return None if image is None else np.asarray(image, dtype=np.uint8)


def list_images(folder: Path) -> list[Path]:
    """In natural order, so that 2 comes before 10. Hidden files, such as macOS's `._*`, are left out."""
    files = [f for f in folder.iterdir() if f.suffix.lower() in IMAGE_SUFFIXES and not f.name.startswith(".")]
    return sorted(files, key=natural_order)


def natural_order(file: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"([0-9]+)", file.stem.lower())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], file.name
