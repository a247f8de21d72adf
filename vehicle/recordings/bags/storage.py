"""What the three kinds of bag file share: a scan that finds the messages, and reading one again.

ROS's own readers, and the `rosbags` package's, rely on an index that a killed recorder never writes. So
these walk the records themselves, and keep whatever is intact.
"""

from __future__ import annotations

import bz2
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import IO, Any, NamedTuple

import lz4.frame  # type: ignore[import-untyped]
import zstandard

MAX_RECORD_BYTES = 1 << 30  # of a chunk or a message, packed or unpacked
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_BLOCK_BYTES = 1 << 16

Place = tuple[int, ...]  # where a message lies in its file
Buffer = bytes | memoryview


class Topic(NamedTuple):
    name: str
    type: str  # as ROS 2 spells it
    serialisation: str  # "cdr" or "ros1"


class Message(NamedTuple):
    topic: Topic
    time_ns: int  # at which the recorder received it
    place: Place | None  # None if it is damaged


class Storage(ABC):
    """One file of a bag."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.topics: set[Topic] = set()  # all that `scan` has met
        self.is_whole = True  # until `scan` meets damage or an early end

    @abstractmethod
    def scan(self, types: Collection[str], read: Collection[str]) -> Iterator[tuple[Message, Buffer | None]]:
        """The messages of these `types` in the order of writing, with the content of those in `read`."""

    @abstractmethod
    def reader(self) -> AbstractContextManager[Callable[[Place], Buffer]]:
        """A function that gives a message's content, which is empty or cut if it is damaged."""


class ChunkedStorage(Storage):
    """A file of records, most of them inside chunks.

    A place is the chunk's offset, or 0 outside any, and the message's offset and length within it.
    """

    @abstractmethod
    def _chunk_at(self, file: IO[bytes], offset: int) -> bytes:
        """The records of the chunk at this offset."""

    @contextmanager
    def reader(self) -> Iterator[Callable[[Place], Buffer]]:
        with self.path.open("rb") as file:
            chunk_at = lru_cache(2)(lambda offset: memoryview(self._chunk_at(file, offset)))

            def read(place: Place) -> Buffer:
                chunk, start, length = place
                return chunk_at(chunk)[start : start + length] if chunk else read_at(file, start, length)

            yield read


def read_at(file: IO[bytes], offset: int, length: int) -> bytes:
    """Up to `length` bytes. A damaged length takes no more memory than the file has."""
    length = min(length, file.seek(0, 2) - offset, MAX_RECORD_BYTES)
    if length <= 0:
        return b""
    file.seek(offset)
    return file.read(length)


def ros2_type(name: str) -> str:
    """`sensor_msgs/msg/Image` for `sensor_msgs/Image`."""
    return name.replace("/", "/msg/") if name.count("/") == 1 else name


def unpacked_blocks(packed: IO[bytes], compression: str) -> Iterator[bytes]:
    """A compressed stream's content, as far as it can be unpacked."""
    with suppress(EOFError, OSError, RuntimeError, zstandard.ZstdError):
        stream: Any
        if compression == "zstd":
            stream = zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)
        else:
            stream = {"bz2": bz2.open, "lz4": lz4.frame.open}[compression](packed)
        while block := stream.read1(_BLOCK_BYTES):
            yield block


def unpack(content: bytes, compression: str) -> bytes:
    """A chunk or a message, as far as it can be unpacked and up to the limit."""
    if compression in ("", "none"):
        return content
    unpacked = BytesIO()
    for block in (
        unpacked_blocks(BytesIO(content), compression) if compression in ("bz2", "lz4", "zstd") else ()
    ):
        if unpacked.write(block) and unpacked.tell() >= MAX_RECORD_BYTES:
            break
    return unpacked.getvalue()
