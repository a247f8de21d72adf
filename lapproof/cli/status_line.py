"""The car's state on standard error, from a thread: a stalled SSH session must not hold up a tick."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lapproof.vehicle.car.drive import Drive
from lapproof.vehicle.controls.keys import HELP
from lapproof.vehicle.controls.operator import HOW_TO_HOLD

STANDARD_ERROR = 2
REFRESH_S = 0.1


@contextmanager
def status_line(drive: Drive) -> Iterator[None]:
    done = threading.Event()
    thread = threading.Thread(target=_show, args=(drive, done), name="status line", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(1)


def _show(drive: Drive, done: threading.Event) -> None:
    """Each new mode and each warning gets a line that stays. On a terminal, a live one is kept below."""
    live, shown, last = os.isatty(STANDARD_ERROR), None, False
    wipe = "\r\x1b[K" if live else ""
    warned: list[str] = []
    with suppress(OSError):  # the terminal has gone
        if os.isatty(0):
            os.write(STANDARD_ERROR, f"Keys: {HELP}\n".encode())
        if drive.operator.deadman:
            os.write(STANDARD_ERROR, f"Dead-man: {HOW_TO_HOLD[drive.operator.deadman]}\n".encode())
        while not last:
            last = done.wait(REFRESH_S)
            state, text = drive.state, wipe
            mode = state.mode.upper() + (f": {state.stop.detail}" if state.stop else "")
            if state.requested_s is not None:
                mode += " (will arm then)"
            if mode != shown:
                text, shown = f"{wipe}{mode}\n", mode
            warnings = drive.warnings
            text += "".join(f"WARNING: {warning}\n" for warning in warnings if warning not in warned)
            warned = warnings
            if live and not last:
                alarms = "+".join(drive.step.alarms) if drive.step else ""
                command = f"steering {state.steering:+.2f}, throttle {state.throttle:.2f}"
                text += f"{drive.frames} frames, {command} {alarms}"
                if drive.recorder.writer.latest_drop:
                    text += " LOG INCOMPLETE"
            if text:
                os.write(STANDARD_ERROR, text.encode(errors="replace"))
