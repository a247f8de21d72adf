"""Reading a file that a user named, which may be huge, or no file at all."""

from __future__ import annotations

import stat
from pathlib import Path

from monitor.errors import InputError


def require_file(path: Path, limit: int, remedy: str) -> None:
    """Opening a pipe may wait for ever, and a device may never end. Both say that their size is 0."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
        raise InputError(f"{path}: is {kind}. Give an ordinary file.")
    if status.st_size > limit:
        size = f"{limit >> 30} GB" if limit >> 30 else f"{limit >> 20} MB"
        raise InputError(f"{path}: larger than {size}. {remedy}")


def read_file(path: Path, limit: int, remedy: str) -> bytes:
    require_file(path, limit, remedy)
    return path.read_bytes()
