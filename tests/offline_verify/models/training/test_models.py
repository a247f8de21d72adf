import dataclasses

import numpy as np
import pytest
from tiny_model import tiny_model

from lapproof.errors import InputError
from lapproof.offline_verify.continuous.demo import SHIPPED_MODEL
from lapproof.offline_verify.models.dataset import Dataset, split_by_time
from lapproof.offline_verify.models.training.head import read_head
from lapproof.offline_verify.models.training.train import tune_on
from lapproof.vehicle.model.folder import load_model


def dataset(*parts):
    features, labels = (np.concatenate([getattr(p, name) for p in parts]) for name in ("features", "labels"))
    split = split_by_time(np.arange(len(labels)), 0.2)
    return Dataset(
        ("tub",), "waypoint", features, None, labels, *split, np.arange(len(labels)), damaged=0, unlabelled=0
    )


def test_tuning_on_a_tub_that_has_grown_neither_repeats_frames_nor_trains_on_held_out_ones():
    model = load_model(SHIPPED_MODEL)
    added = dataclasses.replace(model.trained_on, features=model.trained_on.features + 0.001)
    tuned = tune_on(model, dataset(model.trained_on, model.held_out, added)).model
    rows = [row.tobytes() for each in (tuned.trained_on, tuned.held_out) for row in each.features]
    assert len(set(rows)) == len(rows) == 2 * len(added.labels) + len(model.held_out.labels)


def test_tuning_on_the_held_out_frames_alone_is_refused():
    model = load_model(SHIPPED_MODEL)
    with pytest.raises(InputError, match="only frames that the model holds out"):
        tune_on(model, dataset(model.held_out))


def test_a_head_made_elsewhere_is_refused():
    with pytest.raises(InputError, match="cannot be tuned"):
        read_head(tiny_model().head)
