import os
from dataclasses import replace

from lapproof.monitor.bounds import Bounds
from lapproof.monitor.log.summary import summarise
from lapproof.offline_verify.continuous.demo import SHIPPED_MODEL, run_demo
from lapproof.offline_verify.continuous.history import model_history
from lapproof.vehicle.model.folder import load_model
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.replay import drive_simulation
from lapproof.vehicle.simulator import Conditions, Simulation


def test_the_demo_flags_dusk_takes_it_in_and_proves_again_without_torch(cli, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    (tmp_path / "lapproof-demo").mkdir()
    done = cli("demo", cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path)})
    out = tmp_path / "lapproof-demo-2"
    assert done.returncode == 0
    assert not list((tmp_path / "lapproof-demo").iterdir())
    daylight, dusk, again = (summarise(out / name) for name in ("daylight", "dusk", "dusk-again"))
    assert daylight.flagged == again.flagged == []
    assert dusk.flagged == list(range(100, dusk.frames))
    assert dusk.outside_domain > 0
    old, new = load_model(out / "m1"), load_model(out / "m2")
    assert old.proof_problem() is new.proof_problem() is None
    assert new.parent == old.digest
    assert (new.bounds.flatten.width > old.bounds.flatten.width).any()
    assert dusk.incidents[0].id in (out / "report.html").read_text()
    assert (done.stdout.count("2.0 laps"), done.stdout.count("1.0 laps")) == (1, 3)
    assert "m short of it: something in the lane" in done.stdout
    assert f"{len(dusk.flagged)} of {dusk.frames} frames flagged" in done.stdout


def test_from_python_it_is_silent_and_returns_each_step(tmp_path, capfd):
    demo = run_demo(str(tmp_path / "d"))
    assert capfd.readouterr() == ("", "")
    assert (demo.proved, demo.first_proof.proved, demo.report.is_file()) == (True, True, True)
    assert (demo.daylight.flagged_frames, demo.dusk.incidents[0].first, demo.dusk_again.flagged_frames) == (
        0,
        100,
        0,
    )
    assert demo.facts["second_proof"]["verdict"] == "proved"
    assert demo.new_light.flagged_frames > 0
    assert demo.daylight.stops == demo.new_light.stops == demo.dusk_again.stops == []
    (stop,) = summarise(demo.out / "obstacle").stops
    assert demo.facts["stops"] == [{"frame": stop.frame, "cause": stop.cause}]
    assert 0 < demo.obstacle_gap_m < 1
    (accepted,) = model_history(demo.out / "m2").history[-1]["accepted"]
    assert (accepted["id"], accepted["log"]) == (demo.dusk.incidents[0].id, "dusk")


def test_the_shipped_model_is_small_and_brings_no_proof():
    assert sum(file.stat().st_size for file in SHIPPED_MODEL.iterdir()) < 1_000_000
    assert load_model(SHIPPED_MODEL).proof is None


def test_a_folder_that_exists_is_refused(cli, tmp_path):
    done = cli("demo", "--out", tmp_path)
    assert done.returncode == 2
    assert "already exists" in done.stderr


def test_a_car_whose_monitor_misses_the_obstacle_ends_with_a_fault(tmp_path):
    model = load_model(SHIPPED_MODEL)
    blind = replace(model, bounds=Bounds.of([model.bounds.flatten_boxes]))
    simulation = Simulation(schedule={0.0: Conditions(obstacle=1)})
    summary = drive_simulation(Pilot(blind), simulation, tmp_path / "log")
    assert [(stop.frame, stop.cause) for stop in summary.stops] == [
        (summary.frames - 1, "the simulated car hit the obstacle")
    ]
    assert simulation.obstacle_gap_m <= 0
