"""Making a model from a user's network and recordings. It is not proved yet."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lapproof.offline_verify.models.calibrate import MIN_FRAMES, calibrate_on
from lapproof.offline_verify.models.config import TrainingConfig
from lapproof.offline_verify.models.dataset import Dataset, extract, open_each, require_one_kind
from lapproof.offline_verify.models.importing.agreement import (
    MIN_LABELS,
    judge,
    require_equal,
    sample_frames,
)
from lapproof.offline_verify.models.importing.network import CutNetwork
from lapproof.offline_verify.models.importing.original import Convention
from lapproof.offline_verify.models.training.head import Dense, errors_px
from lapproof.offline_verify.models.training.probe import Turns, choose_turns, fit_probe
from lapproof.offline_verify.spec.formats.reading import reading
from lapproof.offline_verify.spec.properties import output_range, turn_contracts
from lapproof.progress import Progress, silent
from lapproof.vehicle.inference.networks import Backbone, HeadSession
from lapproof.vehicle.model.model import WAYPOINT_WIDTH_PX, LabelKind, Model
from lapproof.vehicle.recordings import Recording


def import_model(
    path: Path,
    data_paths: Sequence[Path],
    asked: Convention,
    recipe: TrainingConfig,
    fit_head: bool = False,
    progress: Progress = silent,
    keep_outliers: bool = False,
) -> tuple[Model, dict[str, Any]]:
    """The model, and what was found on the way as plain JSON values."""
    network, recordings = CutNetwork(path, asked), open_each(data_paths)
    data_kind = _label_kind(recordings)
    kind = (data_kind if fit_head else None) or asked.label_kind or data_kind or "steering"
    backbone, head = Backbone(network.backbone, network.original.preprocessing), HeadSession(network.head())
    frames = sample_frames(recordings)
    with reading(path):
        difference = require_equal(network, backbone, head, frames)
    data = extract(
        recordings,
        backbone,
        recipe.held_out_share,
        MIN_FRAMES,
        progress,
        any_frame_as=kind,
        left_out=() if keep_outliers else None,
    )
    v = np.array([head(row) for row in data.features])
    with reading(path):
        findings = judge(network, frames, v, data.labels)
    enough = len(data.training.labels) >= MIN_LABELS and len(data.held_out.labels) > 0
    labelled = enough and data_kind == kind
    if not labelled:
        # The network's own answers stand in, for whatever needs to know which way the road turns.
        data = dataclasses.replace(data, labels=np.clip(v, 0, 1).astype(np.float32))
    model, measured = (
        _with_fitted_head(network, data, recipe, progress)
        if fit_head
        else _as_it_is(network, data, labelled, recipe)
    )
    facts = {
        "source": path.name,
        **network.describe(),
        "flatten_size": data.features.shape[1],
        "early_size": 0 if data.early is None else data.early.shape[1],
        "largest_difference": difference,
        "data_label_kind": data_kind,
        "labels_used": labelled,
        "head": "fitted" if fit_head else "imported",
        **findings,
        **{key: value for key, value in measured.items() if labelled or not key.endswith("mae_px")},
    }
    return dataclasses.replace(model, history=({"step": "import", **facts},)), facts


def _label_kind(recordings: Sequence[Recording]) -> LabelKind | None:
    labelled = [each for each in recordings if each.label_kind]
    return require_one_kind(labelled) if labelled else None


def _as_it_is(
    network: CutNetwork, data: Dataset, labelled: bool, recipe: TrainingConfig
) -> tuple[Model, dict[str, Any]]:
    calibration = calibrate_on(data, recipe)
    probe, turns = _probe(data) if labelled else (None, None)
    head = network.head(probe)
    model = Model(
        backbone=network.backbone,
        head=head,
        preprocessing=network.original.preprocessing,
        label_kind=data.label_kind,
        bounds=calibration.bounds,
        properties=turn_contracts(turns.left, turns.centre, turns.right) if turns else output_range(),
        trained_on=data.training,
        held_out=data.held_out,
        recipe=recipe.model_dump(mode="json"),
    )
    return model, {
        **data.describe(),
        **_errors(HeadSession(head), probe, data),
        "turns": turns and dataclasses.asdict(turns),
        "monitor": dataclasses.asdict(calibration.report),
    }


def _with_fitted_head(
    network: CutNetwork, data: Dataset, recipe: TrainingConfig, progress: Progress
) -> tuple[Model, dict[str, Any]]:
    from lapproof.offline_verify.models.training.train import complete_model  # it loads torch

    trained = complete_model(
        network.backbone, network.original.preprocessing, data, "probe", recipe, progress=progress
    )
    own = _errors(HeadSession(network.head()), None, data)
    return trained.model, trained.facts | {
        f"imported_{part}": own[f"held_out_{part}"] for part in ("mae_px", "sharpest_mae_px")
    }


def _probe(data: Dataset) -> tuple[Dense | None, Turns | None]:
    """Fitted to the labels. One fitted to the head's own answers would only ask it to agree with itself."""
    examples = data.training
    if np.ptp(examples.labels) < 1 / WAYPOINT_WIDTH_PX:
        return None, None
    probe = fit_probe(examples)
    return probe, choose_turns(probe, examples)


def _errors(head: HeadSession, probe: Dense | None, data: Dataset) -> dict[str, float | None]:
    features = data.held_out.features
    v = np.clip([head(row) for row in features], 0, 1)
    centre = float(np.median(data.training.labels))
    return errors_px(
        v, probe(features)[:, 0] if probe else None, data.held_out.labels.astype(np.float64), centre
    )
