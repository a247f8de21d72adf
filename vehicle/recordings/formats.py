"""Opening a recording, whose format is told from its files."""

from __future__ import annotations

import sys
from pathlib import Path

from lapproof.errors import InputError
from lapproof.files import require_file
from lapproof.monitor.log.reader import is_log
from lapproof.vehicle.recordings import clicked, donkey, explored, table
from lapproof.vehicle.recordings.bag import BagRecording, bag_parts
from lapproof.vehicle.recordings.image_files import Entry, ImageFiles, list_files
from lapproof.vehicle.recordings.logged import LoggedImages
from lapproof.vehicle.recordings.recording import Recording
from lapproof.vehicle.recordings.video import VideoRecording

STILLS_FOLDERS = ("apex", "dataset_xy")  # where JetRacer's and JetBot's notebooks put the pictures
SELECTION = "selection.json"  # the list that `export --select` puts beside its pictures
MAX_MAPS = 4  # pictures beside a bag; more are taken for its frames


def open_recording(path: Path, *, keep_deleted: bool = False) -> Recording:
    """Open a recording in any of the formats of docs/recordings.md. `BAG:TOPIC` chooses a bag's topic.

    With `keep_deleted`, a tub's deleted records are read too, as frames that are marked `deleted`.
    """
    path = Path(path)
    if path.exists() and not path.is_dir():
        require_file(path, sys.maxsize, "")
        if path.suffix.lower() in table.SUFFIXES:
            return table.open_table(path)
        return BagRecording(path) if bag_parts(path) else VideoRecording(path)
    bag, _, topic = str(path).rpartition(":")
    if bag and not path.exists() and bag_parts(Path(bag)):
        return BagRecording(Path(bag), topic)
    if not path.is_dir():
        raise InputError(f"{path}: there is no such file or folder. Check the path.")
    recording = _open_folder(path, keep_deleted)
    if not len(recording):
        inside = sorted(child.name for child in path.iterdir() if child.is_dir() and child.name[0] != ".")
        hint = f", perhaps {path / inside[0]}" if inside else ""
        raise InputError(
            f"{path}: holds no frames. Give a tub, a JetRacer folder, a folder of images, "
            f"a CSV file, a ROS bag or a video{hint}."
        )
    return recording


def _open_folder(folder: Path, keep_deleted: bool) -> Recording:
    if is_log(folder):
        return LoggedImages(folder)
    if explored.is_exploration(folder):
        return explored.open_failures(folder)
    if donkey.is_tub_v2(folder):
        return donkey.open_tub_v2(folder, keep_deleted)
    if donkey.is_tub_v1(folder):
        return donkey.open_tub_v1(folder, keep_deleted)
    stills = next((folder / name for name in STILLS_FOLDERS if (folder / name).is_dir()), folder)
    files, others = list_files(stills)
    if clicked.is_clicked(files):
        recording = clicked.open_clicked(folder, files)
    elif listing := _table_in(folder):
        return table.open_table(listing)
    elif len(files) <= MAX_MAPS and bag_parts(folder):
        return BagRecording(folder)
    else:
        entries = [Entry(number, file) for number, file in enumerate(files)]
        recording = ImageFiles(folder, "images", None, entries)
    others = [file for file in others if file.name != SELECTION]
    recording.leave_out(others, "lapproof does not read their type as a picture")
    return recording


def _table_in(folder: Path) -> Path | None:
    """The one CSV file in the folder that lists pictures, if there is any."""
    tables = [
        file
        for file in sorted(folder.iterdir())
        if file.suffix.lower() in table.SUFFIXES
        and file.name[0] != "."
        and file.is_file()
        and table.lists_images(file)
    ]
    if len(tables) > 1:
        raise InputError(f"{folder}: several files list pictures. Give one of them, such as {tables[0]}.")
    return tables[0] if tables else None
