"""Video files, in any format that OpenCV opens."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path

import cv2
import numpy as np

from monitor.errors import InputError
from vehicle.recordings.recording import ASSUMED_PERIOD_S, MAX_PIXELS, Frame, Recording

# FFmpeg would also take a text file for a video, and follow a playlist to other files.
COUNTED_SUFFIXES = (".avi", ".m4v", ".mov", ".mp4")  # these state how many frames they hold
SUFFIXES = (
    *COUNTED_SUFFIXES,
    ".flv",
    ".gif",
    ".h264",
    ".h265",
    ".mjpeg",
    ".mjpg",
    ".mkv",
    ".mpeg",
    ".mpg",
    ".mts",
    ".ogv",
    ".ts",
    ".webm",
    ".wmv",
)
MAX_UNREADABLE_RUN = 1000  # frames; the end of the file looks the same as damage
MAX_MISSING = 10_000_000  # frames; a damaged header may state any count


class Video(Recording):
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
        return self._listed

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
        capture = self._open()
        number = unreadable = 0
        try:
            while unreadable < MAX_UNREADABLE_RUN:
                decoded, image = capture.read()
                if decoded:
                    yield from [None] * unreadable
                    unreadable = 0
                    yield Frame(number, np.asarray(image, dtype=np.uint8), number * self.period_s)
                else:
                    unreadable += 1
                number += 1
            if self.path.suffix.lower() in COUNTED_SUFFIXES:
                yield from repeat(None, min(self._listed - (number - unreadable), MAX_MISSING))
        finally:
            capture.release()
