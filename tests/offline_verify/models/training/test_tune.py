import dataclasses

import numpy as np
import pytest
from tiny_model import tiny_model
from user_networks import save_bars

from lapproof.errors import InputError
from lapproof.monitor.detectors.detector import Observations
from lapproof.offline_verify.continuous.demo import SHIPPED_MODEL
from lapproof.offline_verify.models.dataset import Dataset, DatasetSummary, split_by_time
from lapproof.offline_verify.models.training.head import read_head
from lapproof.offline_verify.models.training.tune import tune_model, tune_on
from lapproof.vehicle.model.folder import load_model


def dataset(*parts):
    features, labels = (np.concatenate([getattr(p, name) for p in parts]) for name in ("features", "labels"))
    split = split_by_time(np.arange(len(labels)), 0.2)
    seen = Observations(features, None, np.arange(len(labels)))
    return Dataset(seen, "waypoint", labels, *split, DatasetSummary(["tub"]))


def test_tuning_on_a_tub_that_has_grown_neither_repeats_frames_nor_trains_on_held_out_ones():
    model = load_model(SHIPPED_MODEL)
    added = dataclasses.replace(model.trained_on, features=model.trained_on.features + 0.001)
    tuned, _ = tune_on(model, dataset(model.trained_on, model.held_out, added))
    rows = [row.tobytes() for each in (tuned.trained_on, tuned.held_out) for row in each.features]
    assert len(set(rows)) == len(rows) == 2 * len(added.labels) + len(model.held_out.labels)


def test_tuning_on_the_held_out_frames_alone_is_refused():
    model = load_model(SHIPPED_MODEL)
    with pytest.raises(InputError, match="only frames that the model holds out"):
        tune_on(model, dataset(model.held_out))


def test_a_head_made_elsewhere_is_refused():
    with pytest.raises(InputError, match="cannot be tuned"):
        read_head(tiny_model().head)


def test_python_tunes_a_model_and_gets_what_its_history_stores(tmp_path):
    result = tune_model(
        str(SHIPPED_MODEL), save_bars(tmp_path / "bars", 40), tmp_path / "m", seed=np.int64(3)
    )
    old, new = load_model(SHIPPED_MODEL), load_model(result.model)
    assert (result.proved, new.parent, result.findings) == (True, old.digest, None)
    assert result.new_mae_px.after < result.new_mae_px.before
    step = new.history[-1]
    assert (step["step"], step["seed"], step["new_mae_px"]) == ("tune", 3, vars(result.new_mae_px))
    # The history counts the new held-out frames, and --json all those that the proof covers.
    assert step["held_out_frames"] == result.dataset.held_out_frames == 8
    assert result.facts["held_out_frames"] == len(old.held_out.labels) + 8


@pytest.mark.parametrize("rate", [0, float("nan"), "0.1"])
def test_a_learning_rate_that_is_no_positive_number_is_refused(tmp_path, rate):
    with pytest.raises(InputError, match="learning_rate/--learning-rate: must be a number above 0"):
        tune_model(SHIPPED_MODEL, "missing", tmp_path / "m", learning_rate=rate)
