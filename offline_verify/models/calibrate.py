"""Calibrating a monitor on recordings. This needs no torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lapproof.monitor.calibration import Calibration, calibrate
from lapproof.monitor.detectors.detector import Observations
from lapproof.monitor.thresholds import FalseAlarmTarget
from lapproof.offline_verify.models.config import TrainingConfig, stored_config
from lapproof.offline_verify.models.dataset import Dataset, extract, open_each
from lapproof.progress import Progress, silent
from lapproof.vehicle.inference.networks import Backbone
from lapproof.vehicle.model.model import Model

MIN_FRAMES = 20


def calibrate_on(data: Dataset, recipe: TrainingConfig) -> Calibration:
    """The monitor for a data set. Its report also counts the outliers that screening left out."""
    target = FalseAlarmTarget(
        recipe.false_incidents_per_minute, recipe.false_alarm_rate, recipe.boxes, recipe.patterns
    )
    fitted = calibrate(Observations(data.features, data.early, data.times_s, data.synthetic_faults), target)
    outliers = fitted.report.strange_frames
    outliers += sum(last - first + 1 for stretch in data.left_out for first, last in stretch.outliers)
    return Calibration(fitted.bounds, dataclasses.replace(fitted.report, strange_frames=outliers))


def recalibrated(
    model: Model,
    paths: Sequence[Path],
    progress: Progress = silent,
    keep_outliers: bool = False,
    **settings: Any,
) -> Model:
    """The model with a new monitor, from these recordings alone. `settings` replace the recipe's."""
    recipe = stored_config({**model.recipe, **settings})
    recordings = open_each(paths)
    backbone = Backbone(model.backbone, model.preprocessing)
    data = extract(
        recordings,
        backbone,
        recipe.held_out_share,
        MIN_FRAMES,
        progress,
        model.label_kind,
        left_out=() if keep_outliers else None,
    )
    calibration = calibrate_on(data, recipe)
    step = {"step": "calibrate", **data.describe(), "monitor": dataclasses.asdict(calibration.report)}
    return dataclasses.replace(
        model,
        bounds=calibration.bounds,
        proof=None,
        parent=model.digest,
        recipe={**model.recipe, **settings},
        history=(*model.history, step),
    )
