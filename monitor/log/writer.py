"""Writing a log from a thread of its own, so that the disk never delays a tick."""

from __future__ import annotations

import errno
import secrets
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lapproof.errors import InputError
from lapproof.monitor.log.disk import Disk
from lapproof.monitor.log.records import (
    FORMAT,
    VERSION,
    Channel,
    ChunkStatus,
    Event,
    FrameRecord,
    ImageRecord,
    pack,
)
from lapproof.monitor.log.segments import Message

FLUSH_S = 0.2
GRACE_S = 0.1  # a chunk that is due waits this long for a record, to be written between two ticks
CHUNK_BYTES = 1 << 20
RESERVE_BYTES = 100 << 20
RETRY_S = 1.0  # after a failed write
CLOSE_TIMEOUT_S = 20.0
ID_LETTERS = "23456789abcdefghjkmnpqrstuvwxyz"  # none that look alike

# An image may be given as a function that encodes it, so that the writer's thread does that work.
Record = FrameRecord | Event | ImageRecord | Callable[[], ImageRecord]


@dataclass(frozen=True)
class Priority:
    """A kind of record, and the pressure under which it is dropped."""

    counter: str  # where its drops are counted
    backlog: int  # it is dropped when this many records are waiting
    headroom_bytes: int  # or when less than this is free beyond the reserve


IMAGES = Priority("dropped_images", 256, 200 << 20)
ORDINARY = Priority("dropped_frames", 4096, 50 << 20)
FLAGGED = Priority("dropped_flagged_frames", 16384, 0)
EVENTS = Priority("dropped_events", 16384, 0)
URGENT = (FLAGGED, EVENTS)


class Drop(NamedTuple):
    time_s: float  # on the monotonic clock
    detail: str  # what was dropped, and why


_Queue = deque[tuple[Priority, Record] | None]  # None: urgent records were dropped here


