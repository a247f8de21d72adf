"""What runs in a Dask worker. It takes and returns plain values, so the scheduler needs no lapproof."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
from pathlib import Path

from offline_verify.workers.tasks import Store, run_packed

_PROVING_CODE = ("solver", "reuse", "workers")
_store = Store()


@functools.cache
def version() -> str:
    """The release, and a digest of the code whose word closes a subproblem, which a checkout may change.

    It is worked out once, so a worker that was not restarted after an upgrade still gives the old one.
    """
    digest = hashlib.sha256()
    for package in _PROVING_CODE:
        for path in sorted((Path(__file__).parents[1] / package).glob("*.py")):
            digest.update(path.read_text("utf-8").encode())
    return f"{importlib.metadata.version('lapproof')} ({digest.hexdigest()[:8]})"


def keep(key: str, packed: bytes) -> None:
    _store.keep(key, packed)


def forget(keys: list[str]) -> None:
    _store.forget(keys)


def run(expected: str, name: str, packed: bytes, keys: list[str]) -> tuple[str, str, list[str], bytes | None]:
    """This worker's address and version, the shared values that it lacks, and the answer if there is one."""
    from distributed import get_worker

    worker = get_worker()
    shared = {key: found for key in keys if (found := _store.find(key))}
    lacking = [key for key in keys if key not in shared]

    def cancelled() -> bool:
        # Dask never stops a running task. It only marks it, also when the task's client has gone.
        state = worker.state.tasks.get(name)
        return state is None or state.state == "cancelled"

    answer = None if lacking or version() != expected else run_packed(packed, shared, cancelled)
    return worker.address, version(), lacking, answer
