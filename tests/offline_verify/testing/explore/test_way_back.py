"""Failures teach the head, and reach neither the monitor's bounds nor the held-out frames."""

import dataclasses
import shutil

import cv2
import numpy as np
import pytest
import user_networks as nets
from explored import run, save_laps, stored

from lapproof.errors import InputError
from lapproof.monitor.bounds import Bounds
from lapproof.monitor.box import Box
from lapproof.monitor.enlargement.enlarge import enlarge
from lapproof.monitor.log.reader import Log
from lapproof.offline_verify.continuous.demo import SHIPPED_MODEL
from lapproof.offline_verify.continuous.prove_model import prove_model
from lapproof.offline_verify.models.calibrate import calibrate_model
from lapproof.offline_verify.models.importing.import_model import import_model
from lapproof.offline_verify.models.training.findings import extract_findings, open_findings
from lapproof.offline_verify.models.training.head import read_head
from lapproof.offline_verify.models.training.train import train_model
from lapproof.offline_verify.models.training.tune import read_tuning_data, tune_model, tune_on
from lapproof.offline_verify.review.export.selection import export_selection
from lapproof.progress import silent
from lapproof.vehicle.cameras.camera import Camera
from lapproof.vehicle.cameras.settings import CameraSettings
from lapproof.vehicle.inference.networks import Backbone
from lapproof.vehicle.model.folder import load_model
from lapproof.vehicle.model.model import Examples
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.recorder import LogSettings
from lapproof.vehicle.recordings import open_recording
from lapproof.vehicle.replay import replay_log, replay_recording

EVERY_IMAGE = LogSettings(record="all", image_format="png")


@pytest.fixture(scope="module")
def model():
    return load_model(SHIPPED_MODEL)


@pytest.fixture(scope="module")
def desk(tmp_path_factory, model):
    """The laps, their exploration, and every form that its failures can be brought into."""
    folder, pilot = tmp_path_factory.mktemp("desk"), Pilot(model)
    run([SHIPPED_MODEL], save_laps(folder / "laps"), folder / "found", count=40, steps=6)
    shutil.copytree(folder / "laps", folder / "mixed")
    shutil.copy(next(folder.glob("found/failures/*")), folder / "mixed" / "7.png")
    shutil.copytree(folder / "found" / "failures", folder / "copied")
    replay_recording(pilot, open_recording(folder / "found"), folder / "log", EVERY_IMAGE)
    replay_recording(pilot, open_recording(folder / "copied"), folder / "log of copies", EVERY_IMAGE)
    replay_log(pilot, Log(folder / "log"), folder / "log again", EVERY_IMAGE)
    replay_recording(pilot, open_recording(folder / "log again"), folder / "log from images", EVERY_IMAGE)
    return folder


def tuned_on(model, paths):
    return tune_on(model, *read_tuning_data(model, paths))


def findings_of(desk, model):
    backbone = Backbone(model.backbone, model.preprocessing)
    return extract_findings(
        open_findings([desk / "found"], model), backbone, model.bounds.flatten.size, silent
    )


@pytest.mark.parametrize("name", ["log", "log of copies", "log again", "log from images"])
def test_no_replay_of_failures_moves_a_bound_whatever_is_accepted(name, desk, model):
    log = Log(desk / name)
    assert any(frame.alarms for frame in log.frames())
    first = f"{log.id}-{next(log.frames()).number}"
    for accept, accept_all in (((), False), ((first,), False), ((), True)):
        assert (
            enlarge(model.bounds, model.backbone_digest, [desk / name], accept, accept_all).bounds
            is model.bounds
        )


@pytest.mark.parametrize("name", ["found", "found/failures", "found/harmless", "copied", "mixed", "log"])
def test_generated_frames_cannot_pass_for_a_drive(name, desk, tmp_path):
    (tmp_path / "net.onnx").write_bytes(nets.plain().SerializeToString())
    out = tmp_path / "out"
    routes = [
        lambda: calibrate_model(SHIPPED_MODEL, desk / name, out),
        lambda: import_model(tmp_path / "net.onnx", desk / name, out),
        lambda: train_model(desk / name, out, backbone="small"),
        lambda: run([SHIPPED_MODEL], desk / name, out, count=40, steps=1),
    ]
    if name != "found":
        routes.append(lambda: tune_model(SHIPPED_MODEL, desk / name, out))
    for route in routes:
        with pytest.raises(InputError, match="generated"):
            route()


