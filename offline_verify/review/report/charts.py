"""The geometry of the report's charts. Each is drawn in a box 1000 wide and 100 high, and stretched."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lapproof.monitor.box import Box, neuron_scale
from lapproof.monitor.monitor import is_hazard
from lapproof.monitor.wording import grade_of
from lapproof.offline_verify.review.drive_table import Column, DriveTable

WIDTH, HEIGHT = 1000, 100
BUCKETS = 500
FINE_SCORE = 0.2

AxisRange = tuple[float, float]  # the values at the bottom and at the top


@dataclass(frozen=True, eq=False)
class Curve:
    """A value for each frame, and its axis."""

    kind: str  # its CSS class
    title: str
    values: Column
    span: AxisRange
    ends: tuple[str, str]  # what to write at the bottom and the top
    rule: float | None = None  # a value to compare with
    behind: Column | None = None  # a second curve
    fine: float | None = None  # if set, the scale is linear up to about this, and logarithmic beyond

    def heights(self, values: ArrayLike) -> Column:
        """Where values lie in the box, from 0 at its top to `HEIGHT`."""
        values, span = np.asarray(values), np.array(self.span)
        if self.fine:
            values, span = np.arcsinh(values / self.fine), np.arcsinh(span / self.fine)
        return np.asarray(np.round(HEIGHT * np.clip((span[1] - values) / (span[1] - span[0]), 0, 1), 1))


@dataclass(frozen=True)
class TimelineLane:
    """A curve as SVG paths."""

    curve: Curve
    path: str
    behind: str
    readings: list[float | None]  # for the pointer: a value for each bucket


@dataclass(frozen=True)
class TimelineChart:
    """A drive's curves, alarms and modes, one above the other."""

    lanes: list[TimelineLane]
    modes: list[tuple[str, float, float]]  # name, left and width
    grades: list[tuple[str, float, float]]  # the same, for each bucket's gravest frame
    ticks_s: list[float]  # at even steps from the left edge to the right
    frames: list[int]  # for the pointer, as `readings`
    times_s: list[float]
    mode_names: list[str]
    causes: list[str]


def score_span(drives: Sequence[DriveTable]) -> AxisRange:
    """One range for the scores of all the drives, so that they can be compared side by side."""
    return _span(np.concatenate([drive.measures["score"] for drive in drives]), -0.1, 0.1)


def timeline(drive: DriveTable, scores: AxisRange) -> TimelineChart | None:
    """The drive's chart, if it has any frame. Frames are evenly spaced, so a pause takes no room."""
    count = len(drive.numbers)
    if not count:
        return None
    edges = np.linspace(0, count, min(count, BUCKETS) + 1).round().astype(int)
    buckets = np.split(np.arange(count), edges[1:-1])
    # The pointer reads each bucket's worst frame, so it finds every spike that the chart shows.
    score = np.nan_to_num(drive.measures["score"], nan=-np.inf)
    read = np.array([rows[score[rows].argmax()] for rows in buckets])
    gravity = np.array([bool(alarms) + is_hazard(alarms) for alarms in drive.alarms])
    gravest = [rows[gravity[rows].argmax()] for rows in buckets]
    return TimelineChart(
        lanes=[
            TimelineLane(
                curve,
                _path(curve.heights(curve.values), buckets),
                "" if curve.behind is None else _path(curve.heights(curve.behind), buckets),
                [float(f"{value:.4g}") if np.isfinite(value) else None for value in curve.values[read]],
            )
            for curve in _curves(drive, scores)
        ],
        modes=_runs(drive.modes),
        grades=[run for run in _runs([grade_of(drive.alarms[row]) or "" for row in gravest]) if run[0]],
        ticks_s=drive.times_s[np.linspace(0, count - 1, 5).round().astype(int)].tolist(),
        frames=drive.numbers[read].tolist(),
        times_s=drive.times_s[read].round(2).tolist(),
        mode_names=[drive.modes[row] for row in read],
        causes=[drive.causes[row] for row in gravest],
    )


