"""A watchdog for a loop that is not ours, whose actuator only its own process can reach."""

from __future__ import annotations

import atexit
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from lapproof.vehicle.safety.signal_thread import SignalThread
from lapproof.vehicle.safety.supervisor import Stop

LOOK_S = 0.02
RETRY_S = 0.1
SIGNAL_WAIT_S = 2.0  # for the car to be stopped, before a signal has its usual effect anyway
FLUSH_S = 0.3  # after that stop, for an actuator's own thread to send it and for the log to be written
EXITING = Stop("operator", "the program ended")

_open: set[WatchdogThread] = set()
_running: set[WatchdogThread] = set()
_signalled: dict[int, Stop] = {}  # by process, from a signal's arrival until it has had its effect


class WatchdogThread:
    """Calls `trip` when it is not fed in time, at exit, and before a signal ends or suspends the program.

    `trip` returns whether the stop went out, and is called again until it has. A thread runs only between
    `feed` and `rest`. Made in the main thread, it takes over those signals that have no handler, until the
    last watchdog is closed and at rest.
    """

    def __init__(self, trip: Callable[[Stop], bool]) -> None:
        self._trip, self._pid = trip, os.getpid()
        self._lock = threading.RLock()  # a user's signal handler may call in while it is held
        self._due: tuple[float, Stop] | None = None  # when to trip, and why
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)  # the last to be registered runs first, so before a log is closed
        _open.add(self)
        _signals().install()

    @property
    def ending(self) -> Stop | None:
        """Why the program is about to end or be suspended, if it is. Until then, nothing may move the car."""
        # A camera's thread can keep Python alive, and the car driving, after Ctrl-C has ended the script.
        return _signalled.get(os.getpid()) or (None if threading.main_thread().is_alive() else EXITING)

    def feed(self, timeout_s: float) -> None:
        cause = Stop("fault", f"the loop or its camera stood still for {timeout_s * 1000:.0f} ms")
        with self._lock:
            self._due = time.monotonic() + timeout_s, cause
            if self not in _running:
                threading.Thread(target=self._run, name="lapproof-watchdog", daemon=True).start()
                _running.add(self)

    def rest(self) -> None:
        with self._lock:
            self._due = None

    def close(self) -> None:
        """Give up the signals, once at rest. A stop that is due is still made."""
        _open.discard(self)
        _release_signals()

    def _run(self) -> None:
        while True:
            with self._lock:
                if (due := self._due) is None:
                    _running.discard(self)
                    break
            exiting = self.ending is EXITING
            if not exiting and (left_s := due[0] - time.monotonic()) > 0:
                time.sleep(min(left_s, LOOK_S))
            elif self._trip(EXITING if exiting else due[1]):
                with self._lock:
                    if self._due is due:
                        self._due = None
            else:
                time.sleep(RETRY_S)
        _release_signals()


@cache
def _signals() -> SignalThread:
    return SignalThread(_stopped_for)


def _release_signals() -> None:
    with _signals().lock:
        if not (_ours(_open) or any(watchdog._due for watchdog in _ours(_running))):
            _signals().remove()


def _ours(watchdogs: set[WatchdogThread]) -> list[WatchdogThread]:
    """Those of this process. A forked child inherits its parent's, and must leave that car alone."""
    return [watchdog for watchdog in tuple(watchdogs) if watchdog._pid == os.getpid()]


def _stop_all(cause: Stop) -> None:
    watchdogs = _ours(_running)
    for watchdog in watchdogs:
        watchdog._trip(cause)
    if watchdogs:
        time.sleep(FLUSH_S)


def _at_exit() -> None:
    _stop_all(EXITING)
    with _signals().lock:  # a signal that is being answered ends the program, and sets its exit status
        pass


@contextmanager
def _stopped_for(number: int) -> Iterator[None]:
    cause = _signalled[os.getpid()] = Stop("operator", f"the program got {signal.Signals(number).name}")
    stopping = threading.Thread(target=_stop_all, args=(cause,), daemon=True)  # since `trip` may hang
    try:
        stopping.start()
        stopping.join(SIGNAL_WAIT_S)
    except RuntimeError:  # Python is exiting and starts no thread, but then every watchdog trips by itself
        time.sleep(FLUSH_S)
    yield
    del _signalled[os.getpid()]
