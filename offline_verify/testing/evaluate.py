"""Measuring a monitor on a clean recording, and on the same frames with faults put into them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lapproof.errors import InputError
from lapproof.monitor.box import Activations, neuron_scale
from lapproof.monitor.detectors.mahalanobis import SHRINKAGE
from lapproof.monitor.monitor import FROZEN
from lapproof.monitor.thresholds import count_incidents, minutes_of
from lapproof.offline_verify.corruptions import FAULTS, faint
from lapproof.progress import Progress, silent
from lapproof.vehicle.model.model import WAYPOINT_WIDTH_PX
from lapproof.vehicle.pilot import Pilot, Step
from lapproof.vehicle.recordings import Frame, Recording

EQUAL_FALSE_ALARMS = 0.01
COMPARED_AT_ONCE = 128  # frames, each with every known one


class Mahalanobis:
    """Lee et al., 2018, with one class. It is regularised as the monitor's envelope is."""

    def __init__(self, known: Activations) -> None:
        self.centre, spread = known.mean(axis=0), neuron_scale(known.std(axis=0))
        standard = ((known - self.centre) / spread).astype(np.float64)
        variances, axes = np.linalg.eigh(standard.T @ standard / len(known))
        self.whitening = (axes / np.sqrt(np.abs(variances) + SHRINKAGE) / spread[:, None]).astype(np.float32)

    def __call__(self, points: Activations) -> Activations:
        return np.asarray(np.linalg.norm((points - self.centre) @ self.whitening, axis=1))


class Neighbours:
    """Sun et al., 2022: the distance to the k-th nearest known frame, with all scaled to length 1."""

    def __init__(self, known: Activations, k: int = 1) -> None:
        self._known, self._k = _unit(known), min(k, len(known))

    def __call__(self, points: Activations) -> Activations:
        batches = np.array_split(points, len(points) // COMPARED_AT_ONCE + 1)
        parts = (_unit(batch) @ self._known.T for batch in batches)
        return np.concatenate([1 - np.partition(part, -self._k, axis=1)[:, -self._k] for part in parts])


def mean_detection(clean: Activations, faults: Sequence[Activations]) -> float:
    """The mean share of each fault's scores above the threshold that flags 1% of the clean ones."""
    threshold = np.quantile(clean, 1 - EQUAL_FALSE_ALARMS, method="inverted_cdf")
    return float(np.mean([(~(scores <= threshold)).mean() for scores in faults]))


def _unit(points: Activations) -> Activations:
    return np.asarray(points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-30))


FROZEN_TRIAL_S = 2.0
FROZEN_PERIOD_S = 0.05
MAX_NEURONS_COMPARED = 4096  # Mahalanobis's matrix grows with the square of this


@dataclass(frozen=True)
class Detection:
    flagged: float  # shares of the frames
    faint_flagged: float


@dataclass(frozen=True)
class Errors:
    quiet_px: float | None  # the mean on the frames that were not flagged
    quiet_frames: int
    flagged_px: float | None
    flagged_frames: int
    ratio: float | None


@dataclass(frozen=True)
class Evaluation:
    """Plain values, so that `dataclasses.asdict` gives JSON."""

    frames: int
    damaged_frames: int
    known_frames: int  # that are among the model's labelled examples
    known_name: bool  # the model was trained or calibrated on a recording of this name
    minutes: float
    flagged: list[int]
    flagged_share: float
    incidents: int
    samples: int  # frames for each fault
    faults: dict[str, Detection]
    frozen_after_s: float | None
    faint_detection: dict[str, float]  # of each detector, at equal false alarms
    errors: dict[str, Errors]  # empty without labels


@dataclass(frozen=True, eq=False)
class Trial:
    """What the pilot made of the clean frames, and of some of them under each fault."""

    numbers: list[int]
    times_s: list[float]
    labels: list[float]  # NaN where there is none
    clean: list[Step]
    sampled: list[int]  # rows of the above
    faulty: dict[str, list[Step]]
    faint: dict[str, list[Step]]


def evaluate(
    pilot: Pilot,
    recording: Recording,
    first: int = 0,
    last: int | None = None,
    samples: int = 100,
    progress: Progress = silent,
) -> Evaluation:
    return judge(pilot, run_trial(pilot, recording, first, last, samples, progress), recording)


