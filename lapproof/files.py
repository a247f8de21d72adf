"""Paths and files that a user named, which may be huge or no files at all."""

from __future__ import annotations

import io
import os
import stat
from pathlib import Path

from lapproof.errors import InputError

# The working folder for `python -m`, which imports from there first and must not run a file of the user's.
IMPORT_ROOT = Path(__file__).parents[1]
PathName = str | os.PathLike[str]


def as_path(name: PathName) -> Path:
    """Text may start with ~. A `Path` is taken as it is."""
    return Path(os.path.expanduser(name) if isinstance(name, str) else name)


FREELY_UNPACKED_BYTES = 256 << 20
MAX_PACKING = 100  # beyond that size; weights and activations pack to a half or a tenth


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
    try:
        return path.read_bytes()
    except MemoryError:
        raise InputError(
            f"{path}: out of memory while reading its {path.stat().st_size >> 20:,} MB. "
            "Close other programs, or use a larger computer."
        ) from None


def require_no_zip_bomb(content: bytes, path: Path) -> None:
    """Readers of zip files stop at the sizes that are declared. Damage is left for them to find."""
    import zipfile  # slow to load, and every command loads this file

    try:
        unpacked = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return
    if unpacked > max(FREELY_UNPACKED_BYTES, MAX_PACKING * len(content)):
        raise InputError(
            f"{path}: would unpack to {unpacked >> 20} MB, over {MAX_PACKING} times its size, which real "
            "weights and activations do not. Get the file again."
        )


def sync(path: Path) -> None:
    """Make a file's content, or a folder's list of names, outlive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
