"""Files that release 0.2.0 wrote, and the numbers that it gave for them. Never write the folder again."""

import shutil

import pytest
from released import STORED_0_2

from lapproof.offline_verify.review.export.labels import Labels
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.recordings import open_recording

STORED = STORED_0_2
MODEL, LOG = STORED / "model", STORED / "log"
FLAGGED = [2, 3, 4, 12, 13, 22]


def test_the_model_is_proved_and_drives_as_it_did(cli):
    pilot = Pilot.load(MODEL)
    assert pilot.model.digest == "6856f8d016ff098b5bb8d93aa3cee0687b2298b8014a66f6b45e9f0e573fca0a"
    assert [step["step"] for step in pilot.model.history] == ["train", "verify", "calibrate", "tune"]
    assert pilot.model.proof_problem() is None
    assert [each["verdict"] for each in cli("audit", MODEL, "--json").data["properties"]] == ["proved"] * 4
    steps = [pilot.step(frame.image, frame.time_s) for frame in open_recording(LOG)]
    assert [step.v for step in steps[:4]] == pytest.approx([0.367062, 0.338804, 0.400708, 0.464808], abs=1e-4)
    assert [number for number, step in enumerate(steps) if step.flagged] == FLAGGED


def test_the_log_opens_whole(cli):
    log = cli("inspect", LOG, "--json").data
    assert (log["frames"], log["images"], log["complete"], log["flagged"]) == (24, 24, True, FLAGGED)
    assert [each["id"] for each in log["incidents"]] == ["98sxkh-2", "98sxkh-12", "98sxkh-22"]
    events = [(each["frame"], each["kind"]) for each in log["events"]]
    assert events == [(0, "armed"), (4, "stop"), (13, "stop"), (22, "mark")]


def test_the_proof_passes_the_audit(cli):
    audited = cli(
        "audit", STORED / "tight.proof", STORED / "net.onnx", STORED / "tight.vnnlib", "--json"
    ).data
    assert (audited["verdict"], audited["leaves"]) == ("proved", 24)


def test_the_selection_keeps_its_label_and_takes_more(tmp_path):
    labels = Labels(shutil.copytree(STORED / "selection", tmp_path / "selection"))
    assert ([each.frame for each in labels.selection.frames], labels.read()) == ([2, 4, 13], {1: (0.25, 0.5)})
    labels.write(2, (0.75, 0.5))
    assert [frame.label for frame in open_recording(tmp_path / "selection")] == [0.25, 0.75]


def test_the_exploration_gives_its_failures_and_a_report(cli, tmp_path):
    frames = list(open_recording(STORED / "exploration"))
    assert [frame.label for frame in frames] == [0.6304, 0.5261, 0.6561, 0.6561, 0.6561]
    assert {frame.generated for frame in frames} == {"generated failure"}
    report = cli("report", STORED / "exploration", "--out", tmp_path / "found.html", "--json").data
    assert report["headline"] == "5 failures from 3 seeds, and the monitor missed 3."
