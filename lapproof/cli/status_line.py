"""A drive's status, on standard error."""

from __future__ import annotations

import os
from contextlib import suppress

from lapproof.cli.text.verdicts import weakness_lines
from lapproof.monitor.wording import graded_cause
from lapproof.vehicle.car.loop import DriveStatus
from lapproof.vehicle.controls.keyboard import HELP
from lapproof.vehicle.controls.operator import HOW_TO_HOLD, STANDARD_INPUT

STANDARD_ERROR = 2
COLUMNS = 80  # of a terminal that does not say
WIPE = "\r\x1b[K"


class StatusLine:
    """Prints a line that stays for each new mode and warning. On a terminal, it keeps a live one below."""

    def __init__(self) -> None:
        self._live = os.isatty(STANDARD_ERROR)
        self._mode: str | None = None
        self._warnings: tuple[str, ...] = ()

    def show(self, status: DriveStatus) -> None:
        text = "".join(f"{line}\n" for line in self._news(status))
        if self._live:
            text = WIPE + text + ("" if status.ended else _live_line(status))
        if text:
            # Not through sys.stderr, whose lock a stalled terminal would keep from the main thread.
            with suppress(OSError):  # the terminal has gone
                os.write(STANDARD_ERROR, text.encode(errors="replace"))

    def _news(self, status: DriveStatus) -> list[str]:
        lines = _instructions(status) if self._mode is None else []
        mode = status.mode.upper()
        if status.reason is not None:
            mode += f": {status.reason}"
        if status.will_arm:
            mode += " (will arm then)"
        if mode != self._mode:
            lines.append(mode)
        lines += [f"WARNING: {warning}" for warning in status.warnings if warning not in self._warnings]
        self._mode, self._warnings = mode, status.warnings
        return lines


def _instructions(status: DriveStatus) -> list[str]:
    lines = [f"Keys: {HELP}"] if os.isatty(STANDARD_INPUT) else []
    if status.deadman:
        lines.append(f"Dead-man: {HOW_TO_HOLD[status.deadman]}")
    return lines + weakness_lines(status.monitor_weakness)


def _live_line(status: DriveStatus) -> str:
    command = f"steering {status.steering:+.2f}, throttle {status.throttle:.2f}"
    parts = [f"{status.frames} frames", command]
    if status.log_incomplete:
        parts.append("LOG INCOMPLETE")
    if status.alarms:
        parts.append(graded_cause(status.alarms, status.cause))
    line, room = ", ".join(parts), _columns() - 1  # a line that wraps cannot be wiped
    return line if len(line) <= room else ", ".join(parts[1:])[:room]


def _columns() -> int:
    with suppress(OSError):
        return os.get_terminal_size(STANDARD_ERROR).columns or COLUMNS
    return COLUMNS
