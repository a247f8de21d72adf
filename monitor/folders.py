"""Telling a model's folder from a log's, to say what was given in the wrong place."""

from __future__ import annotations

from pathlib import Path

from lapproof.monitor.log.segments import NAME, list_segments

MANIFEST = "model.json"


def what_was_given(path: Path, otherwise: str) -> str:
    """What `path` is, as a clause for an error. `otherwise` is for a folder that is no model and no log."""
    if not path.exists():
        return "there is no such folder"
    if path.is_file():
        if (path.parent / MANIFEST).is_file():
            return f"it is one file of the model {path.parent}"
        return f"it is one file of the log {path.parent}" if NAME.fullmatch(path.name) else "it is a file"
    if (path / MANIFEST).is_file():
        return "it is a model"
    return "it is a log" if list_segments(path) else otherwise