def _curves(drive: DriveTable, scores: AxisRange) -> Iterator[Curve]:
    measures = drive.measures
    sides = ("right", "left")
    if np.isnan(measures["score"]).all():
        yield Curve("v", "Steering", measures["steering"], (1, -1), sides, rule=0)
    else:
        yield Curve(
            "score", "Monitor score", measures["score"], scores, _ends(scores), rule=0, fine=FINE_SCORE
        )
        yield Curve("v", "Waypoint", measures["v"], (1, 0), sides, rule=0.5, behind=measures["label"])
    title, speed = "Speed, as throttle", measures["throttle"]
    if "erpm" in drive.telemetry:
        title, speed = "Speed, in 1000 ERPM", drive.telemetry["erpm"] / 1000
    if np.isfinite(speed).any():
        span = _span(speed, 0, 0.2)
        yield Curve("speed", title, speed, span, _ends(span))


def _ends(span: AxisRange) -> tuple[str, str]:
    return f"{span[0]:.2g}", f"{span[1]:.2g}"


def extent(drive: DriveTable, first: int, last: int) -> tuple[float, float]:
    """The left edge and the width of these frames, in percent of the timeline."""
    rows, count = drive.rows(first, last), max(len(drive.numbers), 1)
    return round(100 * rows.start / count, 3), round(100 * (rows.stop - rows.start) / count, 3)


def _span(values: Column, low: float, high: float) -> AxisRange:
    """The range from `low` to `high`, widened to hold every finite value."""
    finite = values[np.isfinite(values)]
    return float(finite.min(initial=low)), float(finite.max(initial=high))


def _path(heights: Column, buckets: list[NDArray[np.int_]]) -> str:
    """An SVG path through the extremes of each bucket, so that no spike is lost. NaN is a gap."""
    steps, pen = [], "M"
    for rows in buckets:
        known = rows[~np.isnan(heights[rows])]
        if not len(known):
            pen = "M"
            continue
        for row in sorted({known[heights[known].argmin()], known[heights[known].argmax()]}):
            steps.append(f"{pen}{WIDTH * (row + 0.5) / len(heights):.1f} {heights[row]:g}")
            pen = "L"
    return "".join(steps)


def _runs(modes: list[str]) -> list[tuple[str, float, float]]:
    """Each run of one mode or grade: its name, and its left edge and width in percent."""
    runs, start = [], 0
    for name, run in itertools.groupby(modes):
        length = sum(1 for _ in run)
        runs.append((name, round(100 * start / len(modes), 3), round(100 * length / len(modes), 3)))
        start += length
    return runs


@dataclass(frozen=True)
class GrowthChart:
    """How far the domain grows, as a bar for each neuron: up for its upper bound, down for its lower one."""

    paths: list[str]  # one for each enlarged box
    reach: float  # at the top and the bottom of the chart, in widths
    neurons: int


def growth(old: Box, enlarged: list[Box]) -> GrowthChart | None:
    """The chart of each enlarged box against the old one, or None if nothing grows."""
    scale = neuron_scale(old.width).astype(np.float64)
    moves = [np.stack([new.upper - old.upper, old.lower - new.lower]) / scale for new in enlarged]
    reach = max(float(move.max()) for move in moves)
    if not reach > 0:
        return None
    step, middle = WIDTH / old.size, HEIGHT / 2
    paths = [
        "".join(
            f"M{index * step:.1f} {middle - max(middle * up / reach, up > 0):.1f}h{max(0.8 * step, 1):.1f}"
            f"V{middle + max(middle * down / reach, down > 0):.1f}H{index * step:.1f}z"
            for index, (up, down) in enumerate(move.T)
            if up > 0 or down > 0
        )
        for move in moves
    ]
    return GrowthChart(paths, reach, old.size)