def test_failures_stay_marked_through_the_cars_camera_and_are_not_offered_for_labelling(desk, tmp_path):
    with Camera(CameraSettings(source=str(desk / "found"))) as camera:
        assert camera.take(30).generated == "generated failure"
    with pytest.raises(InputError, match="nothing to label"):
        export_selection([desk / "log"], tmp_path / "selection", 5)


@pytest.mark.parametrize("flagged", [True, False])
def test_harmless_frames_wait_until_they_are_accepted(flagged, desk, model, tmp_path):
    reach = np.full(model.bounds.flatten.size, 0.0 if flagged else 20.0)
    # With this buffer every frame would widen the domain, flagged or not.
    bounds = Bounds(Box(-reach, reach), None, buffer=reach + 1000)
    model = dataclasses.replace(model, bounds=bounds)
    summary = replay_recording(Pilot(model), open_recording(desk / "found" / "harmless"), tmp_path / "log")
    assert len(summary.flagged) == summary.frames * flagged
    held = enlarge(bounds, model.backbone_digest, [tmp_path / "log"])
    assert (held.frames_taken_in, [each.id for each in held.held_back]) == (0, [summary.incidents[0].id])
    taken = enlarge(bounds, model.backbone_digest, [tmp_path / "log"], [held.held_back[0].id])
    assert (taken.frames_taken_in, taken.held_back) == (summary.frames, [])


def test_tuning_on_failures_calms_the_head_and_changes_nothing_else(desk, model):
    tuned, _ = tuned_on(model, [desk / "found", desk / "found"])
    facts, pairs = tuned.history[-1]["findings"], findings_of(desk, model).pairs
    late = sum(seed["number"] >= 30 for seed in stored(desk / "found")["seeds"] if seed["failures"])
    assert facts["trained_on"] + facts["left_out"] == len(pairs.labels)
    assert facts["left_out"] >= late > 0
    assert facts["labels"] == {"seed": facts["trained_on"], "vote": 0}
    assert pairs.mean_move_px(read_head(tuned.head)) < pairs.mean_move_px(read_head(model.head))
    assert tuned.bounds is model.bounds
    for name in ("trained_on", "held_out"):
        assert np.array_equal(getattr(tuned, name).features, getattr(model, name).features)
    assert prove_model(tuned, model).verdict == "proved"


def test_the_failures_of_held_out_seeds_have_no_effect_on_the_head(desk, model, tmp_path):
    """Of the first seeds, which this model holds out, and of the last, which tuning on the laps holds out."""
    found = [seed for seed in stored(desk / "found")["seeds"] if seed["failures"]]
    backbone = Backbone(model.backbone, model.preprocessing)
    images = [cv2.imread(str(desk / "found" / seed["file"])) for seed in found[:3]]
    early = np.array([backbone(image).features for image in images]) * np.float32(1 + 1e-6)
    holding = dataclasses.replace(model, held_out=Examples(early, np.full(3, 0.5, np.float32)))
    fewer = shutil.copytree(desk / "found", tmp_path / "fewer")
    for seed in found[:3] + [each for each in found if each["number"] >= 32]:
        (fewer / seed["file"]).unlink()
    whole, _ = tuned_on(holding, [desk / "laps", desk / "found"])
    without, report = tuned_on(holding, [desk / "laps", fewer])
    assert whole.head == without.head != tuned_on(holding, [desk / "laps"])[0].head
    assert report.findings.damaged > 3
    assert len(whole.held_out.labels) == 3 + 8


def test_findings_that_cannot_be_learnt_from_are_refused(desk, model, tmp_path):
    with pytest.raises(InputError, match="has waypoint labels, but the model has steering"):
        tuned_on(dataclasses.replace(model, label_kind="steering"), [desk / "found"])
    broken = shutil.copytree(desk / "found", tmp_path / "broken")
    shutil.rmtree(broken / "seeds")
    with pytest.raises(InputError, match="no failure to learn from"):
        tuned_on(model, [broken])
    text = (broken / "explore.json").read_text()
    changes = (
        ('"version":1', '"version":2', "Upgrade"),
        ('"failures/', '"../', "damaged"),
        (text[99:], "", "damaged"),
    )
    for old, new, said in changes:
        (broken / "explore.json").write_text(text.replace(old, new))
        with pytest.raises(InputError, match=said):
            tuned_on(model, [broken])
