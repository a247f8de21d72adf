"""What a new detector gets from the shape that all have."""

import json
import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from made_logs import BACKBONE, BOUNDS, write_log
from tiny_model import tiny_model

from lapproof.monitor.detectors import detector
from lapproof.monitor.detectors.detector import NewPoints, Origin
from lapproof.monitor.detectors.mahalanobis import MahalanobisDetector
from lapproof.monitor.enlargement.enlarge import enlarge
from lapproof.monitor.log.reader import Log
from lapproof.vehicle.model.folder import save_model

PROPERTY = "[[property]]\nname = 'wide'\nrequire = { at_most = 5 }"
UNIT_BALL = MahalanobisDetector(np.eye(2), [[0.5, 0.5]], [1])


def save_drive(folder, levels):
    """Grey frames with a little noise."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for number, level in enumerate(levels):
        cv2.imwrite(str(folder / f"{number}.png"), np.uint8(level + random.integers(-2, 3, (32, 32, 3))))


def test_a_detector_in_one_file_is_calibrated_stored_checked_logged_and_enlarged(tmp_path):
    def run(*words):
        command = [sys.executable, Path(__file__).with_name("toy_detector.py"), *words, "--json"]
        offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}  # so, no extractor
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=offline, check=False)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def limit_of(model):
        with np.load(tmp_path / model / "bounds.npz") as stored:
            return 255 * stored["glare.limit"]

    save_model(tiny_model(properties=PROPERTY), tmp_path / "m0")
    save_drive(tmp_path / "ordinary", [*range(120, 136)] * 4)
    save_drive(tmp_path / "bright", [128] * 10 + [165] * 3)

    report = run("calibrate", "m0", "ordinary", "--out", "m1")["monitor"]
    assert report["minutes_needed"] == 3  # it shares the target with the domain and the early check
    assert limit_of("m1") == pytest.approx(1.1 * 135, abs=0.5)

    (incident,) = run("replay", "m1", "bright", "--out", "log")["incidents"]
    assert incident["causes"] == ["early", "flatten", "glare"]
    logged = [frame.number for frame in Log(tmp_path / "log").frames() if "glare" in frame.alarms]
    assert logged == [10, 11, 12]

    (held,) = run("verify", "m1", "--logs", "log")["held_back"]
    assert (held["id"], held["reason"]) == (
        incident["id"],
        "hazard: the picture is blank; the picture was too bright",
    )
    run("report", "log", "--model", "m1", "--out", "report.html")
    assert "the picture was too bright" in (tmp_path / "report.html").read_text()

    run("verify", "m1", "--logs", "log", "--accept", incident["id"], "--out", "m2")
    assert limit_of("m2") == pytest.approx(1.01 * 165, abs=0.5)
    assert run("replay", "m2", "bright", "--out", "again")["flagged"] == []


def test_the_default_summary_is_bounded_and_the_same_however_the_points_come(monkeypatch):
    monkeypatch.setattr(detector, "MAX_SAMPLE", 7)
    random = np.random.default_rng(0)
    values = np.float32(random.integers(5, 9, (50, 2)))  # coarse, so that checksums tie

    def summary(rows):
        return UNIT_BALL.condense(NewPoints(values[rows], [Origin("log", row) for row in rows]))

    whole = summary(list(range(50)))
    first, second = (summary(rows.tolist()) for rows in np.split(random.permutation(50), [5]))
    assert (len(whole.values), whole.sampled, first.sampled) == (7, True, False)
    np.testing.assert_equal(UNIT_BALL.condense(second.joined(first)), whole)


def test_a_detector_that_learns_nothing_from_its_sample_does_not_hang_enlargement(tmp_path, monkeypatch):
    monkeypatch.setattr(detector, "MAX_SAMPLE", 3)
    monkeypatch.setattr(MahalanobisDetector, "enlarge", lambda self, points: self)
    write_log(tmp_path / "log", 10, early=dict.fromkeys(range(10), (5, 5)))
    result = enlarge(BOUNDS.with_detectors(UNIT_BALL), BACKBONE, [tmp_path / "log"], accept_all=True)
    assert result.bounds.find(MahalanobisDetector) is UNIT_BALL
