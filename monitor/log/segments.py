"""MCAP files: writing one chunk at a time, and finding every chunk that is still intact."""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mcap.opcode import Opcode
from mcap.writer import MCAP0_MAGIC, CompressionType, Writer

from lapproof.errors import InputError
from lapproof.monitor.log.records import FORMAT, Channel

NAME = re.compile(r"segment-([0-9]+)\.mcap")

# An uncompressed chunk: opcode, length, two times, size, CRC, an empty compression name, the size again.
CHUNK_START = re.compile(rb"\x06.{24}(?P<size>.{4})\0{4}(?P<crc>.{4})\0{4}(?P=size)\0{4}", re.DOTALL)
COMPRESSED_CHUNK = re.compile(rb"\x06.{36}(\x04\0{3}zstd|\x03\0{3}lz4)", re.DOTALL)
MAX_PASSES = 8  # over a segment, in chunks that prove false. Real damage costs one, as chunks do not overlap
RECORD_START = struct.Struct("<BQ")  # opcode, length
MESSAGE_START = struct.Struct("<HIQQ")  # channel, sequence, log time, publish time


class Message(NamedTuple):
    channel: Channel
    time_ns: int
    data: bytes


def list_segments(folder: Path) -> list[Path]:
    names = (NAME.fullmatch(file.name) for file in folder.iterdir()) if folder.is_dir() else ()
    return [folder / name for _, name in sorted((int(match[1]), match[0]) for match in names if match)]


class Segment:
    """One MCAP file of a log. It is created here, and never opened for writing again."""

    def __init__(self, folder: Path, index: int) -> None:
        self.path = folder / f"segment-{index:06}.mcap"
        self._file = self.path.open("xb")
        self._mcap = Writer(self._file, chunk_size=1 << 62, compression=CompressionType.NONE)
        self._mcap.start(library=FORMAT)
        for channel in Channel:
            name = channel.name.lower()
            schema = self._mcap.register_schema(f"lapproof.{name}", "", b"")
            self._mcap.register_channel(f"/{name}", "msgpack", schema)

    @property
    def size(self) -> int:
        return self._file.tell()

    def write_chunk(self, messages: Sequence[Message]) -> None:
        """Write one chunk. It then outlives the process, and once it is synced a power cut too."""
        for channel, time_ns, data in messages:
            stamp = min(max(time_ns, 0), 2**64 - 1)
            self._mcap.add_message(channel, log_time=stamp, data=data, publish_time=stamp)
        self._mcap.flush()  # type: ignore[no-untyped-call]

    def finish(self) -> None:
        self._mcap.finish()  # type: ignore[no-untyped-call]
        self._file.close()

    def abandon(self) -> None:
        with suppress(OSError):
            self._file.close()


def is_finished(content: bytes) -> bool:
    return content.rstrip(b"\0").endswith(MCAP0_MAGIC, len(MCAP0_MAGIC))


def intact_chunks(content: bytes, source: Path) -> Iterator[memoryview]:
    """The records of each chunk whose CRC is right.

    The mcap package's readers stop at the first damage. Searching for each chunk's start relies on no
    other byte of the file.
    """
    position = wasted = 0
    while start := CHUNK_START.search(content, position):
        size = int.from_bytes(start["size"], "little")
        records = memoryview(content)[start.end() : start.end() + size]
        if 0 < size == len(records) and zlib.crc32(records) == int.from_bytes(start["crc"], "little"):
            yield records
            position = start.end() + size
        else:
            position = start.start() + 1
            if size == len(records):
                wasted += size
            if wasted > MAX_PASSES * len(content):
                raise InputError(f"{source}: not a segment, since it is full of false chunks. Move it.")


def messages_in(records: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Each message's channel and data. Raises struct.error if the chunk is malformed."""
    position = 0
    while position < len(records):
        opcode, length = RECORD_START.unpack_from(records, position)
        body = records[position + RECORD_START.size : position + RECORD_START.size + length]
        position += RECORD_START.size + length
        if opcode == Opcode.MESSAGE:
            yield MESSAGE_START.unpack_from(body)[0], body[MESSAGE_START.size :]
