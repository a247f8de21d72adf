"""A ROS 2 bag's SQLite file."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from lapproof.vehicle.recordings.bags.storage import Buffer, Message, Place, Storage, Topic, ros2_type

MAGIC = b"SQLite format 3\0"
JOURNALS = ("-wal", "-journal")
_TABLES = "SELECT count(*) FROM sqlite_master WHERE name IN ('topics', 'messages') AND rootpage > 0"
_TOPICS = "SELECT id, name, type, serialization_format FROM topics"
_MESSAGES = "SELECT rowid, topic_id, timestamp FROM messages WHERE rowid >= ? ORDER BY rowid"
_LONGEST_SKIP = 1 << 32  # rows, in search of the end of a damaged stretch


class SqliteFile(Storage):
    """The file is never written. A place is a row's id."""

    def scan(self, types: Collection[str], read: Collection[str]) -> Iterator[tuple[Message, Buffer | None]]:
        try:
            with self._connected() as database:
                if database.execute(_TABLES).fetchone() != (2,):
                    raise sqlite3.DatabaseError
                topics = {
                    number: Topic(str(name), ros2_type(str(kind)), str(serialisation))
                    for number, name, kind, serialisation in database.execute(_TOPICS)
                }
                self.topics.update(topics.values())
                for row, number, time_ns in self._rows(database):
                    if (topic := topics.get(number)) and topic.type in types:
                        message = Message(topic, time_ns if isinstance(time_ns, int) else 0, (row,))
                        yield message, _content(database, (row,)) if topic.type in read else None
        except (sqlite3.DatabaseError, UnicodeDecodeError):
            self.is_whole = False

    def _rows(self, database: sqlite3.Connection) -> Iterator[tuple[int, object, object]]:
        """Every row that can be reached. Past a damaged page, ever later ids are tried."""
        last, skip = -1, 1
        while skip < _LONGEST_SKIP and last < 2**62:
            try:
                for row in database.execute(_MESSAGES, (last + skip,)):
                    if row[0] > last:
                        last, skip = row[0], 1
                        yield row
                return
            except sqlite3.DatabaseError:
                self.is_whole = False
                skip += 1 + skip // 8

    @contextmanager
    def reader(self) -> Iterator[Callable[[Place], Buffer]]:
        with self._connected() as database:
            yield partial(_content, database)

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        # A camera starts to read in one thread, and goes on in another.
        address = f"{self.path.absolute().as_uri()}?immutable=1"
        with closing(sqlite3.connect(address, uri=True, check_same_thread=False)) as database:
            database.execute("PRAGMA writable_schema = ON")  # so that a file that is cut short opens
            yield database


def apply_journal(copy: Path) -> bool:
    """Merge a journal into a copy of its database, which SQLite does on opening it. Returns if it could."""
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(copy)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return True
    return False


def _content(database: sqlite3.Connection, place: Place) -> bytes:
    with suppress(sqlite3.DatabaseError):
        for (content,) in database.execute("SELECT data FROM messages WHERE rowid = ?", place):
            return content if isinstance(content, bytes) else b""
    return b""
