"""Reading many logs at once, a task for each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from lapproof.monitor.log.reader import Log, log_bytes
from lapproof.monitor.log.segments import list_segments
from lapproof.offline_verify.workers.bundle import FileBundle
from lapproof.offline_verify.workers.executor import Workers
from lapproof.progress import Progress, silent

T = TypeVar("T")
LARGEST_SENT_BYTES = 128 << 20  # the client reads a longer log itself, a segment at a time
MAX_UNDER_WAY = 4  # to a cluster. A worker reads about as fast as a network brings it bytes
_WORTH_PROCESSES_BYTES = 16 << 20


@dataclass(frozen=True)
class LogReading:
    """A `lapproof.monitor.enlargement.enlarge.EachLog` that uses workers."""

    workers: Workers
    progress: Progress = silent

    def __call__(
        self, function: Callable[..., T], folders: Sequence[Path], *common: Any
    ) -> Iterator[tuple[int, T]]:
        for done, found in enumerate(self._results(function, folders, common), 1):
            self.progress("Reading logs", done, len(folders))
            yield found

    def _results(
        self, function: Callable[..., T], folders: Sequence[Path], common: tuple[Any, ...]
    ) -> Iterator[tuple[int, T]]:
        workers, remote = self.workers, self.workers.remote
        sizes = [log_bytes(folder) for folder in folders]
        worth_it = remote or (len(folders) > 1 and sum(sizes) > _WORTH_PROCESSES_BYTES)
        sent = []
        for number, size in enumerate(sizes):
            if worth_it and not (remote and size > LARGEST_SENT_BYTES):
                sent.append(number)
            else:
                yield number, function(Log(folders[number]), *common)
        parcels = (
            FileBundle.of(folders[k], list_segments(folders[k])) if remote else FileBundle(folders[k])
            for k in sent
        )
        shared, most = workers.share(common), MAX_UNDER_WAY if remote else None
        for number, result in workers.as_finished(_read, parcels, function, shared, most=most):
            yield sent[number], result


def _read(parcel: FileBundle, function: Callable[..., T], common: tuple[Any, ...]) -> T:
    with parcel.opened() as folder:
        return function(Log(folder), *common)
