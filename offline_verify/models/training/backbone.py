"""The backbone that `train` makes: ImageNet's, and what is fitted in it to the training frames."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lapproof.offline_verify.models.config import Preset, TrainingConfig
from lapproof.offline_verify.models.dataset import Dataset, TrainingImages, extract, training_images
from lapproof.offline_verify.models.training.finetuning import finetune
from lapproof.offline_verify.models.training.head import Dense
from lapproof.offline_verify.models.training.probe import standardisation
from lapproof.offline_verify.models.training.resnet import ResNetLayout, Weights, export_backbone, export_grid
from lapproof.progress import Progress
from lapproof.vehicle.inference.networks import Backbone
from lapproof.vehicle.model.model import Examples
from lapproof.vehicle.model.preprocessing import Preprocessing
from lapproof.vehicle.recordings import Recording

PENALTIES = (
    0.3,
    1.0,
    3.0,
    10.0,
    30.0,
)  # with less it learns the frames by heart, and the head learns nothing
BLOCKS = 10


def fit_position(grids: Examples) -> Dense:
    """Ridge regression in its dual form, as cells outnumber frames. Blocks of time choose the penalty."""
    mean, spread = standardisation(grids.features)
    scale = spread * np.sqrt(len(spread))
    scaled = (grids.features - mean.astype(np.float32)) / scale.astype(np.float32)
    gram = (scaled @ scaled.T).astype(np.float64)
    labels = grids.labels - grids.labels.mean(dtype=np.float64)
    fits = []
    for penalty in PENALTIES:
        inverse = np.linalg.inv(gram + penalty * np.eye(len(gram)))
        duals = inverse @ labels
        # A block's errors, had it been left out, follow from the fit to all.
        blocks = np.array_split(np.arange(len(labels)), min(BLOCKS, len(labels)))
        errors = np.concatenate([np.linalg.solve(inverse[np.ix_(b, b)], duals[b]) for b in blocks])
        fits.append((float(errors @ errors), duals))
    weight = min(fits, key=lambda fit: fit[0])[1].astype(np.float32) @ scaled / scale
    return Dense(weight[None], np.array([grids.labels.mean() - weight @ mean]))


SIZES = {"resnet18": {}, "small": {"blocks": 1, "side_px": 112}}
SCREENING = ResNetLayout(
    "layer3", "layer2", side_px=112
)  # finds the same crashes as 224 px, in a quarter of the time
MAX_FOR_POSITION = 1500  # frames; the fit's time grows with the cube of this
MAX_FOR_FINETUNING = 5000  # frames, which are held in memory


def screen_recordings(
    recordings: Sequence[Recording],
    weights: Weights,
    recipe: TrainingConfig,
    least: int,
    keep_outliers: bool,
    progress: Progress,
) -> Dataset:
    """The frames to learn from, chosen by a quick pass that has learnt nothing from them."""
    backbone = Backbone(export_backbone(weights, SCREENING), SCREENING.preprocessing)
    return extract(
        recordings,
        backbone,
        recipe.held_out_share,
        least,
        progress,
        rehearse=False,
        left_out=() if keep_outliers else None,
        stage="Looking for crashes",
    )


def make_backbone(
    recordings: Sequence[Recording],
    screened: Dataset,
    weights: Weights,
    preset: Preset,
    recipe: TrainingConfig,
    seed: int,
    progress: Progress,
) -> tuple[bytes, Preprocessing]:
    """The backbone and its preprocessing, fitted to the training frames of `screened` alone."""
    layout = ResNetLayout(preset.flatten, preset.early, **SIZES[recipe.backbone])
    steps, has_position = layout.preprocessing, recipe.position_neuron and preset.head == "probe"
    if not (has_position or recipe.finetune_backbone):
        return export_backbone(weights, layout), steps
    most = MAX_FOR_FINETUNING if recipe.finetune_backbone else MAX_FOR_POSITION
    stills = training_images(recordings, screened, steps, most)
    export = export_grid if has_position else export_backbone
    readout = fit_position(_examples(Backbone(export(weights, layout), steps), stills, progress))
    if recipe.finetune_backbone:
        weights, readout = finetune(weights, layout, readout, stills, recipe, seed, progress)
    return export_backbone(weights, layout, readout if has_position else None), steps


def _examples(backbone: Backbone, stills: TrainingImages, progress: Progress) -> Examples:
    rows = np.linspace(0, len(stills.labels) - 1, min(len(stills.labels), MAX_FOR_POSITION)).astype(np.intp)
    features = []
    for row in rows:
        features.append(backbone(stills.images[row]).features)
        progress("Locating the waypoint", len(features), len(rows))
    return Examples(np.array(features), stills.labels[rows])
