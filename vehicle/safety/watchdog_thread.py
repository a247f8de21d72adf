"""A watchdog for a loop that is not ours, whose actuator only its own process can reach."""

from __future__ import annotations

import atexit
import os
import signal
import threading
import time
from collections.abc import Callable

from vehicle.safety.supervisor import Stop

LOOK_S = 0.02
RETRY_S = 0.1
SIGNAL_WAIT_S = 2.0  # for the car to be stopped, before a signal has its usual effect anyway
FLUSH_S = 0.3  # after that stop, for an actuator's own thread to send it and for the log to be written
SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP)
EXITING = Stop("operator", "the program ended")

_running: set[WatchdogThread] = set()
_answered: set[int] = set()  # signals for which the cars have been stopped
_answering = threading.Lock()  # held from the stop for a signal until the log is flushed


class WatchdogThread:
    """Calls `trip` when it is not fed in time, at exit, and before a signal ends or suspends the program.

    `trip` returns whether the stop went out, and is called again until it has. A thread runs only between
    `feed` and `rest`. Made in the main thread, it takes over those of SIGNALS that have no handler.
    """

    def __init__(self, trip: Callable[[Stop], bool]) -> None:
        self._trip, self._pid = trip, os.getpid()
        self._lock = threading.Lock()
        self._due: tuple[float, Stop] | None = None  # when to trip, and why
        atexit.unregister(_stop_all)
        atexit.register(_stop_all, EXITING)  # the last to be registered runs first, so before a log is closed
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, _on_signal)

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

    def _run(self) -> None:
        while True:
            with self._lock:
                if (due := self._due) is None:
                    _running.discard(self)
                    return
            # A camera's thread can keep Python alive, and the car driving, after Ctrl-C has ended the script.
            exiting = not threading.main_thread().is_alive()
            if not exiting and (left_s := due[0] - time.monotonic()) > 0:
                time.sleep(min(left_s, LOOK_S))
            elif self._trip(EXITING if exiting else due[1]):
                with self._lock:
                    if self._due is due:
                        self._due = None
            else:
                time.sleep(RETRY_S)


def _ours() -> list[WatchdogThread]:
    """A forked child inherits its parent's, and must leave the parent's car alone."""
    return [watchdog for watchdog in tuple(_running) if watchdog._pid == os.getpid()]


def _stop_all(cause: Stop) -> None:
    watchdogs = _ours()
    for watchdog in watchdogs:
        watchdog._trip(cause)
    if watchdogs:
        time.sleep(FLUSH_S)


def _on_signal(number: int, _: object) -> None:
    """The stop is left to a thread: the code that this interrupts may hold the actuator's lock."""
    if number not in _answered and (_ours() or _answering.locked()):
        threading.Thread(target=_stop_and_resend, args=(number,), name="lapproof-signal").start()
        return
    _answered.discard(number)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.signal(number, _on_signal)  # a suspended program goes on from here


def _stop_and_resend(number: int) -> None:
    cause = Stop("operator", f"the program got {signal.Signals(number).name}")
    stopping = threading.Thread(target=_stop_all, args=(cause,), daemon=True)
    with _answering:  # a second signal must not end the program before the first one's stop is logged
        stopping.start()
        stopping.join(SIGNAL_WAIT_S)
    _answered.add(number)
    os.kill(os.getpid(), number)
