"""Standard streams that cannot fail a command: closed, full, or with no reader left."""

from __future__ import annotations

import io
import os
import select
import sys
from typing import Any


class _Stream(io.FileIO):
    """Discards everything from the first write that fails."""

    failed = False

    def write(self, content: Any, /) -> int:
        try:
            while not self.failed:
                if (written := super().write(content)) is not None:
                    return written
                select.select([], [self], [])  # another program has made it non-blocking
        except OSError as error:
            self.failed = True
            if self.fileno() == 1 and not isinstance(error, BrokenPipeError):  # which is how `head` leaves
                print(f"lapproof: standard output is incomplete: {error.strerror}.", file=sys.stderr)
        return len(content)


def guard_streams() -> None:
    """Call before any file is opened: one that got a closed stream's descriptor would be printed into."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdin = sys.stdin or io.StringIO()
    # A caller who has put streams of their own in place keeps them.
    if sys.stdout is sys.__stdout__:
        sys.stdout = _text(1, getattr(sys.stdout, "encoding", None))
    if sys.stderr is sys.__stderr__:
        sys.stderr = _text(2, getattr(sys.stderr, "encoding", None))


def _text(descriptor: int, encoding: str | None) -> io.TextIOWrapper:
    buffer = io.BufferedWriter(_Stream(descriptor, "w", closefd=False))
    return io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=True)
