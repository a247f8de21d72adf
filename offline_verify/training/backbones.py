"""The backbone that `train` makes: ImageNet's, and what is fitted in it to the training frames."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from offline_verify.training.dataset import Dataset, Stills, extract, training_stills
from offline_verify.training.finetuning import finetune
from offline_verify.training.position import fit_position
from offline_verify.training.recipe import Preset, Recipe
from offline_verify.training.resnet import Layout, Weights, export_backbone, export_grid
from vehicle.inference import Backbone
from vehicle.model import Examples
from vehicle.preprocessing import Preprocessing
from vehicle.progress import Report
from vehicle.recordings import Recording

SIZES = {"resnet18": {}, "small": {"blocks": 1, "side_px": 112}}
SCREENING = Layout(
    "layer3", "layer2", side_px=112
)  # finds the same crashes as 224 px, in a quarter of the time
MOST_FOR_POSITION = 1500  # frames; the fit's time grows with the cube of this
MOST_FOR_FINETUNING = 5000  # frames, which are held in memory


def screen_recordings(
    recordings: Sequence[Recording],
    weights: Weights,
    recipe: Recipe,
    least: int,
    keep_outliers: bool,
    report: Report,
) -> Dataset:
    """The frames to learn from, chosen by a quick pass that has learnt nothing from them."""
    backbone = Backbone(export_backbone(weights, SCREENING), SCREENING.preprocessing)
    return extract(
        recordings,
        backbone,
        recipe.held_out_share,
        least,
        report,
        rehearse=False,
        left_out=() if keep_outliers else None,
        stage="Looking for crashes",
    )


def make_backbone(
    recordings: Sequence[Recording],
    screened: Dataset,
    weights: Weights,
    preset: Preset,
    recipe: Recipe,
    seed: int,
    report: Report,
) -> tuple[bytes, Preprocessing]:
    """The backbone and its preprocessing, fitted to the training frames of `screened` alone."""
    layout = Layout(preset.flatten, preset.early, **SIZES[recipe.backbone])
    steps, has_position = layout.preprocessing, recipe.position_neuron and preset.head == "probe"
    if not (has_position or recipe.finetune_backbone):
        return export_backbone(weights, layout), steps
    most = MOST_FOR_FINETUNING if recipe.finetune_backbone else MOST_FOR_POSITION
    stills = training_stills(recordings, screened, steps, most)
    export = export_grid if has_position else export_backbone
    readout = fit_position(_examples(Backbone(export(weights, layout), steps), stills, report))
    if recipe.finetune_backbone:
        weights, readout = finetune(weights, layout, readout, stills, recipe, seed, report)
    return export_backbone(weights, layout, readout if has_position else None), steps


def _examples(backbone: Backbone, stills: Stills, report: Report) -> Examples:
    rows = np.linspace(0, len(stills.labels) - 1, min(len(stills.labels), MOST_FOR_POSITION)).astype(np.intp)
    features = []
    for row in rows:
        features.append(backbone(stills.images[row]).features)
        report("Locating the waypoint", len(features), len(rows))
    return Examples(np.array(features), stills.labels[rows])
