"""Measuring a monitor on a clean recording, and on the same frames with faults put into them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lapproof.files import PathName, as_path
from lapproof.monitor.box import Activations
from lapproof.monitor.detectors.detector import Observations, layers_of
from lapproof.monitor.monitor import FROZEN
from lapproof.monitor.thresholds import FalseAlarmTarget, count_incidents, minutes_of
from lapproof.offline_verify.corruptions import FAULTS, faint
from lapproof.offline_verify.testing.baselines import BASELINES, MAX_NEURONS
from lapproof.offline_verify.testing.option_checks import checked_int
from lapproof.progress import Progress, silent
from lapproof.serialise import Serialisable
from lapproof.vehicle.model.model import WAYPOINT_WIDTH_PX
from lapproof.vehicle.pilot import Pilot, Step
from lapproof.vehicle.recordings import Recording, RecordingSummary, open_recording

MAX_SAMPLES = 5000
EQUAL_FALSE_ALARMS = 0.01
FROZEN_TRIAL_S = 2.0
FROZEN_PERIOD_S = 0.05


@dataclass(frozen=True)
class Detection:
    """The fraction of the frames that is flagged under one fault, and under a third of it."""

    flagged: float
    faint_flagged: float


@dataclass(frozen=True)
class WaypointErrors:
    """The mean error on the frames that were not flagged, and on those that were."""

    quiet_px: float | None
    quiet_frames: int
    flagged_px: float | None
    flagged_frames: int
    ratio: float | None  # of the second to the first


@dataclass(frozen=True)
class Evaluation(Serialisable):
    """A monitor's false alarms on a recording, and the synthetic faults that it detects there."""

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
    faint_detection: dict[str, float]  # of the monitor and each baseline, at equal false alarms
    errors: dict[str, WaypointErrors]  # for each set of frames; empty without labels
    recordings: tuple[RecordingSummary, ...]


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


def evaluate_monitor(
    model: PathName,
    data: PathName,
    *,
    first: int = 0,
    last: int | None = None,
    samples: int = 100,
    progress: Progress = silent,
) -> Evaluation:
    """Measure a model's monitor on a recording, as `lapproof evaluate` does.

    Args:
        model: The model's folder.
        data: A recording of ordinary driving that the model has not seen.
        first: The number of the first frame to use.
        last: That of the last; by default the recording's.
        samples: How many of the frames get each synthetic fault, from 1 to 5000.
        progress: Called with a stage's name, the frames done and the frames in all.

    Returns:
        The false alarms, the fraction of each fault that is flagged, a comparison with two baselines, and
        with labels the waypoint's error.

    Raises:
        InputError: If the model or the recording cannot be read, or an option is out of range.

    Example:
        >>> result = evaluate_monitor("m1", "mycar/day2", last=999)
        >>> result.flagged_share, result.faults["dark"].flagged
        (0.008, 1.0)
    """
    samples = checked_int("samples", samples, 1, MAX_SAMPLES)
    first = checked_int("first", first)
    last = None if last is None else checked_int("last", last)
    pilot, recording = Pilot.load(model), open_recording(as_path(data), first=first, last=last)
    return score_trial(pilot, run_trial(pilot, recording, samples, progress), recording)


def run_trial(pilot: Pilot, recording: Recording, samples: int, progress: Progress = silent) -> Trial:
    """The pilot's steps on the recording's frames, and on `samples` of them under each fault."""
    count = sum(1 for _ in recording)
    rows = set(np.linspace(0, count - 1, min(samples, count)).astype(int).tolist())
    trial = Trial([], [], [], [], [], {name: [] for name in FAULTS}, {name: [] for name in FAULTS})
    comparable = recording.label_kind == pilot.model.label_kind
    pictures = []
    for row, frame in enumerate(recording):
        step = pilot.step(frame.image, frame.time_s, colours="bgr")
        trial.numbers.append(frame.number)
        trial.times_s.append(frame.time_s)
        trial.labels.append(frame.label if comparable and frame.label is not None else np.nan)
        trial.clean.append(replace(step, image=None))
        if row in rows and step.image is not None:
            trial.sampled.append(row)
            pictures.append(step.image)
        progress("Clean frames", row + 1, count)
    # The faults come afterwards: between the clean frames they would hide a freeze from the pilot.
    random = np.random.default_rng(0)
    for done, picture in enumerate(pictures, 1):
        for name, fault in FAULTS.items():
            faulty = fault(picture, random)
            trial.faulty[name].append(pilot.step_from(pilot.backbone(faulty), 0.0))
            trial.faint[name].append(pilot.step_from(pilot.backbone(faint(picture, faulty)), 0.0))
        progress("Faults", done, len(pictures))
    return trial


