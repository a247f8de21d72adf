"""A bag's MCAP file. The format is at https://mcap.dev/spec."""

from __future__ import annotations

import struct
import zlib
from bisect import bisect_right
from collections.abc import Collection, Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import IO

from mcap.opcode import Opcode
from mcap.writer import MCAP0_MAGIC

from lapproof.monitor.log.segments import MESSAGE_START, RECORD_START
from lapproof.vehicle.recordings.bags.storage import (
    Buffer,
    ChunkedStorage,
    Message,
    Topic,
    read_at,
    ros2_type,
    unpack,
)

MAGIC = MCAP0_MAGIC
_FOOTER = struct.Struct("<BQQ12x8s")  # opcode, length, the summary's offset, the magic
_CHUNK_START = struct.Struct("<16xQI")  # the size and the CRC of its records, unpacked
_CHUNK_INDEX = struct.Struct("<16xQ")  # the chunk's offset
_READ = (Opcode.SCHEMA, Opcode.CHANNEL, Opcode.MESSAGE, Opcode.CHUNK_INDEX)


class McapFile(ChunkedStorage):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._types: dict[int, str] = {}  # by schema
        self._channels: dict[int, Topic] = {}
        self._chunks: list[int] = []  # their offsets, if the file has an index

    def scan(self, types: Collection[str], read: Collection[str]) -> Iterator[tuple[Message, Buffer | None]]:
        with self.path.open("rb") as file:
            self._read_summary(file)
            for chunk, start, body, is_sound in self._messages(file):
                channel, _, time_ns, _ = MESSAGE_START.unpack_from(body)
                topic = self._channels.get(channel)
                if topic is None:
                    self.is_whole = False
                elif topic.type in types:
                    content = memoryview(body)[MESSAGE_START.size :]
                    place = (chunk, start + MESSAGE_START.size, len(content)) if is_sound else None
                    yield Message(topic, time_ns, place), content if is_sound and topic.type in read else None

    def _read_summary(self, file: IO[bytes]) -> None:
        """Learn the channels and the chunks from a finished file's end, so as to read on after damage."""
        size = file.seek(0, 2)
        with suppress(struct.error):
            _, _, offset, magic = _FOOTER.unpack(read_at(file, max(size - _FOOTER.size, 0), _FOOTER.size))
            for opcode, _, body in self._records(file, offset) if magic == MAGIC and offset else ():
                self._learn(opcode, body)
        self._chunks.sort()

    def _messages(self, file: IO[bytes]) -> Iterator[tuple[int, int, bytes, bool]]:
        """Each message's chunk, offset and body, and whether the chunk's checksum holds."""
        for opcode, start, body in self._records(file, len(MAGIC)):
            chunk, records, is_sound = 0, iter([(opcode, start, body)]), True
            if opcode == Opcode.CHUNK:
                chunk = start - RECORD_START.size
                content, size, crc = _unpacked(file, chunk)
                # A chunk that is cut short cannot be checked. Each of its pictures still is.
                is_sound = len(content) < size or crc in (0, zlib.crc32(content))
                self.is_whole &= is_sound and len(content) == size
                records = self._records(BytesIO(content), 0, in_chunk=True)
            for kind, offset, record in records:
                if kind == Opcode.MESSAGE and len(record) >= MESSAGE_START.size:
                    yield chunk, offset, record, is_sound
                elif kind in (Opcode.SCHEMA, Opcode.CHANNEL):
                    self._learn(kind, record)

    def _records(self, file: IO[bytes], at: int, in_chunk: bool = False) -> Iterator[tuple[int, int, bytes]]:
        """Each record's opcode, its body's offset and, if it is one to read, its body."""
        size = file.seek(0, 2)
        while at + RECORD_START.size <= size:
            file.seek(at)
            opcode, length = RECORD_START.unpack(file.read(RECORD_START.size))
            start, end = at + RECORD_START.size, at + RECORD_START.size + length
            if opcode == Opcode.FOOTER and not in_chunk and end + len(MAGIC) <= size:
                return
            later = [] if in_chunk else self._chunks[(index := bisect_right(self._chunks, at)) : index + 1]
            is_sound = opcode != 0 and end <= min([size, *later])
            if is_sound or opcode == Opcode.CHUNK:
                yield opcode, start, read_at(file, start, length) if opcode in _READ else b""
            self.is_whole &= is_sound
            at = end if is_sound else min([size, *later])
        self.is_whole &= in_chunk and at == size

    def _learn(self, opcode: int, body: bytes) -> None:
        number = int.from_bytes(body[:2], "little")
        if opcode == Opcode.SCHEMA:
            self._types.setdefault(number, ros2_type(_text_at(body, 2)[0]))
        elif opcode == Opcode.CHANNEL and number not in self._channels:
            name, end = _text_at(body, 4)
            kind = self._types.get(int.from_bytes(body[2:4], "little"), "")
            self._channels[number] = Topic(name, kind, _text_at(body, end)[0])
            self.topics.add(self._channels[number])
        elif opcode == Opcode.CHUNK_INDEX:
            self._chunks += _CHUNK_INDEX.unpack_from(body)

    def _chunk_at(self, file: IO[bytes], offset: int) -> bytes:
        return _unpacked(file, offset)[0]


def _unpacked(file: IO[bytes], offset: int) -> tuple[bytes, int, int]:
    """A chunk's records, and the size and the CRC that they should have."""
    head = read_at(file, offset + RECORD_START.size, 64).ljust(64, b"\0")
    size, crc = _CHUNK_START.unpack_from(head)
    compression, at = _text_at(head, _CHUNK_START.size)
    length = int.from_bytes(head[at : at + 8], "little")
    return unpack(read_at(file, offset + RECORD_START.size + at + 8, length), compression), size, crc


def _text_at(body: bytes, at: int) -> tuple[str, int]:
    """A string that starts with its length, and where it ends."""
    end = at + 4 + int.from_bytes(body[at : at + 4], "little")
    return body[at + 4 : end].decode(errors="replace"), end
