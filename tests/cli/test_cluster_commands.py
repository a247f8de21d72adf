"""The commands on a real scheduler and two workers, which cannot see the files that they are given."""

import csv
import gzip
import json
import signal
import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest
from brute_force import figure_2, hard_problem
from dask_cluster import DaskCluster, cluster, wait_until  # noqa: F401
from problem_files import write_network, write_problem, write_property
from tiny_drives import log_of, proved_model
from tiny_model import grey, spotted

from lapproof.offline_verify.continuous.demo import SHIPPED_MODEL
from lapproof.vehicle.model.folder import load_model


@pytest.fixture(scope="module")
def folder(cluster):  # noqa: F811
    folder = cluster.client_folder
    write_problem(folder, "hard", hard_problem(sizes=(8, 50, 50, 1), share=0.6))
    write_problem(folder, "endless", hard_problem(sizes=(100, 128, 128, 64, 1), share=0.6))
    return folder


@pytest.fixture
def remotely(cli, cluster, folder):  # noqa: F811
    def run(*words):
        before = sum(cluster.tasks_run().values())
        done = cli(*words, "--cluster", cluster.address, "--json", cwd=folder)
        wait_until(lambda: not cluster.busy())
        assert sum(cluster.tasks_run().values()) > before, done.stderr
        return done

    return run


def start(address, folder):
    words = ["check", "endless.onnx", "endless.vnnlib", "--cluster", address, "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "lapproof", *words], cwd=folder, **pipes)


def test_the_merged_proof_passes_the_auditor(cli, remotely, folder):
    files = "hard.onnx", "hard.vnnlib"
    assert remotely("check", *files, "--save-proof", "hard.proof").data["verdict"] == "proved"
    assert cli("audit", "hard.proof", *files, cwd=folder).returncode == 0


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_client_that_is_stopped_leaves_no_task(cluster, folder, stop):  # noqa: F811
    (folder / "endless.csv").write_text("endless.onnx,endless.vnnlib,600\n" * 5)
    words = [sys.executable, "-m", "lapproof", "check", "endless.csv", "--cluster", cluster.address]
    with subprocess.Popen(words, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: len(cluster.busy()) == 2)
        process.send_signal(stop)
        errors = process.communicate(timeout=60)[1]
    wait_until(lambda: not cluster.busy() and not any(cluster.client.processing().values()), 30)
    assert "Traceback" not in errors
    assert process.returncode == (130 if stop == signal.SIGINT else -9)


def test_a_scheduler_that_dies_gives_one_message(tmp_path, folder):
    with DaskCluster(tmp_path, 1) as own, start(own.address, folder) as process:
        wait_until(own.busy)
        own.scheduler.kill()
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, "no longer answers" in json.loads(output)["error"]) == (2, True)
    assert [line for line in errors.splitlines() if not line.startswith("Per cent")] == [
        f"lapproof: {json.loads(output)['error']}"
    ]


def test_a_suite_gives_each_instance_its_verdict_and_its_time_limit(cli, remotely, folder):
    network = write_network(folder / "=net.onnx", figure_2())
    (folder / "packed.onnx.gz").write_bytes(gzip.compress(network.read_bytes()))
    onnx.save(onnx.load(network), folder / "apart.onnx", save_as_external_data=True, size_threshold=0)
    for limit in (5, 7):
        write_property(folder / f"{limit}.vnnlib", [-1, -1], [1, 1], f"(assert (>= Y_0 {limit}))")
    (folder / "broken.vnnlib").write_text("(assert")
    rows = [
        "=net.onnx,7.vnnlib,60",
        "=net.onnx,5.vnnlib,60",
        "=net.onnx,broken.vnnlib",
        "packed.onnx,7.vnnlib",
    ]
    rows += ["apart.onnx,5.vnnlib,60", "endless.onnx,endless.vnnlib,0.3"]
    (folder / "instances.csv").write_text("\n".join(rows))
    expected = ["proved", "violated", "unknown", "proved", "violated", "unknown"]
    for done in (remotely("check", "instances.csv", "--out", "out"), cli("check", ".", "--json", cwd=folder)):
        assert (done.returncode, [each["verdict"] for each in done.data["instances"]]) == (2, expected)
        assert done.data["instances"][2]["error"].removeprefix("./").startswith("broken.vnnlib")
    results = [(folder / f"out/{number}.result").read_text().split()[0] for number in range(1, 7)]
    assert results == ["unsat", "sat", "unknown", "unsat", "sat", "timeout"]
    table = sorted(csv.reader((folder / "out/results.csv").read_text().splitlines()[1:]))
    assert ([row[3] for row in table], table[0][1]) == (expected, "'=net.onnx")
    assert cli("audit", "out/1.proof", "=net.onnx", "7.vnnlib", cwd=folder).returncode == 0


def test_seeded_samples_do_not_depend_on_where_they_are_drawn(cli, remotely, folder):
    proved_model(folder / "tiny")
    (folder / "images").mkdir()
    for number in range(6):
        cv2.imwrite(str(folder / f"images/{number}.png"), spotted() if number % 2 else grey(120 + number))
    runs = "--model", SHIPPED_MODEL, "--simulate", "--laps", 0.03, "--noise", 5, "--samples", 4
    for source in (runs, ("--model", "tiny", "--frames", "images", "--samples", 100)):
        words = "sample", *source, "--ball", 0, 1, "--seed", 3
        found = [cli(*words, "--workers", count, "--json", cwd=folder) for count in (1, 2)] + [
            remotely(*words)
        ]
        here, *others = (each.data | {"seconds": 0} for each in found)
        assert others == [here, here]
        assert len(set(here["distance_quantiles"])) >= 4


def test_logs_of_several_ancestors_give_one_model_in_any_order_and_anywhere(cli, remotely, folder):
    def lit(cell, level):
        image = grey()
        image[:8, 8 * cell : 8 * cell + 8] = level
        return {3: image}

    first = proved_model(folder / "m1")
    log_of(first, folder / "a", 8, lit(0, 220))
    assert cli("verify", "m1", "--logs", "a", "--out", "m2", cwd=folder).returncode == 0
    log_of(first, folder / "b", 8, lit(1, 240))
    log_of(load_model(folder / "m2"), folder / "c", 8, lit(0, 255))
    log_of(first, folder / "d", 8, {3: grey(250)})
    here = cli("verify", "m2", "--logs", *"abcd", "--out", "here", "--workers", 1, "--json", cwd=folder)
    there = remotely("verify", "m2", "--logs", *"dcba", "--out", "there")
    assert [each["log"] for each in there.data["held_back"]] == ["d"]
    assert (
        there.data["widening_frames"]
        == here.data["widening_frames"]
        == {"a": [], "b": [3], "c": [3], "d": []}
    )
    assert load_model(folder / "here").digest == load_model(folder / "there").digest
    assert load_model(folder / "there").bounds.flatten.upper[:3] == pytest.approx(
        [1, 240 / 255, 0.7], abs=0.01
    )
    shares = [
        each["share_inside"] for each in remotely("sample", "--logs", *"ab", "--model", "m2").data["logs"]
    ]
    assert np.array_equal(shares, [1, 7 / 8])
