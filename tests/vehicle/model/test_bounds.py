import dataclasses
import json

import numpy as np
import pytest
from made_drives import drive, observed
from released import STORED_0_1
from tiny_model import grey, tiny_model

from lapproof.errors import InputError
from lapproof.monitor.bounds import Bounds
from lapproof.monitor.box import Box
from lapproof.monitor.calibration import calibrate
from lapproof.monitor.detectors import DETECTORS
from lapproof.monitor.detectors.boxes import EarlyBox, FlattenBoxes
from lapproof.monitor.detectors.frozen import FrozenCamera
from lapproof.monitor.detectors.mahalanobis import MahalanobisDetector
from lapproof.monitor.detectors.patterns import ActivationPatterns
from lapproof.monitor.thresholds import FalseAlarmTarget
from lapproof.vehicle.model.folder import load_model, save_model
from lapproof.vehicle.model.model import StoredProof
from lapproof.vehicle.pilot import Pilot


@pytest.fixture(scope="module")
def model():
    seen = observed(drive(np.random.default_rng(0), 200))
    return tiny_model(bounds=calibrate(seen, FalseAlarmTarget(boxes=3, patterns=True)).bounds)


def test_every_part_of_the_bounds_is_stored(model, tmp_path):
    save_model(model, tmp_path / "m")
    old, new = model.bounds, load_model(tmp_path / "m").bounds
    assert load_model(tmp_path / "m").digest == model.digest
    assert [type(detector) for detector in new.detectors] == [
        kind for kind in DETECTORS if kind.layer != "cells"
    ]
    assert np.array_equal(new.find(MahalanobisDetector).shape, old.find(MahalanobisDetector).shape)
    assert np.array_equal(new.domain[2].upper, old.domain[2].upper)
    assert np.array_equal(new.flatten_boxes.buffer, old.flatten_boxes.buffer)
    assert new.find(ActivationPatterns).tolerance == old.find(ActivationPatterns).tolerance
    assert new.frozen_after_s == 0.25


def test_the_arrays_are_stored_as_the_first_release_stored_them():
    with np.load(STORED_0_1 / "model" / "bounds.npz") as stored:
        arrays = load_model(STORED_0_1 / "model").bounds.arrays()
        assert [(name, array.dtype, array.tobytes()) for name, array in arrays.items()] == [
            (name, array.dtype, array.tobytes()) for name, array in stored.items()
        ]


def without(bounds, kind):
    return Bounds.of(detector for detector in bounds.detectors if not isinstance(detector, kind))


@pytest.mark.parametrize("kind", [MahalanobisDetector, ActivationPatterns, FrozenCamera])
def test_every_detector_enters_the_digest_but_not_that_of_the_proof(model, kind):
    other = dataclasses.replace(model, bounds=without(model.bounds, kind))
    assert other.digest != model.digest
    assert other.subject_digest == model.subject_digest


def test_the_clusters_enter_both_digests(model):
    other = dataclasses.replace(model, bounds=model.bounds.with_domain([model.bounds.flatten]))
    assert other.digest != model.digest
    assert other.subject_digest != model.subject_digest


def test_a_cluster_outside_the_flatten_box_is_refused(model):
    with pytest.raises(ValueError, match="every cluster"):
        dataclasses.replace(model.bounds.flatten_boxes, hull=Box(np.zeros(16), np.ones(16)))


def test_detectors_that_do_not_fit_together_are_refused(model):
    with pytest.raises(ValueError, match="need a Flatten box"):
        without(model.bounds, FlattenBoxes)
    with pytest.raises(ValueError, match="'envelope' arrays do not fit the 'early'"):
        without(model.bounds, EarlyBox)
    with pytest.raises(ValueError, match="'envelope' arrays do not fit the 'early'"):
        model.bounds.with_detectors(EarlyBox(Box([0], [1])))


def test_a_proved_model_whose_manifest_was_edited_is_refused(model, tmp_path):
    save_model(
        dataclasses.replace(model, proof=StoredProof("proved", model.subject_digest, b"x")), tmp_path / "m"
    )
    manifest = tmp_path / "m" / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"label_kind": "steering"}))
    with pytest.raises(InputError, match="changed after"):
        load_model(tmp_path / "m")


@pytest.mark.parametrize(
    ("levels", "period_s", "frozen"),
    [
        ([128] * 7 + [129], 1 / 16, [4, 5, 6]),
        ([128] * 3, 0.5, [1, 2]),  # stills
        ([128] * 20, 0.003, []),  # a loop that outruns its camera
        ([128, 129] * 10, 0.5, []),  # a parked car, whose sensor has noise
    ],
)
def test_a_frame_repeated_for_a_quarter_of_a_second_is_a_frozen_camera(levels, period_s, frozen):
    pilot = Pilot(tiny_model(bounds=tiny_model().bounds.with_detectors(FrozenCamera(0.25))))
    steps = [pilot.step(grey(level), number * period_s) for number, level in enumerate(levels)]
    assert [step.alarms for step in steps] == [("frozen",) if n in frozen else () for n in range(len(levels))]
    assert [number for number, step in enumerate(steps) if step.hazard] == frozen
