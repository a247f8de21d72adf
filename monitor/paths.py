"""Paths as a Python caller gives them, with no shell in between."""

from __future__ import annotations

import os
from pathlib import Path

PathName = str | os.PathLike[str]


def as_path(name: PathName) -> Path:
    """Text may start with ~. A `Path` is taken as it is."""
    return Path(os.path.expanduser(name) if isinstance(name, str) else name)
