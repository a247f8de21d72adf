"""From labelled recordings to activations, split by time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lapproof.errors import InputError
from lapproof.monitor.box import Activations
from lapproof.monitor.detectors.detector import SyntheticFault
from lapproof.offline_verify.models.screening import LeftOut, Seen, picture_statistics, screen
from lapproof.offline_verify.models.synthetic_faults import FaultSynthesiser
from lapproof.progress import Progress
from lapproof.vehicle.inference.networks import Backbone
from lapproof.vehicle.model.model import Examples, LabelKind
from lapproof.vehicle.model.preprocessing import Image, Preprocessing
from lapproof.vehicle.recordings import Frame, Recording, open_recording
from lapproof.vehicle.recordings.explored import is_exploration

GAP_S = 1.0  # frames this close before the held-out ones are near copies of them, and are not trained on
MAX_GAP_SHARE = 0.05
PAUSE_S = 60.0


@dataclass(frozen=True, eq=False)
class Dataset:
    """A row for each labelled frame, recording after recording."""

    names: tuple[str, ...]
    label_kind: LabelKind
    features: Activations
    early: Activations | None
    labels: Activations  # NaN for a frame that was kept without one
    is_training: NDArray[np.bool_]
    is_held_out: NDArray[np.bool_]  # frames in the gap are neither
    times_s: NDArray[np.float64]  # rising, with a pause between recordings
    damaged: int
    unlabelled: int
    notes: tuple[str, ...] = ()  # what the readers had to assume
    synthetic_faults: tuple[SyntheticFault, ...] = ()
    places: tuple[tuple[int, int], ...] = ()  # each row's recording, by its index, and frame number
    left_out: tuple[LeftOut, ...] = ()  # these frames have no row

    @classmethod
    def empty(cls, kind: LabelKind, neurons: int) -> Dataset:
        nothing, no_frame = np.zeros((0, neurons), np.float32), np.zeros(0, np.bool_)
        return cls((), kind, nothing, None, nothing[:, 0], no_frame, no_frame, np.zeros(0), 0, 0)

    @property
    def training(self) -> Examples:
        return self._labelled(self.is_training)

    @property
    def held_out(self) -> Examples:
        return self._labelled(self.is_held_out)

    def _labelled(self, chosen: NDArray[np.bool_]) -> Examples:
        chosen = chosen & np.isfinite(self.labels)
        return Examples(self.features[chosen], self.labels[chosen])

    def describe(self) -> dict[str, object]:
        skipped = ("damaged", self.damaged), ("unlabelled", self.unlabelled)
        return {
            "data": list(self.names),
            "frames": len(self.labels) + sum(each.frames for each in self.left_out),
            "left_out": [asdict(each) for each in self.left_out],
            "held_out_frames": int(self.is_held_out.sum()),
            "damaged_frames": self.damaged,
            "unlabelled_frames": self.unlabelled,
            "notes": [
                *self.notes,
                *(f"frames skipped as {why}: {count}" for why, count in skipped if count),
            ],
        }


@dataclass(frozen=True, eq=False)
class TrainingImages:
    """Training frames at the network's size, in time order."""

    images: Image  # (frames, height, width, 3)
    labels: Activations
    label_kind: LabelKind | None


def open_each(paths: Sequence[Path]) -> list[Recording]:
    recordings = [open_recording(path) for path in paths]
    for index, each in enumerate(recordings):
        if is_exploration(each.path):
            raise _generated(each)
        if any(each.path.samefile(earlier.path) for earlier in recordings[:index]):
            raise InputError(f"{each.path}: given twice. Give each recording once.")
    return recordings


def open_labelled(paths: Sequence[Path], kind: LabelKind | None = None) -> list[Recording]:
    """Open recordings whose labels are all of one kind: the model's, if that is given."""
    recordings = open_each(paths)
    require_one_kind(recordings, kind)
    return recordings


def require_one_kind(recordings: Sequence[Recording], kind: LabelKind | None = None) -> LabelKind | None:
    owner = "the model" if kind else str(recordings[0].path)
    kind = kind or recordings[0].label_kind
    for each in recordings:
        if each.label_kind is None:
            if next(iter(each)).generated:
                raise _generated(each)
            notes = "".join(f" ({note})" for note in each.notes)
            raise InputError(
                f"{each.path}: its frames have no labels{notes}. Give a Donkey tub, a JetRacer folder, a "
                "CSV file or a log of 'drive --manual'. For a selection, run 'lapproof label' first."
            )
        if each.label_kind != kind:
            raise InputError(
                f"{each.path}: has {each.label_kind} labels, but {owner} has {kind} labels, and the two "
                "cannot be mixed. Train a model for each kind."
            )
    return kind


