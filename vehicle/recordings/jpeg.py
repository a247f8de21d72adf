"""Whether a JPEG has all of its pixels. OpenCV fills in what is lost, and tells no caller."""

from __future__ import annotations

import re

import simplejpeg  # type: ignore[import-untyped]

from vehicle.recordings.recording import MAX_PIXELS

START, HUFFMAN_TABLES, SCAN, END = b"\xff\xd8", b"\xff\xc4", b"\xff\xda", b"\xff\xd9"
# What libjpeg says of sound pictures from some cameras. Many a USB camera adds some bytes to the data.
# A hundred or more are left over from damage, unless they are all alike.
HARMLESS = re.compile(
    r"\b\d\d? extraneous|extraneous .* 0x(?!d[0-79])|JFIF revision|Adobe color|SOS parameters|subsampling"
)
BEFORE_MARKER = re.compile(rb"(?=\xff[\xd0-\xd7\xd9])")  # a restart marker, or the end
STANDARD_AC_TABLE = bytes.fromhex("100002010303020403050504040000017d")  # its start: ITU-T T.81, K.3.3.2
ZEROS = bytes(64)  # under that table, whole blocks in which every coefficient is -1


def is_damaged(content: bytes) -> bool:
    if not _looks_damaged(content):
        return False
    at, _ = _find_scan(content)
    # Each interval loses its closing run of one value, but for two bytes that may be data.
    parts = (part[: len(part.rstrip(part[-1:])) + 2] for part in BEFORE_MARKER.split(content[at:]))
    unpadded = content[:at] + b"".join(parts)
    return len(unpadded) == len(content) or _looks_damaged(unpadded)


def _looks_damaged(content: bytes) -> bool:
    return _fails_to_decode(content) or _is_zeroed(content)


def _fails_to_decode(content: bytes) -> bool:
    """Decoding at an eighth of the size still reads all of the data."""
    try:
        height, width, _, _ = simplejpeg.decode_jpeg_header(content)
        if height * width > MAX_PIXELS:
            return True
        simplejpeg.decode_jpeg(content, "gray", min_height=1, min_width=1)
    except KeyError:  # a sampling for which simplejpeg has no name
        pass
    except ValueError as error:
        if not HARMLESS.search(str(error)):
            return True
    else:
        return False
    return content.rfind(END) < content.rfind(SCAN)  # only the first warning is told, and may hide a cut


def _is_zeroed(content: bytes) -> bool:
    """Zeros are valid data, so a lost sector can go unnoticed. With optimised tables they may be sound."""
    at, standard = _find_scan(content)
    return standard and content.find(ZEROS, at, content.find(END, at)) >= 0


def _find_scan(content: bytes) -> tuple[int, bool]:
    """Where the header ends, and whether it has the standard Huffman tables."""
    at, standard = len(START), False
    while content.startswith(b"\xff", at) and not content.startswith(SCAN, at):
        end = at + 2 + int.from_bytes(content[at + 2 : at + 4], "big")
        standard |= content.startswith(HUFFMAN_TABLES, at) and STANDARD_AC_TABLE in content[at:end]
        at = end
    return at, standard
