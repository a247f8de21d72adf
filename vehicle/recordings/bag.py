"""ROS 1 and ROS 2 bags with raw or compressed images, read without ROS."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from lapproof.errors import InputError
from lapproof.vehicle.model.preprocessing import Image
from lapproof.vehicle.recordings.decoding import decode_image
from lapproof.vehicle.recordings.image_files import natural_order, step_s
from lapproof.vehicle.recordings.recording import Frame, Recording

SUFFIXES = (".bag", ".db3", ".mcap")
RAW, COMPRESSED = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"
_NOT_A_CAMERA = ("depth", "disparity", "infra", "mask", "debug")

# Bytes for each pixel, and the way to blue first. OpenCV names a Bayer pattern by its second row.
_ENCODINGS = {
    "bgr8": (3, None),
    "8uc3": (3, None),
    "rgb8": (3, cv2.COLOR_RGB2BGR),
    "bgra8": (4, cv2.COLOR_BGRA2BGR),
    "8uc4": (4, cv2.COLOR_BGRA2BGR),
    "rgba8": (4, cv2.COLOR_RGBA2BGR),
    "mono8": (1, cv2.COLOR_GRAY2BGR),
    "8uc1": (1, cv2.COLOR_GRAY2BGR),
    "yuv422": (2, cv2.COLOR_YUV2BGR_UYVY),
    "uyvy": (2, cv2.COLOR_YUV2BGR_UYVY),
    "yuv422_yuy2": (2, cv2.COLOR_YUV2BGR_YUY2),
    "yuyv": (2, cv2.COLOR_YUV2BGR_YUY2),
    "bayer_rggb8": (1, cv2.COLOR_BayerBG2BGR),
    "bayer_bggr8": (1, cv2.COLOR_BayerRG2BGR),
    "bayer_gbrg8": (1, cv2.COLOR_BayerGR2BGR),
    "bayer_grbg8": (1, cv2.COLOR_BayerGB2BGR),
}


def bag_parts(path: Path) -> list[Path]:
    """The files or folder to open, or none if `path` is no bag. A power cut leaves no metadata.yaml."""
    if not path.is_dir():
        return [path] if path.suffix.lower() in SUFFIXES and path.is_file() else []
    files = [file for file in path.iterdir() if not file.name.startswith(".") and file.is_file()]
    if (path / "metadata.yaml").is_file() and any(set(file.suffixes) & {".db3", ".mcap"} for file in files):
        return [path]
    return sorted((file for file in files if file.suffix in SUFFIXES), key=natural_order)


class BagRecording(Recording):
    """The images of one topic: the one named, or else the busiest that looks like a camera's."""

    def __init__(self, path: Path, topic: str | None = None) -> None:
        super().__init__(path, "ROS bag", None)
        self._parts = bag_parts(path)
        counts: Counter[str] = Counter()
        for part in self._parts:
            with _opened(part) as reader:
                for connection in reader.connections:
                    if connection.msgtype in (RAW, COMPRESSED):
                        counts[connection.topic] += connection.msgcount
        topics = [name for name in sorted(counts) if counts[name]]
        if not topics:
            raise InputError(f"{path}: no topic holds sensor_msgs images. Record the camera's topic too.")
        wanted = [name for name in topics if topic is None or name.strip("/") == topic.strip("/")]
        if not wanted:
            raise InputError(f"{path}: has no images on {topic}. It has them on {', '.join(topics)}.")
        self.topic = max(
            wanted, key=lambda name: (not any(w in name.lower() for w in _NOT_A_CAMERA), counts[name])
        )
        self._count = counts[self.topic]
        if others := [name for name in wanted if name != self.topic]:
            self.notes.append(
                f"reading {self.topic} and not {', '.join(others)}; to choose, give {path}:{others[0]}"
            )

    def __len__(self) -> int:
        return self._count

    def _read(self) -> Iterator[Frame | None]:
        time_s, before_s = 0.0, None
        for number, (clock_ns, message) in enumerate(self._messages()):
            time_s += step_s(before_s, clock_ns / 1e9) if number else 0
            before_s = clock_ns / 1e9
            image = None if message is None else self._decode(message)
            yield None if image is None else Frame(number, image, time_s)

    def _messages(self) -> Iterator[tuple[int, Any]]:
        from rosbags.highlevel import AnyReaderError

        for part in self._parts:
            with _opened(part) as reader:
                chosen = [
                    c for c in reader.connections if c.topic == self.topic and c.msgtype in (RAW, COMPRESSED)
                ]
                for connection, clock_ns, content in reader.messages(chosen) if chosen else ():
                    try:
                        yield clock_ns, reader.deserialize(content, connection.msgtype)
                    except AnyReaderError:
                        yield clock_ns, None

    def _decode(self, message: Any) -> Image | None:
        if message.__msgtype__ == COMPRESSED:
            image = decode_image(message.data.tobytes())
            swapped = image is not None and "compressed rgb" in message.format  # as image_transport marks it
            return np.ascontiguousarray(image[..., ::-1]) if image is not None and swapped else image
        if message.encoding.lower() not in _ENCODINGS:
            raise InputError(
                f"{self.path}: {self.topic} is encoded as {message.encoding!r}, which lapproof does "
                f"not read. Choose another topic with {self.path}:/TOPIC, or record it as bgr8."
            )
        depth, conversion = _ENCODINGS[message.encoding.lower()]
        height, width, step = message.height, message.width, message.step
        if not (height and 0 < width * depth <= step and len(message.data) == height * step):
            return None
        pixels = np.array(message.data.reshape(height, step)[:, : width * depth]).reshape(
            height, width, depth
        )
        try:
            return pixels if conversion is None else np.asarray(cv2.cvtColor(pixels, conversion), np.uint8)
        except cv2.error:
            return None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from rosbags.highlevel import AnyReader
    from rosbags.typesys import Stores, get_typestore

    try:
        # Bags from before ROS 2 Iron hold no definitions of their messages.
        with AnyReader([path], default_typestore=get_typestore(Stores.ROS2_HUMBLE)) as reader:
            yield reader
    except Exception as error:  # each storage format and each compression has errors of its own
        if "Profile is not ros2" in str(error):  # an MCAP file may hold anything
            raise InputError(
                f"{path}: an MCAP file, but no ROS 2 bag. Give a ROS 1 bag as .bag, and a log as its folder."
            ) from error
        raise InputError(
            f"{path}: cannot be read as a ROS bag ({str(error).rstrip('.')}). If it was cut short, "
            "mend it with 'rosbag reindex', 'ros2 bag reindex' or 'mcap recover'."
        ) from error