def extract(
    recordings: Sequence[Recording],
    backbone: Backbone,
    held_out_share: float,
    least: int,
    progress: Progress,
    any_frame_as: LabelKind | None = None,
    rehearse: bool = True,
    left_out: Sequence[LeftOut] | None = None,
    stage: str = "Running the backbone",
) -> Dataset:
    """Run the backbone on each labelled frame, as the car does, and hold out the end of each recording.

    With `any_frame_as`, frames that have no label are kept too, and that is the kind of the whole.
    Rehearsed faults serve only the monitor's calibration. Crashes are screened out, unless `left_out` gives
    the stretches to drop.
    """
    seen: list[Seen] = []
    read = damaged = 0
    total = sum(map(len, recordings))
    rehearser = FaultSynthesiser(backbone, total)
    for index, recording in enumerate(recordings):
        start_s = seen[-1].time_s + PAUSE_S if seen else 0.0
        for frame in _from_camera(recording):
            if not frame.troubled and (any_frame_as or frame.label is not None):
                label, taps = np.nan if frame.label is None else frame.label, backbone(frame.image)
                statistics, reversing = picture_statistics(frame.image), (frame.throttle or 0) < 0
                seen.append(
                    Seen(index, frame.number, start_s + frame.time_s, label, taps, statistics, reversing)
                )
                if rehearse and taps.early is not None:
                    rehearser.offer(frame.image)
            read += 1
            progress(stage, read + damaged + recording.damaged, total)
        damaged += recording.damaged
    remarks: list[str] = []
    if left_out is None:
        left_out, remarks = screen(recordings, seen) if seen else ((), [])
    paths = [str(each.path) for each in recordings]
    is_kept = np.array(
        [
            not any(s.data == paths[each.recording] and s.first <= each.number <= s.last for s in left_out)
            for each in seen
        ],
        np.bool_,
    )
    kept = list(compress(seen, is_kept))
    splits = [
        split_by_time([each.time_s for each in kept if each.recording == index], held_out_share)
        for index in range(len(recordings))
    ]
    is_training, is_held_out = (np.concatenate(parts) for parts in zip(*splits, strict=True))
    kind = any_frame_as or recordings[0].label_kind
    if kind is None or len(kept) < least or not is_training.any():
        found = f"{len(kept)} usable {'' if any_frame_as else 'labelled '}frames"
        if left_out:
            found += f", after {len(seen) - len(kept)} around outliers were left out (see --keep-outliers)"
        raise _too_few(recordings, found, least)
    return Dataset(
        names=tuple(each.path.resolve().name for each in recordings),
        label_kind=kind,
        features=np.array([each.taps.features for each in kept]),
        early=None if kept[0].taps.early is None else np.array([each.taps.early for each in kept]),
        labels=np.array([each.label for each in kept], dtype=np.float32),
        is_training=is_training,
        is_held_out=is_held_out,
        times_s=np.array([each.time_s for each in kept]),
        synthetic_faults=rehearser.synthetic_faults(is_kept),
        damaged=damaged,
        unlabelled=read - len(seen),
        notes=(*(note for each in recordings for note in each.notes), *remarks),
        places=tuple((each.recording, each.number) for each in kept),
        left_out=tuple(left_out),
    )


def training_images(
    recordings: Sequence[Recording], data: Dataset, steps: Preprocessing, most: int
) -> TrainingImages:
    """The frames that `data` marks for training, thinned evenly to `most`."""
    rows = np.flatnonzero(data.is_training)
    chosen = {
        data.places[row] for row in rows[np.linspace(0, len(rows) - 1, min(len(rows), most), dtype=np.intp)]
    }
    images = np.empty((len(chosen), steps.height, steps.width, 3), np.uint8)
    labels: list[float | None] = []
    for index, recording in enumerate(recordings):
        for frame in recording:
            if (index, frame.number) in chosen:
                chosen.remove((index, frame.number))
                images[len(labels)] = steps.resize(frame.image)
                labels.append(frame.label)
    return TrainingImages(images[: len(labels)], np.array(labels, np.float32), data.label_kind)


def _from_camera(recording: Recording) -> Iterator[Frame]:
    """A dataset sets the monitor's bounds and holds frames out, and no generated frame may do either."""
    for frame in recording:
        if frame.generated:
            raise _generated(recording)
        yield frame


def _generated(recording: Recording) -> InputError:
    return InputError(
        f"{recording.path}: holds frames that 'explore' generated, which must not pass for a camera's. "
        "Leave them out here. To learn from them, give 'tune' the whole folder that 'explore' wrote."
    )


def _too_few(recordings: Sequence[Recording], found: str, least: int) -> InputError:
    paths = ", ".join(str(each.path) for each in recordings)
    notes = "".join(f" ({note})" for each in recordings for note in each.notes)
    return InputError(f"{paths}: only {found}{notes}, and at least {least} are needed. Record more.")


def split_by_time(times_s: Sequence[float], share: float) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which frames of one recording are trained on, and which held out."""
    count = len(times_s)
    first_held = min(count - 1, round(count * (1 - share)))
    gap_start = int(np.searchsorted(times_s, times_s[first_held] - GAP_S, side="right")) if count else 0
    order = np.arange(count)
    return order < max(gap_start, first_held - int(count * MAX_GAP_SHARE)), order >= first_held
