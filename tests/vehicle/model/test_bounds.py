import dataclasses
import json

import numpy as np
import pytest
from made_drives import drive, observed
from tiny_model import grey, tiny_model

from lapproof.errors import InputError
from lapproof.monitor.box import Box
from lapproof.monitor.calibration import FalseAlarmTarget, calibrate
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
    assert np.array_equal(new.envelope.shape, old.envelope.shape)
    assert np.array_equal(new.clusters[2].upper, old.clusters[2].upper)
    assert np.array_equal(new.buffer, old.buffer)
    assert (new.patterns.tolerance, new.frozen_after_s) == (old.patterns.tolerance, 0.25)


@pytest.mark.parametrize("part", ["clusters", "envelope", "patterns", "frozen_after_s"])
def test_every_check_enters_the_digest_and_only_the_domain_that_of_the_proof(model, part):
    bounds = dataclasses.replace(model.bounds, **{part: () if part == "clusters" else None})
    other = dataclasses.replace(model, bounds=bounds)
    assert other.digest != model.digest
    assert (other.subject_digest != model.subject_digest) == (part == "clusters")


def test_a_cluster_outside_the_flatten_box_is_refused(model):
    with pytest.raises(ValueError, match="every cluster"):
        dataclasses.replace(model.bounds, flatten=Box(np.zeros(16), np.ones(16)))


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
    pilot = Pilot(tiny_model(bounds=dataclasses.replace(tiny_model().bounds, frozen_after_s=0.25)))
    steps = [pilot.step(grey(level), number * period_s) for number, level in enumerate(levels)]
    assert [step.alarms for step in steps] == [("frozen",) * (n in frozen) for n in range(len(levels))]
    assert [number for number, step in enumerate(steps) if step.blind] == frozen
