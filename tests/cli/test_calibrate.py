import json

import cv2
import pytest

from lapproof.offline_verify.continuous.demo import SHIPPED_MODEL, TRACK
from lapproof.vehicle.model.folder import load_model
from lapproof.vehicle.simulator import Simulation

FRAMES = 300


@pytest.fixture(scope="module")
def lap(tmp_path_factory):
    folder, simulation = tmp_path_factory.mktemp("lap"), Simulation(TRACK, seed=7)
    for number in range(FRAMES):
        cv2.imwrite(str(folder / f"{number}.bmp"), simulation.frame())
        simulation.step(0.75 * (2 * simulation.label - 1), 0.15)
    return folder


def test_calibrate_proves_a_union_of_boxes_and_says_that_the_data_is_too_little(cli, lap, tmp_path):
    options = "--boxes", "3", "--patterns", "--incidents-per-minute", "0.5"
    done = cli("calibrate", SHIPPED_MODEL, lap, *options, "--out", tmp_path / "m")
    old, new = load_model(SHIPPED_MODEL), load_model(tmp_path / "m")
    assert done.returncode == 0
    assert "too little data for a rate that low, which takes 6 min" in done.stdout
    assert (len(new.bounds.domain), new.head, new.parent) == (3, old.head, old.digest)
    assert new.proof_problem() is None
    assert cli("audit", tmp_path / "m").returncode == 0
    assert "a new monitor from 300 frames" in cli("history", tmp_path / "m").stdout
    assert "flatters" in cli("evaluate", tmp_path / "m", lap, "--last", "5", "--samples", "1").stdout


def test_a_frozen_camera_opens_an_incident_in_a_replay_and_in_a_replay_of_its_log(cli, lap, tmp_path):
    (tmp_path / "stuck").mkdir()
    for number in range(60):
        (tmp_path / "stuck" / f"{number}.bmp").write_bytes((lap / f"{min(number, 30)}.bmp").read_bytes())
    for source, out in (("stuck", "log"), ("log", "again")):
        done = cli("replay", SHIPPED_MODEL, tmp_path / source, "--out", tmp_path / out, "--json")
        (incident,) = json.loads(done.stdout)["incidents"]
        assert (incident["causes"], incident["last"]) == (["frozen"], 59)
        assert 35 <= incident["first"] <= 36


def test_evaluate_prints_the_table(cli, lap):
    done = cli("evaluate", SHIPPED_MODEL, lap, "--first", "20", "--last", "119", "--samples", "10")
    rows = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert rows[0].startswith("Clean frames flagged: 0 of 100")
    assert "a black frame 100% 100% 100% 100%" in rows
    assert "A frozen camera opens an incident after 0.25 s." in rows
    assert "no labels" in done.stdout
    assert "1 - 0 0.0% - " in next(row for row in rows if row.endswith("this model"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["evaluate", "--first", "300"], "no frames from --first"),
        (["evaluate", "--samples", "0"], "whole number"),
        (["calibrate", "--out", "."], "already exists"),
        (["calibrate", "--out", "m", "--boxes", "65"], "from 1 to 64"),
        (["calibrate", "--out", "m", "--incidents-per-minute", "nan"], "above 0"),
    ],
)
def test_bad_input_is_refused(cli, lap, tmp_path, words, message):
    done = cli(words[0], SHIPPED_MODEL, lap, *words[1:], cwd=tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert message in done.stderr
