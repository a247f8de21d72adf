"""How `train`, `tune`, `import` and `calibrate` show what they read and measured."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lapproof.monitor.calibration import CalibrationReport
    from lapproof.offline_verify.models.dataset import DatasetSummary
    from lapproof.offline_verify.models.training.accuracy import HeadErrors
    from lapproof.offline_verify.models.training.probe import Turns
    from lapproof.vehicle.model.model import Model


def dataset_lines(dataset: DatasetSummary) -> list[str]:
    """What was read, the notes on it, and the stretches that were left out."""
    lines = [*map(str, dataset.recordings), *(f"Note: {note}" for note in dataset.notes)]
    if not dataset.left_out:
        return lines
    lines.append(
        f"Left out {sum(stretch.frames for stretch in dataset.left_out)} frames around outliers, such as a "
        "crash or a trip off the track. Nothing is learnt from them:"
    )
    for stretch in dataset.left_out:
        outliers = ", ".join(_span(*run) for run in stretch.outliers)
        lines.append(f"  {stretch.data} frames {_span(stretch.first, stretch.last)} (outliers: {outliers})")
    return [*lines, "If all of these are ordinary driving, add --keep-outliers."]


def error_table(
    errors: HeadErrors, own_head: tuple[float | None, float | None] = (None, None), advise: bool = True
) -> list[str]:
    """The held-out errors. With `advise`, it says if the probe or a constant does as well as the head."""
    rows = [
        ("this head", errors.held_out_mae_px, errors.held_out_sharpest_mae_px, False),
        ("your own head", *own_head, False),
        ("its probe alone", errors.probe_mae_px, errors.probe_sharpest_mae_px, advise),
        ("a constant", errors.constant_mae_px, errors.constant_sharpest_mae_px, advise),
    ]
    lines = ["Held-out error, px   all frames   sharpest fifth"]
    for name, overall, sharpest, should_be_worse in rows:
        if overall is not None:
            lines.append(f"  {name:<19}{overall:>10.1f}{sharpest:>17.1f}")
            if should_be_worse and overall <= errors.held_out_mae_px:
                lines[-1] += "   as good or better: record more, and more varied, laps"
    return lines


def monitor_lines(report: CalibrationReport) -> list[str]:
    """The monitor's target, with a warning if the data was too little or the monitor is weak."""
    from lapproof.monitor.calibration import WEAK_BELOW  # not at the top, or --help would load numpy

    rate = report.false_incidents_per_minute
    lines = [
        f"Monitor: set for at most {rate:g} false {'incident' if rate == 1 else 'incidents'} a minute and "
        f"{100 * report.false_alarm_rate:g}% of frames, from {report.minutes:.1f} minutes of driving."
    ]
    if not report.enough_data:
        lines.append(
            f"That is too little data for a rate that low, which takes {report.minutes_needed:.3g} "
            f"min and {report.frames_needed} frames. Expect more alarms, or record more."
        )
    if report.obstacles:
        lines.append(
            "Something seems to be in the lane here, and stays a hazard. If not, add --keep-outliers:"
        )
        lines += [f"  {place}" for place in report.obstacles]
    found = report.rehearsed_flagged
    if found is not None and found < WEAK_BELOW:
        lines.append(f"WARNING: it flags only {found:.0%} of frames with a rolled camera or swapped colours.")
    return lines


def watching_lines(model: Model) -> list[str]:
    """What the monitor watches besides Flatten, and what its alarms do to the car by default."""
    from lapproof.monitor.detectors.cells import CellDetector

    extracted = model.extractor.layers if model.extractor else ()
    checks = {
        "camera faults": "early" if model.bounds.early is not None else None,
        "obstacles": "cells" if model.bounds.find(CellDetector) else None,
    }
    sought: dict[str, list[str]] = {}
    for what, layer in checks.items():
        if layer:
            source = (
                "lapproof's feature extractor" if layer in extracted else "the network's own early layers"
            )
            sought.setdefault(source, []).append(what)
    places = " and ".join(f"for {' and '.join(what)} in {source}" for source, what in sought.items())
    lines = [f"It looks {places}."] if places else []
    if model.monitor_weakness():
        return [*lines, "Any alarm slows the car, and stops it if it lasts."]
    return [*lines, "A hazard (something in the lane, a camera fault) stops the car. A notice only slows it."]


def turn_lines(turns: Turns | None) -> list[str]:
    """The probe's thresholds, and the sides on which a contract covers little or nothing."""
    if not turns:
        return []
    lines = [
        f"Turns: straight ahead is v = {turns.centre:g}. The probe says left curve up to "
        f"{turns.left:g}, and right curve from {turns.right:g}."
    ]
    lines += [
        f"The data has no {side} curves, so none are learnt, and that contract says nothing of real ones."
        for side in turns.missing
    ]
    lines += [
        f"Under a fifth of the frames clearly turn {side}, so that contract covers fewer."
        for side in turns.moved
        if side not in turns.missing
    ]
    return lines


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"
