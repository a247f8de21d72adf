"""Choosing the bounds for a rate of false incidents. See docs/monitor.md."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lapproof.errors import InputError
from lapproof.monitor.bounds import Bounds
from lapproof.monitor.box import Activations, Box, excess, hull, neuron_scale
from lapproof.monitor.detectors.frozen import FROZEN_AFTER_S
from lapproof.monitor.detectors.mahalanobis import SyntheticFault, fit_envelope
from lapproof.monitor.detectors.patterns import Patterns
from lapproof.monitor.kmeans import cluster
from lapproof.monitor.thresholds import FalseAlarmBudget, Scores, held_out_blocks, minutes_of

MIN_BUFFER = 0.02  # of a neuron's scale; far above the rounding that differs between machines
MAX_BOXES = 64
WEAK_BELOW = 0.8  # of the rehearsed faults; an early check that flags fewer may miss a crash too


@dataclass(frozen=True)
class FalseAlarmTarget:
    false_incidents_per_minute: float = 1.0
    false_alarm_rate: float = 0.01  # the share of frames, or one endless incident would keep to any rate
    boxes: int = 1
    patterns: bool = False


@dataclass(frozen=True, eq=False)
class Observations:
    """Ordinary driving, a row for each frame, in time order."""

    features: Activations
    early: Activations | None
    times_s: Scores
    rehearsals: Sequence[SyntheticFault] = ()


@dataclass(frozen=True)
class CalibrationReport:
    """Plain values, so that `dataclasses.asdict` gives JSON."""

    false_incidents_per_minute: float  # these two are what was asked for
    false_alarm_rate: float
    frames: int
    minutes: float
    enough_data: bool  # to measure rates that low; if not, expect more alarms
    minutes_needed: float
    frames_needed: int
    boxes: int
    buffer: float  # added on each side of the Flatten neurons, in widths
    pattern_tolerance: int | None
    strange_frames: int  # far from the rest at the early tap, and not counted as ordinary
    rehearsed_flagged: float | None  # the share of the rehearsed faults that the envelope flags


@dataclass(frozen=True)
class Calibration:
    bounds: Bounds
    report: CalibrationReport


def calibrate(seen: Observations, aim: FalseAlarmTarget) -> Calibration:
    """Fit bounds that raise about the false alarms aimed at, on new driving like this.

    Each block of time is scored against the bounds of the other blocks, and each check gets the threshold
    that keeps those scores within its equal part of the aim. The domain holds every frame given.
    """
    frames, minutes = len(seen.features), minutes_of(seen.times_s)
    if frames < 2:
        raise InputError("The monitor cannot be calibrated on a single frame. Record more.")
    if not (np.isfinite(seen.features).all() and (seen.early is None or np.isfinite(seen.early).all())):
        raise InputError("The network gives NaN or infinity on these frames. Check its weights.")
    checks = 1 + (seen.early is not None) + aim.patterns
    incidents, flagged = aim.false_incidents_per_minute * minutes, aim.false_alarm_rate * frames
    budget = FalseAlarmBudget(incidents / checks, flagged / checks, seen.times_s)
    boxes, widths, buffer = _fit_domain(seen.features, aim.boxes, budget)
    patterns = _fit_patterns(seen.features, budget) if aim.patterns else None
    early, envelope, strange, found = None, None, 0, None
    if seen.early is not None:
        early = Box(seen.early.min(axis=0), seen.early.max(axis=0))
        rehearsals = [each for each in seen.rehearsals if np.isfinite(each.early).all()]
        envelope, strange = fit_envelope(seen.early, rehearsals, budget)
        if faulty := [each.early for each in rehearsals if not each.harmless]:
            found = float(1 - envelope.holds(np.vstack(faulty)).mean())
    bounds = Bounds(hull(boxes), early, envelope, (), buffer, patterns, FROZEN_AFTER_S).with_domain(boxes)
    report = CalibrationReport(
        false_incidents_per_minute=aim.false_incidents_per_minute,
        false_alarm_rate=aim.false_alarm_rate,
        frames=frames,
        minutes=minutes,
        enough_data=budget.measurable,
        minutes_needed=checks / aim.false_incidents_per_minute,
        frames_needed=math.ceil(checks / aim.false_alarm_rate),
        boxes=len(boxes),
        buffer=widths,
        pattern_tolerance=patterns.tolerance if patterns else None,
        strange_frames=strange,
        rehearsed_flagged=found,
    )
    return Calibration(bounds, report)


def _fit_domain(
    features: Activations, count: int, budget: FalseAlarmBudget
) -> tuple[list[Box], float, Activations]:
    """The buffered boxes, and their buffer in widths and in activations."""
    scores = np.zeros(len(features))
    for held in held_out_blocks(len(features)):
        boxes, unit = _bare_boxes(features[~held], count)
        scores[held] = np.min([excess(box, features[held], unit) for box in boxes], axis=0)
    widths = max(budget.threshold(scores), MIN_BUFFER)
    boxes, unit = _bare_boxes(features, count)
    buffer = np.float32(widths) * unit
    return [Box(box.lower - buffer, box.upper + buffer) for box in boxes], widths, buffer


def _bare_boxes(points: Activations, count: int) -> tuple[list[Box], Activations]:
    """A box for each cluster (Henzinger, Lukina and Schilling, 2020), and the unit of the buffer.

    Neurons that seldom fire are narrow and have long tails. In their own widths they would set every
    neuron's buffer, so none counts as narrower than the median.
    """
    unit = neuron_scale(np.ptp(points, axis=0), narrowest=1)
    groups = (points[rows] for rows in cluster(points / unit, count))
    return [Box(group.min(axis=0), group.max(axis=0)) for group in groups], unit


def _fit_patterns(features: Activations, budget: FalseAlarmBudget) -> Patterns:
    scores = np.zeros(len(features))
    for held in held_out_blocks(len(features)):
        scores[held] = list(map(Patterns.of(features[~held]).distance, features[held]))
    return Patterns.of(features, max(int(budget.threshold(scores)), 1))  # rounding alone can flip a neuron
