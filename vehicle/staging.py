"""Outputs that appear whole or not at all, and never replace anything."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from monitor.errors import InputError
from monitor.files import sync


def require_new(path: Path) -> None:
    """Call before long work, so that a taken or unusable name is refused at once."""
    if os.path.lexists(path):
        raise InputError(f"{path}: already exists, and nothing is overwritten. Choose a new name.")
    parent = next(folder for folder in path.absolute().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"{path}: cannot be created in {parent}. Choose a writable folder.")


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yield a hidden folder, which becomes `path` if the block succeeds and is removed if not."""
    with _staged(path) as draft:
        draft.mkdir()
        yield draft


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """The same for a file that a library writes. The draft's name is plain but for the suffix."""
    with (
        _staged(path) as draft,
        tempfile.TemporaryDirectory(".partial", ".", path.absolute().parent) as folder,
    ):
        plain = Path(folder, f"draft{path.suffix.lower()}")
        yield plain
        plain.rename(draft)


def write_new(path: Path, content: bytes) -> None:
    with _staged(path) as draft:
        draft.write_bytes(content)


@contextmanager
def _staged(path: Path) -> Iterator[Path]:
    require_new(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        yield draft
        for written in [*draft.rglob("*"), draft]:
            sync(written)
        require_new(path)
        draft.rename(path)
        sync(path.parent)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)
