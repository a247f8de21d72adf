"""Video files, in any format that OpenCV opens."""

from __future__ import annotations

import os
import re
import struct
from array import array
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import repeat
from pathlib import Path

import cv2
import numpy as np

from lapproof.errors import InputError
from lapproof.vehicle.recordings.image_files import step_s
from lapproof.vehicle.recordings.recording import ASSUMED_PERIOD_S, MAX_PIXELS, OUTSIDE, Frame, Recording

COUNTED_SUFFIXES = (".avi", ".m4v", ".mov", ".mp4")  # these state how many frames they hold
TIMED_SUFFIXES = (".flv", ".mkv", ".webm", ".wmv")  # and these their size, and how long they last
# FFmpeg would also take a text file for a video, and follow a playlist to other files.
SUFFIXES = (
    *COUNTED_SUFFIXES,
    *TIMED_SUFFIXES,
    *(".gif", ".h264", ".h265", ".mjpeg", ".mjpg", ".mpeg", ".mpg", ".mts", ".ogv", ".ts"),
)
# The ids of Matroska's header and segment, and then the segment's size in the 8 bytes that muxers reserve.
# It starts with FF if it is unknown.
MATROSKA_SIZE = re.compile(rb"\x1a\x45\xdf\xa3.*?\x18\x53\x80\x67\x01(\0.{6})", re.DOTALL)
FLV_SIZE = re.compile(rb"FLV.*?\0\x08filesize\0(.{8})", re.DOTALL)  # in onMetaData, as a double
# The id of ASF's file properties, their length, the file's own id, and its size.
ASF_SIZE = re.compile(rb"\x30\x26\xb2\x75.*?\xa1\xdc\xab\x8c\x47\xa9\xcf\x11.{32}(.{8})", re.DOTALL)
EDGE_BYTES = 4096  # read at each end of a file
OVERHANG_S = 1.0  # by which the sound may outlast the pictures
GAP_STEPS = 2.5  # times the usual time between frames
MAX_UNREADABLE_RUN = 1000  # frames; the end of the file looks the same as damage
MAX_MISSING = 10_000_000  # frames; a damaged header may state any count


class VideoRecording(Recording):
    """A video's frames. Those that are damaged or cut off are counted, as far as the container allows."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "video", None)
        if path.suffix.lower() not in SUFFIXES:
            raise InputError(
                f"{path}: not named like a video. Give a video, a CSV file, a ROS bag or a folder."
            )
        capture = self._open()
        rate_hz = capture.get(cv2.CAP_PROP_FPS)
        self.period_s = 1 / rate_hz if 0 < rate_hz <= 1000 else ASSUMED_PERIOD_S
        self._listed = max(0, int(capture.get(cv2.CAP_PROP_FRAME_COUNT)))
        pixels = capture.get(cv2.CAP_PROP_FRAME_WIDTH) * capture.get(cv2.CAP_PROP_FRAME_HEIGHT)
        capture.release()
        if pixels > MAX_PIXELS:
            raise InputError(f"{path}: its frames are over {MAX_PIXELS // 10**6} megapixels. Scale it down.")

    def __len__(self) -> int:
        return len(range(self._listed)[self.span.start : self.span.stop])

    def _open(self) -> cv2.VideoCapture:
        os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # damage is counted, not printed
        # An absolute path cannot be taken for a URL or a pipeline.
        capture = cv2.VideoCapture(str(self.path.absolute()))
        if not capture.isOpened():
            raise InputError(
                f"{self.path}: not a video that OpenCV can open. Give a video or a folder of frames."
            )
        return capture

    def _read(self) -> Iterator[Frame | None]:
        outside = 0
        with closing(self._read_all()) as frames:
            for number, frame in enumerate(frames):
                if number in self.span:
                    yield frame
                elif self.span.stop <= number < self._listed:
                    outside += self._listed - number
                    break
                else:
                    outside += 1
        if outside:
            self.counts[OUTSIDE] = outside

    def _read_all(self) -> Generator[Frame | None, None, None]:
        capture = self._open()
        number = unreadable = 0
        time_s, before_s, steps_s = 0.0, None, array("d")
        try:
            while unreadable < MAX_UNREADABLE_RUN:
                decoded, image = capture.read()
                if decoded:
                    clock_s = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
                    if before_s is not None:
                        steps_s.append(step_s(before_s, clock_s, (unreadable + 1) * self.period_s))
                        time_s += steps_s[-1]
                    yield from [None] * unreadable
                    unreadable, before_s = 0, clock_s
                    yield Frame(number, np.asarray(image, dtype=np.uint8), time_s)
                else:
                    unreadable += 1
                number += 1
        finally:
            capture.release()
            usual_s = float(np.median(steps_s)) if steps_s else self.period_s
            if self.path.suffix.lower() not in COUNTED_SUFFIXES:
                # FFmpeg passes over damage in silence, so it cannot be told from a pause.
                self.counts["gaps_in_video"] = int(np.count_nonzero(np.array(steps_s) > GAP_STEPS * usual_s))
        yield from repeat(None, min(self._missing(number - unreadable, time_s, usual_s), MAX_MISSING))

    def _missing(self, found: int, last_s: float, usual_s: float) -> int:
        """How many frames the file should hold beyond those found. An estimate, unless it counts them."""
        if self.path.suffix.lower() in COUNTED_SUFFIXES:
            return self._listed - found
        with self.path.open("rb") as file:
            stated = _stated_size(file.read(EDGE_BYTES))
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - EDGE_BYTES, 0))
            is_zeroed = not any(file.read())  # as by a copy that reserved its room and then broke off
        if stated > size:
            return max(round((found + 0.5) * stated / size) - found, 1)  # the cut is inside a frame
        if stated and not is_zeroed:  # the duration takes in the sound, and any time before the first frame
            return 0
        # OpenCV's count for these is the duration times the rate, pauses included.
        left_s = (self._listed - 1) * self.period_s - last_s
        if self.path.suffix.lower() in TIMED_SUFFIXES and left_s > OVERHANG_S:
            return round(left_s / usual_s)
        return 0


def _stated_size(start: bytes) -> int:
    """The file's size in bytes according to its header, or 0 if that gives none."""
    if stated := MATROSKA_SIZE.match(start[:256]):
        return stated.end() + int.from_bytes(stated[1], "big")
    if stated := ASF_SIZE.match(start):
        return int.from_bytes(stated[1], "little")
    if (stated := FLV_SIZE.match(start)) and 0 < (size := struct.unpack(">d", stated[1])[0]) < 2**63:
        return int(size)
    return 0
