from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from tiny_model import grey, spotted, tiny_model

from lapproof.errors import InputError
from lapproof.monitor.detectors.detector import Observations
from lapproof.monitor.thresholds import FalseAlarmTarget
from lapproof.offline_verify.corruptions import FAULTS, faint
from lapproof.offline_verify.testing.bad_examples import choose_frames
from lapproof.offline_verify.testing.baselines import KnnBaseline, MahalanobisBaseline
from lapproof.offline_verify.testing.evaluate import evaluate_monitor, mean_detection, run_trial, score_trial
from lapproof.vehicle.model.folder import save_model
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.recordings import Frame, Recording


class Spotted(Recording):
    """Every label is 0.55. Frames 10, 11 and 50 have a white corner, which takes 3 / 24 * 127 / 255 off v."""

    def __len__(self):
        return 60

    def _read(self):
        return (Frame(n, spotted() if n in (10, 11, 50) else grey(), n / 20, 0.55) for n in range(60))


def evaluate(label_kind, samples):
    pilot, recording = Pilot(tiny_model()), Spotted(Path("spotted"), "made", label_kind)
    return score_trial(pilot, run_trial(pilot, recording, choose_frames(recording), samples), recording)


def test_alarms_and_errors_equal_a_hand_count():
    result = evaluate("waypoint", samples=2)
    errors = result.errors["clean frames"]
    assert (result.flagged, result.incidents, result.flagged_share) == ([10, 11, 50], 2, 0.05)
    assert (errors.quiet_px, errors.flagged_px) == pytest.approx((11.2, 11.2 + 28 * 127 / 255), abs=1e-3)
    assert (result.faults["dark"].flagged, result.faults["swapped"].flagged) == (1, 0)
    assert result.frozen_after_s is None


@pytest.fixture
def folders(tmp_path):
    """A model, and twelve images of which the sixth is spotted."""
    save_model(tiny_model(), tmp_path / "model")
    (tmp_path / "drive").mkdir()
    for number in range(12):
        cv2.imwrite(str(tmp_path / "drive" / f"{number}.png"), spotted() if number == 5 else grey())
    return str(tmp_path / "model"), str(tmp_path / "drive")


def test_python_gets_what_the_command_prints(folders, cli):
    stages = set()
    result = evaluate_monitor(
        *folders, first=2, last=9, samples=3, progress=lambda stage, *_: stages.add(stage)
    )
    assert (result.frames, result.flagged, result.samples) == (8, [5], 3)
    assert stages == {"Clean frames", "Faults", "Harmless changes", "Rectangles"}
    assert result.facts == cli("evaluate", *folders, "--first", 2, "--last", 9, "--samples", 3, "--json").data


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 0}, "samples: .* from 1 to 5000, not 0"),
        ({"samples": 5001}, "samples: .* not 5001"),
        ({"samples": 2.5}, "samples: .* not 2.5"),
        ({"first": -1}, "first: .* not -1"),
        ({"last": "9"}, "last: .* not '9'"),
        ({"first": 12}, "has no frames .*12 to the end"),
        ({"first": 3, "last": 2}, "has no frames .*3 to 2"),
        ({"bad_frames": [(5, 4)]}, "5 is after 4"),
        ({"bad_frames": (4, 5)}, "must be pairs"),
        ({"bad_frames": [(20, 30)]}, "numbered 0 to 11"),
        ({"bad_frames": [(0, 1)]}, "no ordinary frames"),
        ({"bad_deleted": True}, "no deleted records"),
    ],
)
def test_bad_options_are_refused(folders, options, message):
    with pytest.raises(InputError, match=message):
        evaluate_monitor(*folders, **options)


def test_labels_of_the_other_kind_are_not_compared():
    assert not evaluate("steering", samples=1).errors


def test_the_baselines_equal_scipys():
    rng = np.random.default_rng(0)
    known, points = (np.float32(rng.normal(size=(n, 5)) * [1, 2, 3, 4, 5] + 1) for n in (500, 20))
    inverse = np.linalg.inv(np.cov(known.T, bias=True))
    distances = cdist(points, known.mean(axis=0)[None], "mahalanobis", VI=inverse)[:, 0]
    seen, target = Observations(known, None, np.arange(500)), FalseAlarmTarget()
    assert MahalanobisBaseline.fit(seen, target).score(points) == pytest.approx(distances, rel=2e-3)
    assert replace(KnnBaseline.fit(seen, target), k=3).score(points) == pytest.approx(
        np.sort(cdist(points, known, "cosine"))[:, 2], abs=1e-5
    )
    assert mean_detection(np.arange(100), [np.array([98, 98.5]), np.array([np.nan])]) == 0.75


def test_the_faults_have_the_sizes_stated():
    image = grey(120, 224)
    made = {name: fault(image, np.random.default_rng(0)) for name, fault in FAULTS.items()}
    assert (image == 120).all()
    assert (made["dark"].max(), made["glare"].min(), faint(image, made["black"]).max()) == (36, 230, 80)
    assert (made["patch"][..., 0] == 0).sum() == 80 * 80
    assert 0.05 <= (made["dirt"][..., 0] != 120).mean() < 0.06
    assert made["noise"].std() == pytest.approx(25, abs=0.2)
    assert (made["rolled"] == 120).all()
