"""What runs in a Dask worker. It takes and returns plain values, so the scheduler needs no lapproof."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.metadata
import platform
from collections.abc import Iterator
from pathlib import Path

import lapproof
from lapproof import monitor, offline_verify, vehicle
from lapproof.offline_verify.workers.tasks import run_packed, store

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h


@functools.cache
def version() -> str:
    """The release, and a digest of all the code that a task can run, which a checkout may change.

    It is worked out once, so a worker that was not restarted after an upgrade still gives the old one.
    """
    digest = hashlib.sha256()
    for path in _sources():
        digest.update(path.read_text("utf-8").encode())
    return f"{importlib.metadata.version('lapproof')} ({digest.hexdigest()[:8]})"


def _sources() -> Iterator[Path]:
    """Every module but those of the command line, in the same order in a checkout and in an install."""
    for package, pattern in (
        (lapproof, "*.py"),
        *((part, "**/*.py") for part in (monitor, vehicle, offline_verify)),
    ):
        root = Path(package.__path__[0])
        for path in sorted(root.glob(pattern)):
            if all(map(str.isidentifier, path.relative_to(root).with_suffix("").parts)):  # no editor's backup
                yield path


def greet() -> str:
    """Every client's first call."""
    _stop_trimming()
    return version()


def keep(key: str, packed: bytes) -> None:
    store.keep(key, packed)


def forget(keys: list[str]) -> None:
    store.forget(keys)


def run(expected: str, name: str, packed: bytes, keys: list[str]) -> tuple[str, str, list[str], bytes | None]:
    """This worker's address and version, the shared values that it lacks, and the answer if there is one."""
    from distributed import get_worker

    _stop_trimming()
    worker = get_worker()

    def is_cancelled() -> bool:
        # Dask never stops a running task. It only marks it, also when the task's client has gone.
        # This state is no stable interface, so pyproject.toml caps Dask's version.
        state = worker.state.tasks.get(name)
        return state is None or state.state == "cancelled"

    lacking, answer = run_packed(packed, keys, is_cancelled) if version() == expected else ([], None)
    return worker.address, version(), lacking, answer


@functools.cache
def _stop_trimming() -> None:
    """Dask's nanny sets MALLOC_TRIM_THRESHOLD_ to 64 kB, and a search then takes five times as long.

    Every temporary array would go back to the system. These are the values that glibc reaches by itself.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
