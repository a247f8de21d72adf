import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
from browser import PHONE, chromium, visit
from dask_cluster import cluster, wait_until  # noqa: F401
from explored import files, run, save_laps, stored
from tiny_drives import SCRIPT

from lapproof.cli.main import main
from lapproof.offline_verify.continuous.demo import SHIPPED_MODEL

WORK = ["--count", 16, "--batch", 2, "--steps", 4, "--json"]


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("desk")
    shutil.copytree(SHIPPED_MODEL, folder / "m1")
    run([folder / "m1"], save_laps(folder / "laps"), folder / "found", count=16, batch=2, steps=4)
    return folder


def same_findings(one, other):
    pictures = [
        {name: data for name, data in files(each).items() if name.endswith(".png")} for each in (one, other)
    ]
    keys = ("seeds", "coverage_before", "coverage_after")
    return pictures[0] == pictures[1] and all(stored(one)[key] == stored(other)[key] for key in keys)


def test_two_processes_find_what_one_finds_and_coverage_agrees(cli, desk, tmp_path):
    done = cli("explore", "m1", "--seeds", "laps", "--out", tmp_path / "out", "--workers", 2, *WORK, cwd=desk)
    assert (done.returncode, done.data["seeds"], done.data["stopped_by"]) == (0, 16, "count")
    assert done.data["found"] == len(list(tmp_path.glob("out/failures/*.png"))) > 0
    assert same_findings(desk / "found", tmp_path / "out")
    covered = cli("coverage", "m1", *tmp_path.glob("out/*/"), "--json", cwd=desk).data
    assert 0 < covered["coverage"] == done.data["coverage_after"] < 1


def test_a_cluster_that_sees_no_file_finds_the_same(cli, desk, cluster):  # noqa: F811
    for name in ("m1", "laps"):
        shutil.copytree(desk / name, cluster.client_folder / name)
    words = ["m1", "--seeds", "laps", "--out", "out", "--cluster", cluster.address, *WORK]
    assert cli("explore", *words, cwd=cluster.client_folder).returncode == 0
    assert same_findings(desk / "found", cluster.client_folder / "out")
    assert sum(cluster.tasks_run().values()) >= 8


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_what_it_found(stop, desk, tmp_path):
    words = [
        "explore",
        "m1",
        "--seeds",
        "laps",
        "--out",
        tmp_path / "out",
        "--worst",
        "--batch",
        "1",
        "--json",
    ]
    command = [
        sys.executable,
        "-m",
        "lapproof",
        *words,
        "--steps",
        "20",
        "--seconds",
        "500",
        "--workers",
        "2",
    ]
    with subprocess.Popen(
        command, cwd=desk, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
    ) as process:
        wait_until(lambda: len(list(tmp_path.glob(".out*/failures/*"))) > 1)
        os.killpg(process.pid, stop)
        printed, said = process.communicate(timeout=60)
    data = json.loads(printed)
    assert (process.returncode, data["stopped_by"], b"Traceback" in said) == (0, "interrupt", False)
    assert data["found"] == len(list(tmp_path.glob("out/failures/*"))) > 0


def test_the_clock_ends_a_search_that_would_take_hours(cli, desk, tmp_path):
    words = ["--constraints", "rectangle", "--worst", "--steps", 10_000, "--seconds", 2, "--workers", 1]
    done = cli("explore", "m1", "--seeds", "laps", "--out", tmp_path / "out", *words, cwd=desk)
    assert (done.returncode, stored(tmp_path / "out")["seeds"]) == (0, [])
    assert "Give more --seconds" in done.stdout


def test_without_torch_coverage_runs_and_explore_names_the_extra(desk):
    def without_torch(*words):
        script = (
            "import sys; sys.modules['torch'] = None; from lapproof.cli.main import main; sys.exit(main())"
        )
        return subprocess.run(
            [sys.executable, "-c", script, *words], cwd=desk, capture_output=True, text=True
        )

    assert "on at least one of 40 inputs" in without_torch("coverage", "m1", "laps", "--workers", "1").stdout
    refused = without_torch("explore", "m1", "--seeds", "laps", "--out", "never")
    assert (refused.returncode, "needs torch, which is not installed" in refused.stderr) == (2, True)


def test_the_gallery_shows_the_worst_first_with_each_waypoint_in_place(desk, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(desk / "m1", "m1")
    found = shutil.copytree(desk / "found", tmp_path / "found")
    (found / "explore.json").write_text(json.dumps(stored(found) | {"source": SCRIPT}))
    assert main(["report", "found", "--model", "m1", "--out", "r.html", "--json"]) == 0
    command = json.loads(capsys.readouterr().out)["command"]
    failures = [(made, s["answers"]) for s in stored(found)["seeds"] for made in s["failures"]]
    worst, before = max(failures, key=lambda each: (each[0]["silent"], each[0]["moved"]))
    with chromium() as browser, visit(browser, (tmp_path / "r.html").as_uri(), PHONE) as page:
        assert SCRIPT in page.inner_text("#explore")
        assert page.locator("nav a").all_inner_texts() == ["Generated failures", "Domain", "Properties"]
        card = page.locator(".exhibit").first
        assert card.locator(".pill").inner_text() == f"{worst['moved']:g} px"
        for still, answers in zip(card.locator(".still").all(), (before, worst["answers"]), strict=True):
            picture, ring = still.locator("img").bounding_box(), still.locator(".waypoint").bounding_box()
            place = (ring["x"] + ring["width"] / 2 - picture["x"]) / picture["width"]
            assert place == pytest.approx(answers[0]["value"], abs=0.01)
        assert card.inner_text().endswith("monitor quiet") == worst["silent"]
    assert main(shlex.split(command)[1:]) == 0
    assert "failures of 'explore'" in capsys.readouterr().out


def test_a_report_takes_logs_beside_an_exploration_and_offers_only_the_harmless(desk, tmp_path, capsys):
    for name in ("failures", "harmless"):
        assert (
            main(["replay", str(desk / "m1"), str(desk / "found" / name), "--out", str(tmp_path / name)]) == 0
        )
    result = {"command": "robust", "question": "", "findings": [], "verdict": "proved", "vacuous": False}
    (tmp_path / "robust.json").write_text(json.dumps(result))
    words = [tmp_path / "failures", desk / "found", tmp_path / "harmless", "--model", desk / "m1"]
    words += ["--results", tmp_path / "robust.json", "--out", tmp_path / "r.html", "--json"]
    capsys.readouterr()
    assert main(["report", *map(str, words)]) == 0
    data, page = json.loads(capsys.readouterr().out), (tmp_path / "r.html").read_text()
    assert (data["incidents"], len(data["held_back"]), page.count('class="accept"')) == (2, 1, 1)
    assert all(
        f'href="#{name}"' in page and f'id="{name}"' in page for name in ("drives", "explore", "robust")
    )
