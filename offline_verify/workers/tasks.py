"""What travels between the client and a worker, and how the worker runs it.

Only pickles that lapproof itself made in this run are loaded: none comes from a user's file.
"""

from __future__ import annotations

import contextvars
import functools
import os
import pickle
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from lapproof.offline_verify.spec.cancellation import checkpoint, run_until

T = TypeVar("T")
Reply = tuple[list[str], bytes | None]  # the keys of the shared values that a worker lacks, or its answer
MAX_LOSSES = 3  # of workers that held one task; the same as Dask's default
_MAX_KEPT = 16  # shared values in a worker; one that was dropped is sent again


class TaskKilled(Exception):
    """The task was still running after its `kill_after_s`."""


@dataclass(eq=False)
class Shared(Generic[T]):
    """Stands for a value among a task's arguments. The task gets the value."""

    make: Callable[[], T]
    key: str = field(default_factory=lambda: os.urandom(16).hex())

    @functools.cached_property
    def value(self) -> T:
        return self.make()

    @functools.cached_property
    def packed(self) -> bytes:
        return pickle.dumps(self.make, pickle.HIGHEST_PROTOCOL)


@dataclass(eq=False)
class Task(Generic[T]):
    """A call that has been submitted."""

    function: Callable[..., T]
    arguments: tuple[Any, ...]
    kill_after_s: float | None = None
    losses: int = 0  # of local workers, while it was under way
    outcome: tuple[T, None] | tuple[None, Exception] | None = None  # set once, when it has finished

    @property
    def shared(self) -> list[Shared[Any]]:
        return [argument for argument in self.arguments if isinstance(argument, Shared)]

    def result(self) -> T:
        """What the finished task's function returned. Raises what it raised."""
        assert self.outcome is not None, "the task has not finished"
        if self.outcome[1] is not None:
            raise self.outcome[1]
        return self.outcome[0]

    def run_here(self) -> None:
        arguments = (given.value if isinstance(given, Shared) else given for given in self.arguments)
        self.outcome = self.function(*arguments), None

    @functools.cached_property
    def packed(self) -> bytes:
        arguments = [_Key(given.key) if isinstance(given, Shared) else given for given in self.arguments]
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


store = Store()


def run_packed(packed: bytes, keys: list[str], is_cancelled: Callable[[], bool]) -> Reply:
    """Run a task in a worker. It has no answer if it lacks a shared value, or was cancelled."""
    shared = {key: found for key in keys if (found := store.find(key))}
    if lacking := [key for key in keys if key not in shared]:
        return lacking, None

    def work() -> bytes:
        checkpoint()
        try:
            function, arguments = pickle.loads(packed)
            arguments = [shared[given.key]() if isinstance(given, _Key) else given for given in arguments]
            _use_one_thread()
            return pickle.dumps((function(*arguments), None, ""), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            return pickle.dumps((None, error, traceback.format_exc()))

    # In an empty context, since a forked worker inherits the time limit under which it was started.
    return [], contextvars.Context().run(run_until, is_cancelled, work)


@functools.cache
def _use_one_thread() -> None:
    """There is a worker for each core."""
    if os.environ.get("OPENBLAS_NUM_THREADS") != "1":
        from threadpoolctl import threadpool_limits

        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for libraries that are yet to be loaded
        threadpool_limits(1)
