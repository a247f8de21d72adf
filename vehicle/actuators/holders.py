"""The other processes that have a device open, as /proc shows them. Only root sees those of other users."""

from __future__ import annotations

import os
import stat
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

PERIOD_S = 0.25  # between two scans, at least
REST = 9  # times as long as a scan took, so that a board with many processes gives it a tenth of a core
CONFIRM_S = 0.05
COMMAND_CHARS = 120
NAMED = 4
_PTY = "/dev/pts/"


class Holder(NamedTuple):
    """A process that has the device open."""

    pid: int
    command: str


def name_all(holders: Iterable[Holder]) -> str:
    names = [f"pid {holder.pid} ({holder.command})" for holder in sorted(holders, reverse=True)]
    return ", ".join(names if len(names) <= NAMED else [*names[:NAMED], f"{len(names) - NAMED} more"])


def find_holders(port: str) -> frozenset[Holder]:
    """The processes that keep `port` open, under any name. A child between fork and exec does not."""
    path = os.path.realpath(port)
    try:
        device = os.stat(path)
    except OSError:
        return frozenset()
    found = [pid for pid in _others() if _holds(pid, path, device)]
    if found:
        time.sleep(CONFIRM_S)
    return frozenset(Holder(pid, _command(pid)) for pid in found if _holds(pid, path, device))


def find_running(module: str) -> dict[int, list[str]]:
    """The processes that run as `python -m MODULE`, each with the arguments that follow."""
    commands = {pid: _words(pid) for pid in _others()}
    return {pid: words[3:] for pid, words in commands.items() if words[1:3] == ["-m", module]}


def _others() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal() and int(name) != os.getpid()]


def _words(pid: int) -> list[str]:
    try:
        return os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).removesuffix("\0").split("\0")
    except OSError:
        return ["ended"]


def _holds(pid: int, path: str, device: os.stat_result) -> bool:
    try:
        numbers = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return False
    is_pty, count = path.startswith(_PTY), 0
    is_hardware = stat.S_ISCHR(device.st_mode) and not is_pty
    for number in numbers:
        link = f"/proc/{pid}/fd/{number}"
        try:
            target = os.readlink(link)
            if is_hardware and target.startswith("/dev/"):  # a container has a node of its own for the device
                count += (status := os.stat(link)).st_rdev == device.st_rdev and stat.S_ISCHR(status.st_mode)
            elif target == path:
                count += os.path.samestat(os.stat(link), device)
            elif is_pty and target.endswith("/ptmx"):
                # A pseudo-terminal's master is the device itself, and keeps one descriptor of the port.
                count -= (
                    f"tty-index:\t{path[len(_PTY) :]}\n" in Path(f"/proc/{pid}/fdinfo/{number}").read_text()
                )
        except OSError:  # closed in the meantime
            continue
    return count > 0


def _command(pid: int) -> str:
    text = " ".join(_words(pid))
    line = " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())
    half = COMMAND_CHARS // 2
    return line if len(line) <= COMMAND_CHARS else f"{line[:half]}...{line[-half:]}"


class HolderScan:
    """Repeats `find_holders` in a thread, since a scan is slow and may block, and a stop must not wait."""

    def __init__(self, port: str) -> None:
        self._port = port
        self._asked = 0
        self._result: tuple[int, frozenset[Holder]] = (-1, frozenset())
        self._wake, self._closing = threading.Event(), False
        threading.Thread(target=self._run, name="holder scan", daemon=True).start()

    @property
    def holders(self) -> frozenset[Holder] | None:
        """What the latest scan found, or None until one that began after `refresh` has ended."""
        asked, holders = self._result
        return holders if asked == self._asked else None

    def refresh(self) -> None:
        self._asked += 1
        self._wake.set()

    def close(self) -> None:
        self._closing = True
        self._wake.set()

    def _run(self) -> None:
        while not self._closing:
            asked, started_s = self._asked, time.thread_time()
            self._result = asked, find_holders(self._port)
            self._wake.wait(max(PERIOD_S, REST * (time.thread_time() - started_s)))
            self._wake.clear()
