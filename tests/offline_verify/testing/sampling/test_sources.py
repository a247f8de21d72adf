import math

import cv2
import numpy as np
import pytest
from made_logs import write_log
from onnx_graphs import Builder, run_onnx
from tiny_model import grey, tiny_model

from lapproof.errors import InputError
from lapproof.offline_verify.continuous.demo import SHIPPED_MODEL
from lapproof.offline_verify.testing.sampling.frames import Disturbance, draw_shifts, sample_frames
from lapproof.offline_verify.testing.sampling.laps import Course, drive_once, sample_laps
from lapproof.offline_verify.testing.sampling.logs import read_drives, sample_logs
from lapproof.offline_verify.testing.sampling.networks import Distribution, open_network, sample_network
from lapproof.offline_verify.testing.sampling.sets import Ball, WinningClass
from lapproof.vehicle.model.folder import save_model
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.recordings import open_recording


@pytest.mark.parametrize("batch", ["batch", 1])
@pytest.mark.parametrize("last", ["Relu", "Softplus", "mixes rows"])
def test_batches_give_what_single_runs_do(tmp_path, batch, last):
    b, random = Builder([batch, 3]), np.random.default_rng(0)
    hidden = b("MatMul", "x", random.normal(size=(3, 4)))
    content = b.model(b("Sub", hidden, b("ReduceMax", hidden)) if last == "mixes rows" else b(last, hidden))
    (tmp_path / "n.onnx").write_bytes(content)
    x = random.normal(size=(20, 3))
    assert open_network(tmp_path / "n.onnx").run(x) == pytest.approx(run_onnx(content, x), abs=1e-5)


@pytest.mark.parametrize(("kind", "quartile"), [("normal", 3.023), ("uniform", 2.5), ("cauchy", 4)])
def test_distributions_have_their_quartiles(kind, quartile):
    drawn = Distribution(kind, np.array([1.0]), np.array([3.0])).draw(np.random.default_rng(0), 50_000, 2)
    assert np.quantile(drawn, 0.75) == pytest.approx(quartile, abs=0.08)


def test_frames_are_drawn_evenly_and_compared_with_their_own_clean_run(tmp_path):
    halves = grey(100)
    halves[:, 16:] = 150
    for number, image in enumerate([grey(), grey(), grey(), halves]):
        cv2.imwrite(str(tmp_path / f"{number}.png"), image)
    dim, random = Disturbance((0.5, 0.5)), np.random.default_rng(0)
    shifts = draw_shifts(Pilot(tiny_model()), open_recording(tmp_path), dim, 600, random)
    moved = np.abs(shifts.pixels) > 0.01
    assert shifts.pixels[moved] == pytest.approx(-224 * 25 / 255, abs=0.01)
    assert (moved.mean(), shifts.flagged_share) == (pytest.approx(0.25, abs=0.06), 1)


def test_in_the_dark_the_car_leaves_its_lane_unless_the_monitor_stops_it():
    pilot, dark = Pilot.load(SHIPPED_MODEL), Disturbance((0, 0))

    def run(response, disturbance):
        return drive_once(pilot, Course(laps=0.5, response=response), disturbance, np.random.default_rng(1))

    daylight, unwatched, watched = run("slow", Disturbance()), run("log", dark), run("stop", dark)
    assert 0.01 < daylight.worst_m < 0.2
    assert (daylight.stopped, unwatched.stopped, watched.stopped) == (False, False, True)
    assert watched.worst_m < 0.2 < unwatched.worst_m == math.inf
    assert run("slow", Disturbance()) == daylight


def test_logs_give_their_share_inside_and_count_once(tmp_path):
    write_log(tmp_path / "a", 10, features={3: [2] * 4, 4: [np.nan] * 4}, early={5: [2, 2]}, complete=False)
    (drive,) = read_drives([tmp_path / "a"])
    assert (drive.frames, drive.share_inside, drive.complete) == (10, 0.8, False)
    with pytest.raises(InputError, match="same drive"):
        read_drives([tmp_path / "a", tmp_path / "a"])


def test_a_network_is_sampled_from_python(tmp_path):
    b = Builder(["batch", 2])
    (tmp_path / "n.onnx").write_bytes(b.model(b("Identity", "x")))
    inputs = Distribution("uniform", [0.5, 0], 1)
    result = sample_network(str(tmp_path / "n.onnx"), inputs, WinningClass(0), samples=20_000, delta=0.3)
    low, high = result.probability
    assert (result.verdict, result.set, low < 0.75 < high < low + 0.02) == (
        "satisfied",
        "of class 0 among 2",
        True,
    )
    with pytest.raises(InputError, match="3 dimensions"):
        sample_network(tmp_path / "n.onnx", inputs, Ball([0, 0, 0], 1))


def test_frames_are_sampled_from_python(tmp_path, capfd):
    halves = grey(100)
    halves[:, 16:] = 150
    cv2.imwrite(str(tmp_path / "0.png"), halves)
    save_model(tiny_model(), tmp_path / "m")
    result = sample_frames(
        tmp_path / "m", tmp_path, Ball(0, 20), brightness=(0.5, 0.5), warmth=0, noise=0, delta=0.1
    )
    assert (result.verdict, result.samples, result.flagged_share) == ("not_satisfied", 66, 1)
    assert result.theta == pytest.approx(224 * 25 / 255 - 20, abs=0.01)
    assert capfd.readouterr() == ("", "")


def test_laps_are_sampled_from_python():
    result = sample_laps(
        SHIPPED_MODEL, Ball(0, 0.3), laps=0.2, brightness=(0, 0), response="stop", delta=0.5, beta=0.3
    )
    assert (result.verdict, result.flagged_runs, result.stopped_runs, result.lost_runs) == (
        "satisfied",
        2,
        2,
        0,
    )
    assert "flagged_share" not in result.facts


def test_logs_are_sampled_from_python(tmp_path):
    write_log(tmp_path / "a", 10, features={3: [2] * 4})
    result = sample_logs(str(tmp_path / "a"))
    assert (result.verdict, result.method, result.inside) == ("inconclusive", "hoeffding", None)
    assert result.facts["logs"] == [
        {"log": str(tmp_path / "a"), "frames": 10, "share_inside": 0.9, "complete": True}
    ]
    with pytest.raises(InputError, match="no logs"):
        sample_logs([])


@pytest.mark.parametrize(
    "keywords", [{"laps": 0}, {"track": -1}, {"response": "brake"}, {"seed": -1}, {"samples": 2.5}]
)
def test_a_python_callers_options_are_checked(keywords):
    with pytest.raises(InputError, match=f"--{next(iter(keywords))}: must be"):
        sample_laps(SHIPPED_MODEL, Ball(0, 1), **keywords)


def test_an_unknown_distribution_is_refused():
    with pytest.raises(InputError, match="no distribution 'gamma'"):
        Distribution("gamma", 0, 1)
