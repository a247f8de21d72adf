"""Calibrating a monitor on recordings. This needs no torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monitor.calibration import Aim, Calibration, Observations, calibrate
from offline_verify.training.dataset import Dataset, extract, open_each
from offline_verify.training.recipe import Recipe, stored_recipe
from vehicle.inference import Backbone
from vehicle.model import Model
from vehicle.progress import Report, silent

MIN_FRAMES = 20


def calibrate_on(data: Dataset, recipe: Recipe) -> Calibration:
    aim = Aim(recipe.false_incidents_per_minute, recipe.false_alarm_rate, recipe.boxes, recipe.patterns)
    fitted = calibrate(Observations(data.features, data.early, data.times_s, data.rehearsals), aim)
    strange = fitted.report.strange_frames
    strange += sum(last - first + 1 for each in data.left_out for first, last in each.outliers)
    return Calibration(fitted.bounds, dataclasses.replace(fitted.report, strange_frames=strange))


def recalibrated(
    model: Model, paths: Sequence[Path], report: Report = silent, keep_outliers: bool = False, **settings: Any
) -> Model:
    """The model with a new monitor, from these recordings alone. `settings` replace the recipe's."""
    recipe, recordings = stored_recipe({**model.recipe, **settings}), open_each(paths)
    backbone = Backbone(model.backbone, model.preprocessing)
    data = extract(
        recordings,
        backbone,
        recipe.held_out_share,
        MIN_FRAMES,
        report,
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
