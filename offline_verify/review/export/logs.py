"""`export` of logs: which folders are logs, and which format a name asks for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from lapproof.errors import InputError
from lapproof.files import PathName, as_path
from lapproof.monitor.folders import MANIFEST, what_was_given
from lapproof.monitor.log.reader import is_log
from lapproof.offline_verify.review.drive_table import distinct_folders
from lapproof.offline_verify.review.export.foxglove import export_mcap
from lapproof.offline_verify.review.export.tables import export_csv, export_npz
from lapproof.progress import Progress, silent
from lapproof.serialise import Serialisable

WRITERS = {".mcap": export_mcap, ".csv": export_csv, ".npz": export_npz}


@dataclass(frozen=True)
class LogExport(Serialisable):
    """What was written of some logs."""

    out: Path
    format: str  # "mcap", "csv", "npz" or "selection"
    frames: int
    incomplete: list[Path]  # the logs that have lost something, and were exported as far as they can be read


def export_logs(
    logs: PathName | Iterable[PathName], out: PathName, *, progress: Progress = silent
) -> LogExport:
    """Write logs as one file for other tools, as `lapproof export LOG...` does.

    Args:
        logs: The logs' folders.
        out: The file to create. Its suffix chooses the format: .mcap for Foxglove, .csv or .npz.
        progress: Called with a stage's name, the steps done and the steps in all.

    Returns:
        The `format`, the number of `frames`, and the logs that are `incomplete`.

    Example:
        >>> export_logs(["crash", "day2"], "drives.csv").frames
        2890
    """
    folders = log_folders(logs)
    path = as_path(out)
    suffix = path.suffix.lower()
    if suffix not in WRITERS:
        raise InputError(
            f"{path}: name a .mcap, .csv or .npz file, or else a folder together with --select N "
            "(`export_selection`)."
        )
    drives = WRITERS[suffix](folders, path, progress)
    frames = sum(drive.summary.frames for drive in drives)
    incomplete = [drive.folder for drive in drives if not drive.summary.complete]
    return LogExport(path, suffix[1:], frames, incomplete)


def log_folders(names: PathName | Iterable[PathName]) -> list[Path]:
    """The folders to export, each once. Refuses one that is no log."""
    folders = distinct_folders(names)
    for folder in folders:
        if (folder / MANIFEST).exists():
            raise InputError(
                f"{folder}: a model is exported by itself (`export_model`), with no log and no --select."
            )
        if not is_log(folder):
            cause = what_was_given(folder, "it is neither a log nor a model")
            raise InputError(f"{folder}: {cause}. Give a folder that 'replay', 'drive' or 'train' wrote.")
    return folders