def score_trial(pilot: Pilot, trial: Trial, recording: Recording) -> Evaluation:
    """The figures of a trial."""
    model, times_s = pilot.model, np.array(trial.times_s)
    flagged = np.flatnonzero([step.flagged for step in trial.clean])
    known = {row.tobytes() for examples in (model.trained_on, model.held_out) for row in examples.features}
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
        faults={
            name: Detection(_flagged(trial.faulty[name]), _flagged(trial.faint[name])) for name in FAULTS
        },
        frozen_after_s=_frozen_after_s(pilot, trial.clean[0]),
        faint_detection=_faint_detection(pilot, trial),
        errors=errors if np.isfinite(labels).any() else {},
        recordings=(recording.summary(),),
    )


def mean_detection(clean: NDArray[np.floating], faults: Sequence[NDArray[np.floating]]) -> float:
    """The mean fraction of each fault's scores above the threshold that flags 1% of the clean ones."""
    threshold = np.quantile(clean, 1 - EQUAL_FALSE_ALARMS, method="inverted_cdf")
    return float(np.mean([(~(scores <= threshold)).mean() for scores in faults]))  # NaN counts as above


def _flagged(steps: Sequence[Step]) -> float:
    return sum(step.flagged for step in steps) / len(steps)


def _frozen_after_s(pilot: Pilot, step: Step) -> float | None:
    """For how long this frame must repeat to raise the frozen alarm; None if it never does."""
    for tick in range(round(FROZEN_TRIAL_S / FROZEN_PERIOD_S)):
        if FROZEN in pilot.step_from(step.taps, tick * FROZEN_PERIOD_S).alarms:
            return tick * FROZEN_PERIOD_S
    return None


def _faint_detection(pilot: Pilot, trial: Trial) -> dict[str, float]:
    """`mean_detection` of the faint faults, for the monitor and for each baseline."""
    sets = [[step.taps for step in steps] for steps in (trial.clean, *trial.faint.values())]
    explain = pilot.monitor.explain
    scores = {
        "this monitor": [
            np.array([explain(*layers_of(outputs)).score for outputs in frames]) for frames in sets
        ]
    }
    known = np.vstack([pilot.model.trained_on.features, pilot.model.held_out.features])
    if len(known) and known.shape[1] <= MAX_NEURONS:
        seen = Observations(known, None, np.zeros(len(known)))  # a model keeps no times of its examples
        for name, kind in BASELINES.items():
            baseline = kind.fit(seen, FalseAlarmTarget())
            scores[name] = [
                baseline.score(np.array([getattr(outputs, kind.layer) for outputs in frames]))
                for frames in sets
            ]
    return {name: mean_detection(clean, faults) for name, (clean, *faults) in scores.items()}


def _errors(steps: Sequence[Step], labels: Activations) -> WaypointErrors:
    errors_px = WAYPOINT_WIDTH_PX * np.abs([step.v for step in steps] - labels)
    flagged = np.array([step.flagged for step in steps])
    usable = np.isfinite(errors_px)
    quiet, loud = errors_px[usable & ~flagged], errors_px[usable & flagged]
    quiet_px, flagged_px = (float(errors.mean()) if len(errors) else None for errors in (quiet, loud))
    ratio = flagged_px / quiet_px if quiet_px and flagged_px is not None else None
    return WaypointErrors(quiet_px, len(quiet), flagged_px, len(loud), ratio)
