"""What travels between the client and a worker, and how the worker runs it.

Only pickles that lapproof itself made in this run are loaded: none comes from a user's file.
"""

from __future__ import annotations

import functools
import os
import pickle
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from lapproof.offline_verify.workers.interrupt import run_until

T = TypeVar("T")
MAX_LOSSES = 3  # of workers that held one task; the same as Dask's default
_MAX_KEPT = 16  # shared values in a worker; one that was dropped is sent again


def _new_key() -> str:
    return os.urandom(16).hex()


@dataclass(eq=False)
class Shared(Generic[T]):
    """Stands for a value among a task's arguments. The task gets the value."""

    make: Callable[[], T]
    key: str = field(default_factory=_new_key)

    @functools.cached_property
    def value(self) -> T:
        return self.make()

    def packed(self) -> bytes:
        return pickle.dumps(self.make, pickle.HIGHEST_PROTOCOL)


@dataclass(eq=False)
class Task(Generic[T]):
    function: Callable[..., T]
    arguments: tuple[Any, ...]
    key: str = field(default_factory=_new_key)
    outcome: tuple[T, None] | tuple[None, Exception] | None = None  # set once, when it has finished

    @property
    def shared(self) -> list[Shared[Any]]:
        return [each for each in self.arguments if isinstance(each, Shared)]

    def result(self) -> T:
        """Of a finished task. Raises what its function raised."""
        assert self.outcome is not None, "the task has not finished"
        if self.outcome[1] is not None:
            raise self.outcome[1]
        return self.outcome[0]

    def run_here(self) -> None:
        arguments = (each.value if isinstance(each, Shared) else each for each in self.arguments)
        self.outcome = self.function(*arguments), None

    def packed(self) -> bytes:
        arguments = [_Key(each.key) if isinstance(each, Shared) else each for each in self.arguments]
        return pickle.dumps((self.function, arguments), pickle.HIGHEST_PROTOCOL)

    def finish(self, answer: bytes) -> None:
        value, error, trace = pickle.loads(answer)
        if error is not None:
            error.__cause__ = RuntimeError(f"in a worker:\n{trace}")
        self.outcome = value, error


@dataclass(frozen=True)
class _Key:
    key: str


class Store:
    """A worker's shared values. Each thread makes its own copy, so that they need not be thread-safe."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, tuple[bytes, dict[int, Any]]] = OrderedDict()
        self._lock = threading.Lock()

    def keep(self, key: str, packed: bytes) -> None:
        with self._lock:
            self._kept.setdefault(key, (packed, {}))
            while len(self._kept) > _MAX_KEPT:
                self._kept.popitem(last=False)

    def forget(self, keys: list[str]) -> None:
        with self._lock:
            for key in keys:
                self._kept.pop(key, None)

    def find(self, key: str) -> Callable[[], Any] | None:
        with self._lock:
            if key not in self._kept:
                return None
            self._kept.move_to_end(key)
            packed, copies = self._kept[key]

        def value() -> Any:
            if (thread := threading.get_ident()) not in copies:
                copies[thread] = pickle.loads(packed)()
            return copies[thread]

        return value


def run_packed(
    packed: bytes, shared: dict[str, Callable[[], Any]], cancelled: Callable[[], bool]
) -> bytes | None:
    """In a worker: the answer for `Task.finish`, or None if the task was cancelled as it ran."""

    def work() -> bytes:
        try:
            function, arguments = pickle.loads(packed)
            arguments = [shared[each.key]() if isinstance(each, _Key) else each for each in arguments]
            _use_one_thread()
            return pickle.dumps((function(*arguments), None, ""), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            return pickle.dumps((None, error, traceback.format_exc()))

    return run_until(cancelled, work)


@functools.cache
def _use_one_thread() -> None:
    """There is a worker for each core."""
    if os.environ.get("OPENBLAS_NUM_THREADS") != "1":
        from threadpoolctl import threadpool_limits

        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for libraries that are yet to be loaded
        threadpool_limits(1)
