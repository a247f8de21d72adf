"""A model of the first release, with the drive that widened it. Never write these folders again: they stand
for the models that people already have. The numbers here are what that release gave."""

import pytest
from released import STORED_0_1

from lapproof.vehicle.model.folder import load_model, save_model
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.recordings import open_recording

MODEL, DRIVE = (STORED_0_1 / name for name in ("model", "drive"))
DIGEST = "900063f5a01223ebcd0ee1b2ecab704cfbd9ccec455815ab3a10f01394c42336"
PARENT = "d7fe1338c9de4cfd6cf42a8829d37ebe4cb28f62505349a6222e6717ac5497bd"


def test_it_opens_whole_and_survives_being_saved_again(tmp_path):
    save_model(load_model(MODEL), tmp_path / "again")
    for model in map(load_model, (MODEL, tmp_path / "again")):
        assert (model.digest, model.parent, model.proof_problem()) == (DIGEST, PARENT, None)
        assert [(step["step"], step.get("logs")) for step in model.history] == [
            ("train", None),
            ("verify", ["drive"]),
        ]
        assert (model.recipe["hidden"], model.held_out.features.shape) == ([8, 4], (40, 12))
        assert (len(model.bounds.domain), model.bounds.frozen_after_s) == (2, 0.25)
        assert len(model.bounds.arrays()) == 14  # every kind that the format has


def test_it_drives_as_it_did():
    pilot = Pilot.load(MODEL)
    steps = [pilot.step(frame.image, frame.time_s) for frame in open_recording(DRIVE)]
    assert [step.v for step in steps] == pytest.approx(
        [0.334468, 0.323589, 0.37582, 0.445349, 0.523987, 0.549045, 0.340505], abs=1e-4
    )
    assert steps[0].steering == pytest.approx(-0.248299, abs=1e-4)
    assert [step.alarms for step in steps] == [(), (), (), ("flatten",), ("flatten",), (), ("flatten",)]


def test_its_proof_passes_the_audit_and_its_history_shows(cli):
    audited = cli("audit", MODEL, "--json").data
    assert (audited["verdict"], len(audited["properties"])) == ("proved", 3)
    assert "9 neurons widened" in cli("history", MODEL).stdout


def test_its_proof_serves_the_next_enlargement(cli, tmp_path):
    done = cli("verify", MODEL, "--logs", DRIVE, "--accept", "9vkyyk-3", "--out", tmp_path / "next", "--json")
    assert (done.returncode, done.data["widened_neurons"] > 0) == (0, True)
    assert [each["method"] for each in done.data["properties"]] == ["construction", *["containment"] * 2]
    pilot = Pilot.load(tmp_path / "next")
    assert pilot.model.parent == DIGEST
    assert not any(pilot.step(frame.image, frame.time_s).flagged for frame in open_recording(DRIVE))
