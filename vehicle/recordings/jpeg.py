"""Whether a JPEG has all of its pixels. OpenCV fills in what is lost, and tells no caller."""

from __future__ import annotations

import re

import simplejpeg  # type: ignore[import-untyped]

from vehicle.recordings.recording import MAX_PIXELS

START, HUFFMAN_TABLES, SCAN, END = b"\xff\xd8", b"\xff\xc4", b"\xff\xda", b"\xff\xd9"
# What libjpeg says of sound pictures from some cameras. Many a USB camera adds a few bytes to the data.
HARMLESS = re.compile(
    r"\b\d extraneous|extraneous .* 0x(?!d[0-79])|JFIF revision|Adobe color|SOS parameters|subsampling"
)
STANDARD_AC_TABLE = bytes.fromhex("100002010303020403050504040000017d")  # its start: ITU-T T.81, K.3.3.2
ZEROS = bytes(64)  # under that table, whole blocks in which every coefficient is -1


def is_damaged(content: bytes) -> bool:
    if _fails_to_decode(content):
        unpadded = content.rpartition(END)[0].rstrip(b"\0") + b"\0" + END
        return len(unpadded) >= len(content) or _fails_to_decode(unpadded) or _is_zeroed(unpadded)
    return _is_zeroed(content)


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
    at, standard = len(START), False
    while content.startswith(b"\xff", at) and not content.startswith(SCAN, at):
        end = at + 2 + int.from_bytes(content[at + 2 : at + 4], "big")
        standard |= content.startswith(HUFFMAN_TABLES, at) and STANDARD_AC_TABLE in content[at:end]
        at = end
    return standard and content.find(ZEROS, at, content.find(END, at)) >= 0
