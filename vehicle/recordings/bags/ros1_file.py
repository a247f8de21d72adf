"""A ROS 1 bag, of format 2.0."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from io import BytesIO
from typing import IO, NamedTuple

from lapproof.errors import InputError
from lapproof.vehicle.recordings.bags.storage import (
    MAX_RECORD_BYTES,
    Buffer,
    ChunkedStorage,
    Message,
    Topic,
    read_at,
    ros2_type,
    unpack,
)

MAGIC = b"#ROSBAG V2.0\n"
_MESSAGE, _BAG_HEADER, _CHUNK, _CONNECTION = b"\x02", b"\x03", b"\x05", b"\x07"
_MAX_HEADER_BYTES = 1 << 20


class _Record(NamedTuple):
    offset: int
    fields: dict[bytes, bytes]
    start: int  # of its data
    length: int

    def number(self, name: bytes) -> int:
        return int.from_bytes(self.fields.get(name, b"")[:8], "little")

    def text(self, name: bytes) -> str:
        return self.fields.get(name, b"").decode(errors="replace")


class Ros1File(ChunkedStorage):
    def scan(self, types: Collection[str], read: Collection[str]) -> Iterator[tuple[Message, Buffer | None]]:
        connections: dict[int, Topic] = {}
        with self.path.open("rb") as file:
            for chunk, source, record in self._all_records(file):
                op, topic = record.fields[b"op"], connections.get(record.number(b"conn"))
                if op == _CONNECTION and topic is None:
                    kind = _fields(read_at(source, record.start, record.length)).get(b"type", b"")
                    topic = Topic(record.text(b"topic"), ros2_type(kind.decode(errors="replace")), "ros1")
                    connections[record.number(b"conn")] = topic
                    self.topics.add(topic)
                elif op == _MESSAGE and topic is None:
                    self.is_whole = False
                elif op == _MESSAGE and topic and topic.type in types:
                    nanoseconds, seconds = divmod(record.number(b"time"), 1 << 32)
                    place = chunk, record.start, record.length
                    content = read_at(source, *place[1:]) if topic.type in read else None
                    yield Message(topic, seconds * 10**9 + nanoseconds, place), content

    def _all_records(self, file: IO[bytes]) -> Iterator[tuple[int, IO[bytes], _Record]]:
        """Each record with its chunk's offset and content. A finished file's connections come first."""
        size, header = file.seek(0, 2), _record_at(file, len(MAGIC))
        if header and header.text(b"encryptor") not in ("", "rosbag/NoEncryptor"):
            raise InputError(f"{self.path}: it is encrypted. Run 'rosbag decrypt' on it first.")
        index = header.number(b"index_pos") if header and header.fields[b"op"] == _BAG_HEADER else 0
        if 0 < index <= size:
            yield from ((0, file, record) for record in self._records(file, index))
        else:
            self.is_whole = False
        for record in self._records(file, len(MAGIC)):
            if record.fields[b"op"] != _CHUNK:
                yield 0, file, record
            elif record.length or record.text(b"compression") != "none":
                # An open chunk's sizes are still 0. If it is not compressed, its records simply follow.
                content = BytesIO(records := self._chunk_at(file, record.offset))
                self.is_whole &= len(records) == record.number(b"size")
                yield from ((record.offset, content, inner) for inner in self._records(content, 0))

    def _records(self, file: IO[bytes], at: int) -> Iterator[_Record]:
        size = file.seek(0, 2)
        while at < size and (record := _record_at(file, at)):
            at = record.start + record.length
            if at <= size or record.fields[b"op"] == _CHUNK:
                yield record
        self.is_whole &= at == size

    def _chunk_at(self, file: IO[bytes], offset: int) -> bytes:
        if not (chunk := _record_at(file, offset)):
            return b""
        return unpack(
            read_at(file, chunk.start, chunk.length or MAX_RECORD_BYTES), chunk.text(b"compression")
        )


def _record_at(file: IO[bytes], offset: int) -> _Record | None:
    file.seek(offset)
    length = int.from_bytes(file.read(4), "little")
    head = file.read(length + 4) if length <= _MAX_HEADER_BYTES else b""
    fields = _fields(head[:length])
    if len(head) < length + 4 or b"op" not in fields:
        return None
    return _Record(offset, fields, offset + length + 8, int.from_bytes(head[length:], "little"))


def _fields(header: bytes) -> dict[bytes, bytes]:
    """The `name=value` pairs, each of which starts with its length."""
    fields, at = {}, 0
    while length := int.from_bytes(header[at : at + 4], "little"):
        name, _, value = header[at + 4 : at + 4 + length].partition(b"=")
        fields[name] = value
        at += 4 + length
    return fields
