"""Telling a model's folder from a log's, to say what was given in the wrong place."""

from __future__ import annotations

from pathlib import Path

from lapproof.monitor.log.segments import NAME, list_segments

MANIFEST = "model.json"


def what_was_given(path: Path, otherwise: str) -> str:
    """A clause for an error message. `otherwise` is for a folder that is neither a model nor a log."""
    if not path.exists():
        return "there is no such folder"
    if path.is_file():
        whole = "model" if (path.parent / MANIFEST).is_file() else "log" * bool(NAME.fullmatch(path.name))
        return f"it is one file of the {whole} {path.parent}" if whole else "it is a file"
    if (path / MANIFEST).is_file():
        return "it is a model"
    return "it is a log" if list_segments(path) else otherwise
