"""Making a model from recordings, and a tuned model from a model. Neither is proved yet."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lapproof.errors import InputError
from lapproof.offline_verify.models.calibrate import calibrate_on
from lapproof.offline_verify.models.config import PRESETS, HeadKind, TrainingConfig, stored_config
from lapproof.offline_verify.models.dataset import Dataset, extract, open_labelled
from lapproof.offline_verify.models.training.backbone import make_backbone, screen_recordings
from lapproof.offline_verify.models.training.findings import Findings, extract_findings, open_findings
from lapproof.offline_verify.models.training.fitting import fit_head, tune_head
from lapproof.offline_verify.models.training.head import HeadWeights, export_head, measure, read_head
from lapproof.offline_verify.models.training.resnet import load_weights
from lapproof.offline_verify.spec.properties import parse_properties
from lapproof.progress import Progress, silent
from lapproof.vehicle.inference.networks import Backbone
from lapproof.vehicle.model.model import Examples, Model
from lapproof.vehicle.model.preprocessing import Preprocessing
from lapproof.vehicle.recordings.explored import is_exploration

MIN_TRAINING_FRAMES = 20
MIN_TUNING_FRAMES = 5


@dataclass(frozen=True, eq=False)
class Trained:
    model: Model
    facts: dict[str, Any]  # what was measured on the way; plain JSON values


def train_model(
    paths: Sequence[Path],
    preset: str,
    recipe: TrainingConfig,
    seed: int = 0,
    weights: Path | None = None,
    progress: Progress = silent,
    keep_outliers: bool = False,
) -> Trained:
    recordings, chosen, start = open_labelled(paths), PRESETS[preset], load_weights(weights)
    screened = screen_recordings(recordings, start, recipe, MIN_TRAINING_FRAMES, keep_outliers, progress)
    backbone, preprocessing = make_backbone(recordings, screened, start, chosen, recipe, seed, progress)
    data = extract(
        recordings,
        Backbone(backbone, preprocessing),
        recipe.held_out_share,
        MIN_TRAINING_FRAMES,
        progress,
        left_out=screened.left_out,
    )
    data = dataclasses.replace(data, notes=screened.notes)
    return complete_model(backbone, preprocessing, data, chosen.head, recipe, seed, progress)


def complete_model(
    backbone: bytes,
    preprocessing: Preprocessing,
    data: Dataset,
    kind: HeadKind,
    recipe: TrainingConfig,
    seed: int = 0,
    progress: Progress = silent,
) -> Trained:
    """Give any backbone a monitor and a head, from its activations."""
    calibration = calibrate_on(data, recipe)
    fitted = fit_head(data.training, calibration.bounds.flatten, kind, recipe, seed, progress)
    head = export_head(fitted.weights)
    errors = measure(read_head(head), data.held_out, float(np.median(data.training.labels)))
    facts = {
        **data.describe(),
        "seed": seed,
        **errors,
        "turns": fitted.turns and dataclasses.asdict(fitted.turns),
        "monitor": dataclasses.asdict(calibration.report),
    }
    model = Model(
        backbone=backbone,
        head=head,
        preprocessing=preprocessing,
        label_kind=data.label_kind,
        bounds=calibration.bounds,
        properties=fitted.properties,
        trained_on=data.training,
        held_out=data.held_out,
        recipe=recipe.model_dump(mode="json"),
        history=({"step": "train", **facts},),
    )
    return Trained(model, facts)


def tune_model(
    model: Model,
    paths: Sequence[Path],
    learning_rate: float = 1e-3,
    seed: int = 0,
    progress: Progress = silent,
    keep_outliers: bool = False,
) -> Trained:
    """`paths` are labelled recordings, and folders that `explore` wrote."""
    explored = open_findings([path for path in paths if is_exploration(path)], model)
    drives = [path for path in paths if not is_exploration(path)]
    recordings = open_labelled(drives, model.label_kind) if drives else []
    # Refuse a mistake in the properties, or a head that cannot be tuned, before the long work.
    parse_properties(model.properties, "properties.toml")
    read_head(model.head)
    backbone, size = Backbone(model.backbone, model.preprocessing), model.bounds.flatten.size
    data, share = Dataset.empty(model.label_kind, size), stored_config(model.recipe).held_out_share
    if recordings:
        data = extract(
            recordings,
            backbone,
            share,
            MIN_TUNING_FRAMES,
            progress,
            rehearse=False,
            left_out=() if keep_outliers else None,
        )
    findings = extract_findings(explored, backbone, size, progress) if explored else None
    return tune_on(model, data, learning_rate, seed, progress, findings)


def tune_on(
    model: Model,
    data: Dataset,
    learning_rate: float = 1e-3,
    seed: int = 0,
    progress: Progress = silent,
    findings: Findings | None = None,
) -> Trained:
    """Tune the head on activations of the model's backbone. Probe, bounds and properties stay.

    Findings are not kept among the model's examples, so nothing that is later fitted to those sees them.
    """
    before, recipe = read_head(model.head), stored_config(model.recipe)
    # A tub that has grown since training holds the old held-out frames, which must stay unseen.
    new = _without(data.training, model.held_out)
    trained_on, held_out = _joined(model.trained_on, new), _joined(model.held_out, data.held_out)
    unseen = (
        findings.unseen(trained_on, held_out, recipe.held_out_share) if findings else np.ones(0, np.bool_)
    )
    pairs = findings.pairs[~unseen] if findings and not unseen.all() else None
    if not (len(new.labels) or pairs):
        raise _nothing_to_learn(data, findings)
    old, domain = model.trained_on, model.bounds.flatten
    head = export_head(
        tune_head(before, model.properties, old, new, domain, recipe, learning_rate, seed, progress, pairs)
    )
    after, centre = read_head(head), float(np.median(trained_on.labels))
    inside = np.any([box.holds(data.features) for box in model.bounds.domain], axis=0)
    facts = {
        **data.describe(),
        "seed": seed,
        "learning_rate": learning_rate,
        **measure(after, held_out, centre),
        "new_mae_px": _change(before, after, data.held_out, centre),
        "old_mae_px": _change(before, after, model.held_out, centre),
        "frames_outside_domain": int((~inside).sum()),
        "findings": findings and findings.describe(unseen, before, after),
    }
    tuned = dataclasses.replace(model, head=head, trained_on=trained_on, held_out=held_out, proof=None)
    history = (*model.history, {"step": "tune", **facts})
    return Trained(dataclasses.replace(tuned, parent=model.digest, history=history), facts)


def _nothing_to_learn(data: Dataset, findings: Findings | None) -> InputError:
    if not findings:
        return InputError(f"{', '.join(data.names)}: has only frames that the model holds out. Record more.")
    return InputError(
        f"{', '.join(findings.names)}: has no failure to learn from; those of held-out seeds, and those "
        "whose pictures are missing, do not count. Explore for longer."
    )


def _change(
    before: HeadWeights, after: HeadWeights, examples: Examples, centre: float
) -> dict[str, float | None] | None:
    if not len(examples.labels):
        return None
    heads = {"before": before, "after": after}
    return {when: measure(head, examples, centre)["held_out_mae_px"] for when, head in heads.items()}


def _joined(old: Examples, new: Examples) -> Examples:
    """A frame that is in both counts once, with its new label."""
    old = _without(old, new)
    return Examples(np.concatenate([old.features, new.features]), np.concatenate([old.labels, new.labels]))


def _without(examples: Examples, others: Examples) -> Examples:
    known = {row.tobytes() for row in others.features}
    keep = np.array([row.tobytes() not in known for row in examples.features], dtype=np.bool_)
    return Examples(examples.features[keep], examples.labels[keep])
