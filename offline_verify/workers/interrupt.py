"""Stopping work that looks at no clock and no flag. Unlike a signal, this works in any thread."""

from __future__ import annotations

import _thread
import ctypes
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_POLL_S = 0.05


def run_until(due: Callable[[], bool], work: Callable[[], T]) -> T | None:
    """What `work` returns, or None if it was abandoned because `due` became true.

    Like Ctrl-C, the interruption arrives between two Python instructions and passes through every
    `except Exception`.
    """

    class Abandoned(BaseException):
        """A class for each call, so that calls can be nested."""

    thread, lock, working = threading.get_ident(), threading.Lock(), True

    def watch() -> None:
        while working:
            time.sleep(_POLL_S)
            with lock:
                if working and due() and not _is_importing(thread):
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(
                        ctypes.c_ulong(thread), ctypes.py_object(Abandoned)
                    )

    try:
        try:
            # Python gives a thread that is starting the interruptions meant for its parent. An outer
            # call's would end it, and Thread.start would wait for it for ever.
            _thread.start_new_thread(watch, ())
            return work()
        finally:
            with lock:
                working = False
    except Abandoned:
        working = False
        return None


def _is_importing(thread: int) -> bool:
    """An extension that is interrupted as it loads cannot be loaded again, and a worker lives on."""
    frame = sys._current_frames().get(thread)
    while frame and frame.f_code is not run_until.__code__:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False
