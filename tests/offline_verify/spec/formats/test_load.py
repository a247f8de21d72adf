import csv
import gzip
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from onnx_graphs import Builder, probe_head

from lapproof.errors import InputError
from lapproof.offline_verify.spec.formats import reading
from lapproof.offline_verify.spec.formats.load import load_network, load_problem
from lapproof.offline_verify.spec.formats.rerun import OnnxRun, compare_with_original
from lapproof.offline_verify.spec.network import Network

PROPERTY = """; (assert (<= Y_0 -9)) in a comment, 10 °
(declare-const X_0 Real)
(declare-const Y_0 Real) ; the output
(assert (<= 0 X_0 1))
(assert (>= Y_0 5))
"""


@pytest.fixture
def files(tmp_path):
    b = Builder(["batch", 1])
    (tmp_path / "n.onnx").write_bytes(b.model(b("Relu", b("Gemm", "x", [[2.0]], [1.0]))))
    (tmp_path / "p.vnnlib").write_text(PROPERTY, encoding="utf-8")
    return tmp_path / "n.onnx", tmp_path / "p.vnnlib"


def assert_is_the_example(problem):
    (region,) = problem.regions
    assert (region.lower, region.upper, region.cases[0].limits.tolist()) == (0, 1, [-5])
    assert problem.network(np.array([0.5])) == problem.rerun(np.array([0.5])) == [2]


def packed(path):
    target = path.with_name(path.name + ".gz")
    target.write_bytes(gzip.compress(path.read_bytes()))
    return target


def test_gzipped_files_are_read(files):
    assert_is_the_example(load_problem(*map(packed, files)))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("cp1252", "\r")])
def test_a_property_as_other_systems_save_it(files, encoding, newline):
    files[1].write_bytes(PROPERTY.replace("\n", newline).encode(encoding))
    assert_is_the_example(load_problem(*files))


def test_a_problem_can_be_sent_to_a_worker_process(files):
    assert_is_the_example(pickle.loads(pickle.dumps(load_problem(*files))))


def test_reading_imports_neither_onnx_nor_torch(files):
    code = (
        "import sys; from lapproof.offline_verify.spec.formats.load import *; load_problem(*sys.argv[1:])\n"
    )
    code += "print({'onnx', 'torch', 'onnxruntime'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code, *files], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("{'onnxruntime'}\n", "")


def test_unreadable_files_are_refused(files, monkeypatch):
    network, prop = files
    with pytest.raises(InputError, match="not an ONNX file"):
        load_problem(prop, prop)
    cut = packed(prop)
    monkeypatch.setattr(reading, "MAX_TEXT_BYTES", 100)
    with pytest.raises(InputError, match="larger than"):
        load_problem(network, cut)
    monkeypatch.undo()
    cut.write_bytes(cut.read_bytes()[:-4])
    with pytest.raises(InputError, match="cut short"):
        load_problem(network, cut)
    prop.write_text(PROPERTY, encoding="utf-16")
    with pytest.raises(InputError, match="UTF-16"):
        load_problem(network, prop)
    network.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="Git LFS"):
        load_network(network)


def test_a_file_that_onnxruntime_cannot_run_is_refused(files, capfd):
    b = Builder([1, 1], opset=999)
    files[0].write_bytes(b.model(b("Relu", "x")))
    with pytest.raises(InputError, match="onnxruntime cannot run it"):
        load_problem(*files)
    assert capfd.readouterr() == ("", "")


def test_a_misread_network_is_caught(tmp_path):
    (tmp_path / "head.onnx").write_bytes(probe_head().model("raw"))
    network, rerun = load_network(tmp_path / "head.onnx")
    compare_with_original(network, rerun, "head.onnx")
    for number, layer in enumerate(network.layers):
        layers = list(network.layers)
        layers[number] = replace(layer, bias=layer.bias + 0.02)
        with pytest.raises(InputError, match=r"head\.onnx: the network as read differs"):
            compare_with_original(Network(tuple(layers)), rerun, "head.onnx")


def test_loading_a_problem_compares_inside_its_box(files, monkeypatch):
    def wrong_in_the_box(_, x):
        return np.maximum(2 * x + 1, 0) + ((x > 100) & (x < 101))

    monkeypatch.setattr(OnnxRun, "__call__", wrong_in_the_box)
    assert_is_the_example(load_problem(*files))
    files[1].write_text(PROPERTY.replace("0 X_0 1", "100 X_0 101"), encoding="utf-8")
    with pytest.raises(InputError, match="differs"):
        load_problem(*files)


def test_rounding_near_1e8_is_not_taken_for_a_misreading(files):
    b = Builder([1, 1])
    files[0].write_bytes(b.model(b("Relu", b("Sub", b("Relu", b("Add", "x", 1e8)), 1e8))))
    problem = load_problem(*files)
    assert (problem.network(np.array([0.5])), problem.rerun(np.array([0.5]))) == (0.5, 0)


def test_public_benchmarks_load_and_match_their_files(real_data):
    for listing in sorted(real_data.glob("verify/*/instances.csv")):
        for network, prop, _ in list(csv.reader(listing.read_text().splitlines()))[::4]:
            problem = load_problem(listing.parent / network, listing.parent / prop)
            x = problem.regions[-1].upper
            np.testing.assert_allclose(problem.network(x), problem.rerun(x), atol=1e-3)
    for path in [*real_data.glob("verify/nnet/*"), real_data / "models/KJ_TinyTaxiNet.onnx"]:
        network, rerun = load_network(path)
        x = np.full(network.inputs, 0.5)
        np.testing.assert_allclose(network(x), rerun(x), atol=1e-3)


def test_a_property_given_before_the_network_is_named():
    with pytest.raises(InputError, match=r"prop\.vnnlib: is named like a property"):
        load_problem("prop.vnnlib", "net.onnx")