class LogWriter:
    """The writer of a new log in `folder`, which must exist and hold none.

    On a car, `put` never waits and never raises: under pressure it drops records and counts them. With
    `lossless`, as in a replay, it waits for the disk instead, and raises the OSError of a failed write.
    """

    def __init__(
        self,
        folder: Path,
        backbone_digest: str,
        header: Mapping[str, Any],
        lossless: bool = False,
        reserve_bytes: int = RESERVE_BYTES,
    ) -> None:
        self.id = "".join(secrets.choice(ID_LETTERS) for _ in range(6))
        self._backbone, self._lossless, self._reserve_bytes = backbone_digest, lossless, reserve_bytes
        self._changed = threading.Condition()  # guards the next five; never held across a disk call
        self._waiting: _Queue = deque()
        # On a car images wait apart, and go last: encoding those that led up to an incident takes
        # long enough for a kill to lose the incident's own frames, were they queued behind.
        self._images: _Queue = deque()
        self._counts: Counter[str] = Counter()
        self._closing: bool | None = None  # once closing, whether the drive ended in good order
        self._failure: Exception | None = None
        self.latest_drop: Drop | None = None
        self._dropped_kinds: set[str] = set()
        self._chunks = self._frames = self._time_ns = 0
        self._place = folder.absolute().parent  # for messages; the folder itself may be a hidden draft
        self._retry_s, self._write_error = 0.0, ""
        self._gap = False  # whether urgent records were dropped since the latest chunk
        identity = {"format": FORMAT, "version": VERSION, "log": self.id, "backbone": backbone_digest}
        self._disk = Disk(folder, pack({**header, **identity}))
        try:
            if self._disk.free_bytes() < reserve_bytes:
                raise InputError(
                    f"{self._place}: under {reserve_bytes >> 20} MB is free. Make room for the log."
                )
            self._append([], last=False, dropped=Counter())
        except BaseException:
            self._disk.close()
            raise
        self._thread = threading.Thread(target=self._run, name="lapproof-log", daemon=True)
        self._thread.start()

    def put(self, record: Record) -> None:
        priority = _priority(record)
        with self._changed:
            if self._lossless:
                self._changed.wait_for(lambda: len(self._waiting) < IMAGES.backlog or self._failure)
                if self._failure:
                    raise self._failure
            if len(self._waiting) + len(self._images) < priority.backlog:
                queue = self._images if priority is IMAGES and not self._lossless else self._waiting
                queue.append((priority, record))
                self._changed.notify_all()
            else:
                self._counts[priority.counter] += 1
                self._note_drop([priority.counter], "the disk is too slow")
                if priority in URGENT and self._waiting[-1]:
                    self._waiting.append(None)

    def count(self, name: str, amount: int = 1) -> None:
        """Add to a total that the log keeps, such as "damaged_frames"."""
        with self._changed:
            self._counts[name] += int(amount)

    @property
    def counts(self) -> dict[str, int]:
        with self._changed:
            return dict(self._counts)

    def close(self, complete: bool = True) -> None:
        """Write what is waiting. On a car, a disk that hangs is given up on."""
        with self._changed:
            self._closing = complete
            self._changed.notify_all()
        self._thread.join(None if self._lossless else CLOSE_TIMEOUT_S)
        if self._failure and self._lossless:
            raise self._failure

    def _run(self) -> None:
        try:
            last = False
            while not last:
                batch, last = self._gather()
                self._write(batch, last)
        except Exception as error:
            with self._changed:
                self._failure = error
                self._changed.notify_all()
        finally:
            self._disk.close()

    def _gather(self) -> tuple[list[tuple[Priority, Message]], bool]:
        """The next chunk's messages, and whether it is the last.

        Records are encoded as they come, which is while the loop waits for its camera.
        """
        batch: list[tuple[Priority, Message]] = []
        size = 0
        due_s = time.monotonic() + FLUSH_S
        while size < CHUNK_BYTES:
            with self._changed:
                left_s = due_s - time.monotonic()
                patience_s = left_s + GRACE_S if left_s > 0 else 0
                self._changed.wait_for(
                    lambda: self._waiting or self._images or self._closing is not None, patience_s
                )
                queue = self._waiting or self._images
                if not queue or (batch and (left_s <= 0 or not queue[0])):
                    return batch, not queue and self._closing is not None
                entry = queue.popleft()
                self._changed.notify_all()
            if entry is None:
                self._gap = True
                continue
            priority, record = entry
            try:
                batch.append((priority, _encode(record)))
                size += len(batch[-1][1].data)
            except Exception:
                if self._lossless:
                    raise
                self.count(priority.counter)
                self._note_drop([priority.counter], "one could not be encoded")
                self._gap |= priority in URGENT
        return batch, False

    def _write(self, batch: list[tuple[Priority, Message]], last: bool) -> None:
        dropped = Counter(priority.counter for priority, _ in batch)
        errors = 0
        try:
            room = self._disk.free_bytes() - self._reserve_bytes - sum(len(m.data) for _, m in batch)
            if self._lossless and room < 0:
                raise OSError(errno.ENOSPC, "No space is left for the log")
            kept = [(p, message) for p, message in batch if self._lossless or room >= p.headroom_bytes]
            if last or (kept and time.monotonic() >= self._retry_s):
                unwritten = dropped - Counter(priority.counter for priority, _ in kept)
                self._append([message for _, message in kept], last, unwritten)
                dropped = unwritten
        except OSError as error:
            if self._lossless:
                raise OSError(error.errno, error.strerror, str(self._place)) from error
            self._retry_s, self._write_error = time.monotonic() + RETRY_S, error.strerror or str(error)
            errors = 1
        if dropped:
            failing = errors or time.monotonic() < self._retry_s
            self._note_drop(
                dropped, f"a write failed ({self._write_error})" if failing else "the disk is nearly full"
            )
        self._gap |= _any_urgent(dropped)
        with self._changed:
            self._counts.update(dropped + Counter(write_errors=errors))

    def _note_drop(self, counters: Iterable[str], cause: str) -> None:
        self._dropped_kinds.update(counters)
        what = "images" if self._dropped_kinds == {IMAGES.counter} else "records"
        self.latest_drop = Drop(time.monotonic(), f"the log is dropping {what}: {cause}")

    def _append(self, messages: list[Message], last: bool, dropped: Counter[str]) -> None:
        status = ChunkStatus(
            log=self.id,
            backbone=self._backbone,
            chunk=self._chunks,
            frames_before=self._frames,
            counts=Counter(self.counts) + dropped,
            gap=self._gap or _any_urgent(dropped),
            closed=last and bool(self._closing),
            wall_ns=time.time_ns(),
        )
        self._chunks += 1  # even if the write fails: the chunk may have reached the disk all the same
        self._time_ns = max([self._time_ns, *(message.time_ns for message in messages)])
        self._disk.append(Message(Channel.STATUS, self._time_ns, pack(status)), messages, last)
        self._gap = False
        self._frames += sum(message.channel is Channel.FRAME for message in messages)


def _any_urgent(dropped: Counter[str]) -> bool:
    return any(dropped[priority.counter] for priority in URGENT)


def _priority(record: Record) -> Priority:
    if isinstance(record, FrameRecord):
        return FLAGGED if record.alarms else ORDINARY
    return EVENTS if isinstance(record, Event) else IMAGES


def _encode(record: Record) -> Message:
    if isinstance(record, FrameRecord):
        return Message(Channel.FRAME, record.time_ns, pack(record))
    if isinstance(record, Event):
        return Message(Channel.EVENT, record.time_ns, pack(record))
    image = record if isinstance(record, ImageRecord) else record()
    return Message(Channel.IMAGE, image.time_ns, pack(image))