def run_trial(
    pilot: Pilot,
    recording: Recording,
    first: int,
    last: int | None,
    samples: int,
    progress: Progress = silent,
) -> Trial:
    def chosen(frame: Frame) -> bool:
        return first <= frame.number and (last is None or frame.number <= last)

    count = sum(map(chosen, recording))
    if not count:
        raise InputError(f"{recording.path}: has no frames from --first to --last. Widen that range.")
    rows = set(np.linspace(0, count - 1, min(samples, count)).astype(int).tolist())
    trial = Trial([], [], [], [], [], {name: [] for name in FAULTS}, {name: [] for name in FAULTS})
    # The faults come afterwards: between the clean frames they would hide a freeze from the pilot.
    random, pictures = np.random.default_rng(0), []
    for row, frame in enumerate(filter(chosen, recording)):
        step = pilot.step(frame.image, frame.time_s, colours="bgr")
        labelled = frame.label is not None and recording.label_kind == pilot.model.label_kind
        trial.numbers.append(frame.number)
        trial.times_s.append(frame.time_s)
        trial.labels.append(frame.label if labelled and frame.label is not None else np.nan)
        trial.clean.append(replace(step, image=None))
        if row in rows and step.image is not None:
            trial.sampled.append(row)
            pictures.append(step.image)
        progress("Clean frames", row + 1, count)
    for done, picture in enumerate(pictures, 1):
        for name, fault in FAULTS.items():
            faulty = fault(picture, random)
            trial.faulty[name].append(pilot.step_from(pilot.backbone(faulty), 0.0))
            trial.faint[name].append(pilot.step_from(pilot.backbone(faint(picture, faulty)), 0.0))
        progress("Faults", done, len(pictures))
    return trial


def judge(pilot: Pilot, trial: Trial, recording: Recording) -> Evaluation:
    model, times_s = pilot.model, np.array(trial.times_s)
    flagged = np.flatnonzero([step.flagged for step in trial.clean])
    known = {row.tobytes() for each in (model.trained_on, model.held_out) for row in each.features}
    labels = np.array(trial.labels)
    faint_steps = [step for steps in trial.faint.values() for step in steps]
    faulty_steps = [step for steps in trial.faulty.values() for step in steps]
    errors = {
        "clean frames": _errors(trial.clean, labels),
        "with faint faults": _errors(faint_steps, np.tile(labels[trial.sampled], len(FAULTS))),
        "clean and with faults": _errors(
            trial.clean + faulty_steps, np.append(labels, np.tile(labels[trial.sampled], len(FAULTS)))
        ),
    }
    return Evaluation(
        frames=len(trial.clean),
        damaged_frames=recording.damaged,
        known_frames=sum(step.taps.features.tobytes() in known for step in trial.clean),
        known_name=any(recording.path.resolve().name in step.get("data", ()) for step in model.history),
        minutes=minutes_of(times_s),
        flagged=[trial.numbers[row] for row in flagged],
        flagged_share=len(flagged) / len(trial.clean),
        incidents=count_incidents(flagged, times_s),
        samples=len(trial.sampled),
        faults={name: Detection(_share(trial.faulty[name]), _share(trial.faint[name])) for name in FAULTS},
        frozen_after_s=_frozen_after_s(pilot, trial.clean[0]),
        faint_detection=_faint_detection(pilot, trial),
        errors=errors if np.isfinite(labels).any() else {},
    )


def _share(steps: Sequence[Step]) -> float:
    return sum(step.flagged for step in steps) / len(steps)


def _frozen_after_s(pilot: Pilot, step: Step) -> float | None:
    for tick in range(round(FROZEN_TRIAL_S / FROZEN_PERIOD_S)):
        if FROZEN in pilot.step_from(step.taps, tick * FROZEN_PERIOD_S).alarms:
            return tick * FROZEN_PERIOD_S
    return None


def _faint_detection(pilot: Pilot, trial: Trial) -> dict[str, float]:
    def features(steps: Sequence[Step]) -> Activations:
        return np.array([step.taps.features for step in steps])

    sets = [trial.clean, *trial.faint.values()]
    scores = {
        "this monitor": [
            np.array([pilot.monitor.explain(step.taps.features, step.taps.early).score for step in steps])
            for steps in sets
        ]
    }
    known = np.vstack([pilot.model.trained_on.features, pilot.model.held_out.features])
    if len(known) and known.shape[1] <= MAX_NEURONS_COMPARED:
        for name, detector in (("Mahalanobis", Mahalanobis(known)), ("kNN", Neighbours(known))):
            scores[f"{name} on Flatten"] = [detector(features(steps)) for steps in sets]
    return {name: mean_detection(clean, faults) for name, (clean, *faults) in scores.items()}


def _errors(steps: Sequence[Step], labels: Activations) -> Errors:
    errors_px = WAYPOINT_WIDTH_PX * np.abs([step.v for step in steps] - labels)
    flagged, usable = np.array([step.flagged for step in steps]), np.isfinite(errors_px)
    quiet, loud = errors_px[usable & ~flagged], errors_px[usable & flagged]
    quiet_px, flagged_px = (float(each.mean()) if len(each) else None for each in (quiet, loud))
    ratio = flagged_px / quiet_px if quiet_px and flagged_px is not None else None
    return Errors(quiet_px, len(quiet), flagged_px, len(loud), ratio)
