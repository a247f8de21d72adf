"""The part of writing a log that waits for the disk: segments, syncing and free space."""

from __future__ import annotations

import queue
import shutil
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lapproof.files import sync
from lapproof.monitor.log.records import Channel
from lapproof.monitor.log.segments import Message, Segment

SEGMENT_S = 60.0
SEGMENT_BYTES = 16 << 20


class Disk:
    """A folder of segments to append chunks to. Only one thread may use it at a time."""

    def __init__(self, folder: Path, header: bytes) -> None:
        self._folder, self._header = folder, header
        self._segment: Segment | None = None
        self._segments = 0
        self._opened_s = 0.0
        # A slow fsync must not hold up the next chunk, or a kill would lose it.
        self._unsynced: queue.SimpleQueue[Path | None] = queue.SimpleQueue()
        self._syncer = threading.Thread(target=self._sync_all, name="lapproof-sync", daemon=True)
        self._syncer.start()
        self._unsynced.put(folder.absolute().parent)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._folder).free

    def append(self, status: Message, messages: Sequence[Message], last: bool = False) -> None:
        """Write one chunk. After an OSError, the next one starts a new segment."""
        try:
            if self._segment and not last and self._is_full(self._segment):
                self._finish(self._segment)
            if self._segment is None:
                self._segments += 1
                self._segment = Segment(self._folder, self._segments - 1)
                self._opened_s = time.monotonic()
                self._unsynced.put(self._folder)
                messages = [Message(Channel.HEADER, status.time_ns, self._header), *messages]
            elif last:  # a second copy, for a log of one segment whose first chunk gets damaged
                messages = [*messages, Message(Channel.HEADER, status.time_ns, self._header)]
            self._segment.write_chunk([status, *messages])
            self._unsynced.put(self._segment.path)
            if last:
                self._finish(self._segment)
        except OSError:
            self._abandon()
            raise

    def close(self) -> None:
        self._abandon()
        self._unsynced.put(None)
        self._syncer.join()

    def _is_full(self, segment: Segment) -> bool:
        return segment.size > SEGMENT_BYTES or time.monotonic() - self._opened_s > SEGMENT_S

    def _finish(self, segment: Segment) -> None:
        segment.finish()
        self._segment = None
        self._unsynced.put(segment.path)

    def _abandon(self) -> None:
        if self._segment:
            self._segment.abandon()
        self._segment = None

    def _sync_all(self) -> None:
        paths: set[Path | None] = set()
        while None not in paths:
            paths = {self._unsynced.get()}
            paths.update(self._unsynced.get() for _ in range(self._unsynced.qsize()))
            for path in filter(None, paths):
                with suppress(OSError):  # what did not reach the disk shows as damage when the log is read
                    sync(path)
