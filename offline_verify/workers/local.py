"""Workers on this machine: a `ProcessPoolExecutor` that survives the death of a process.

That executor hangs if a process dies halfway through a message. So tasks and answers are files in a private
folder, and its pipes carry only names, which are short enough to be written in one piece.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any

from lapproof.errors import InputError
from lapproof.offline_verify.workers.tasks import MAX_LOSSES, Store, Task, run_packed

_LINGER_S = 1.0
_store = Store()


class Processes:
    def __init__(self, count: int, fresh: bool) -> None:
        self.count = count
        self._context = multiprocessing.get_context("spawn" if fresh or sys.platform != "linux" else "fork")
        self._folder = Path(tempfile.mkdtemp(prefix="lapproof-"))
        self._futures: dict[Task[Any], Future[None]] = {}
        self._losses = Counter[str]()
        self._executor = self._new_executor()

    def start(self, task: Task[Any]) -> None:
        for shared in task.shared:
            if not (path := self._folder / shared.key).exists():
                path.write_bytes(shared.packed())
        (self._folder / task.key).write_bytes(task.packed())
        self._send(task)

    def collect(self, tasks: Collection[Task[Any]], timeout_s: float) -> None:
        wait([self._futures[task] for task in tasks], timeout_s, FIRST_COMPLETED)
        broken = not all(process.is_alive() for process in self._processes())
        for task, future in list(self._futures.items()):
            if future.done() and isinstance(future.exception(), BrokenExecutor):
                broken = True
            elif future.done():
                future.result()  # raises if the worker could not write its answer
                task.finish(_answer(self._folder / task.key).read_bytes())
                self.cancel(task)
        if broken:
            self._restart()

    def cancel(self, task: Task[Any]) -> None:
        self._futures.pop(task, None)
        for path in (self._folder / task.key, _answer(self._folder / task.key)):
            path.unlink(missing_ok=True)

    def close(self) -> None:
        try:
            self._kill()
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _new_executor(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(self.count, self._context, _prepare, (self._folder,))

    def _send(self, task: Task[Any]) -> None:
        # A process that starts here inherits the mask, so Ctrl-C and a hang-up reach only the client.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGHUP})
        try:
            keys = [shared.key for shared in task.shared]
            self._futures[task] = self._executor.submit(_run, self._folder / task.key, keys)
        except BrokenExecutor as error:
            self._futures[task] = Future()
            self._futures[task].set_exception(error)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _restart(self) -> None:
        self._kill()
        self._losses.update(task.key for task in self._futures)
        if any(self._losses[task.key] > MAX_LOSSES for task in self._futures):
            raise InputError(
                f"a worker process died {MAX_LOSSES + 1} times on the same work, most likely for lack of "
                "memory. Use fewer with --workers."
            )
        self._executor = self._new_executor()
        for task in self._futures:
            self._send(task)

    def _processes(self) -> list[multiprocessing.process.BaseProcess]:
        return list((self._executor._processes or {}).values())  # public only from Python 3.14

    def _kill(self) -> None:
        for process in self._processes():
            process.kill()
        self._executor.shutdown()


def _answer(task: Path) -> Path:
    return task.with_suffix(".answer")


def _run(task: Path, keys: list[str]) -> None:
    """The client cancels a task by removing its file."""
    shared = {}
    for key in keys:
        while not (found := _store.find(key)):
            _store.keep(key, task.with_name(key).read_bytes())
        shared[key] = found
    with contextlib.suppress(FileNotFoundError):
        if answer := run_packed(task.read_bytes(), shared, lambda: not task.exists()):
            _answer(task).write_bytes(answer)


def _prepare(folder: Path) -> None:
    threading.Thread(target=_exit_with_parent, args=(folder,), daemon=True).start()
    signal.signal(signal.SIGTERM, _exit_soon)


def _exit_soon(*_: object) -> None:
    """`timeout` signals the whole group. Someone has to outlive the client, and remove the folder."""
    time.sleep(_LINGER_S)
    os._exit(1)


def _exit_with_parent(folder: Path) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
