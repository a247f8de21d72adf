"""Several folders that hold one log, as when it was copied off the car while it grew, and again later."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from monitor.errors import InputError
from monitor.files import require_file
from monitor.log.reader import MAX_SEGMENT_BYTES
from monitor.log.segments import list_segments


def log_bytes(folder: Path) -> int:
    """Refuses a segment that must not be read whole."""
    segments = list_segments(folder)
    for segment in segments:
        require_file(segment, MAX_SEGMENT_BYTES, "No segment is. Move it.")
    return sum(segment.stat().st_size for segment in segments)


def fullest_copy(copies: Iterable[Path]) -> Path:
    """The one that holds all that the others do. They may not know of the trouble that came next."""
    fullest, *others = sorted(copies, key=lambda copy: (-log_bytes(copy), copy))
    for other in others:
        if not all(_starts_with(fullest / segment.name, segment) for segment in list_segments(other)):
            raise InputError(
                f"{other}: is a copy of the same log as {fullest}, but has parts that are missing or "
                "different there. Leave one out, or put their segments into one folder, keeping the larger "
                "of two with one name."
            )
    return fullest


def _starts_with(whole: Path, part: Path) -> bool:
    return whole.exists() and whole.read_bytes().startswith(part.read_bytes())
