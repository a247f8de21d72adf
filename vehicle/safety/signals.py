"""Signals to the loop's process: each stops the car at once, even while inference holds the interpreter."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lapproof.vehicle.safety.gate import ENDING_SIGNALS, PAUSING_SIGNALS
from lapproof.vehicle.safety.watchdog import Watchdog

INSIST_S = 2  # Ctrl-C again after this long breaks out of a loop that has not ended


@dataclass
class ReceivedSignals:
    """What the handlers have noted, for the loop to read."""

    ending: str | None = None  # the name of the signal that asked for the drive to end
    paused: bool = False  # the process was suspended; the reader clears this


@contextmanager
def stopping_on_signals(watchdog: Watchdog) -> Iterator[ReceivedSignals]:
    """Within the block, pass each signal straight to the watchdog, and note it for the loop.

    Python runs a handler only between bytecodes, but writes to the wake-up descriptor at once.
    """
    seen = ReceivedSignals()
    first_s: dict[int, float] = {}

    def note(number: int, _: object) -> None:
        if number in ENDING_SIGNALS:
            seen.ending = signal.Signals(number).name
        else:
            seen.paused = True
        if number == signal.SIGTSTP:
            os.kill(os.getpid(), signal.SIGSTOP)
        if (
            number == signal.SIGINT
            and time.monotonic() - first_s.setdefault(number, time.monotonic()) > INSIST_S
        ):
            raise KeyboardInterrupt

    handlers = {number: signal.signal(number, note) for number in (*ENDING_SIGNALS, *PAUSING_SIGNALS)}
    descriptor = signal.set_wakeup_fd(watchdog.fileno(), warn_on_full_buffer=False)
    try:
        yield seen
    finally:
        signal.set_wakeup_fd(descriptor)
        for number, handler in handlers.items():
            signal.signal(number, handler)
