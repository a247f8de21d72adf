import dataclasses
import math

import numpy as np
import pytest
from onnx_graphs import Builder, run_onnx

from lapproof.offline_verify.continuous.demo import SHIPPED_MODEL
from lapproof.offline_verify.spec.formats.nnet import parse_nnet
from lapproof.vehicle.model.folder import load_model, save_model
from lapproof.vehicle.model.model import Examples

BOX = ("--lower", "-1,-0.1", "--upper", "1,0.1")


@pytest.fixture
def line(tmp_path):
    b = Builder([1, 2])
    (tmp_path / "n.onnx").write_bytes(b.model(b("MatMul", "x", np.array([[2.0, -2], [0, 0]]))))
    return tmp_path / "n.onnx"


@pytest.mark.parametrize(
    ("eps", "confidence", "expected"),
    [(1, 0.5, (10, "violated", False)), (0.001, 0.9, (0, "proved", True)), (0.1, 0.6, (0, "proved", False))],
)
def test_compas(cli, real_data, eps, confidence, expected):
    path = real_data / "verify/nnet/frozenCompasModel.nnet"
    box = ("--no-normalise", "--lower", "0,0,0,0,1,0", "--upper", "1,8,1,6,4,2")
    done = cli("robust", path, *box, "--eps", eps, "--confidence", confidence, "--json")
    assert (done.returncode, done.data["verdict"], done.data["vacuous"]) == expected
    if done.returncode:
        y, other = map(parse_nnet(path.read_text()).without_header(), np.array(done.data["witness"]))
        assert y.argmax() != other.argmax()
        assert np.exp(y).max() / np.exp(y).sum() > confidence


def test_a_witness_holds_on_the_onnx_file(cli, line):
    pair = np.array(cli("robust", line, *BOX, "--eps", 0.35, "--confidence", 0.8, "--json").data["witness"])
    y, other = run_onnx(line.read_bytes(), pair)
    assert np.all((np.abs(pair[0] - pair[1]) <= 0.35) & (np.abs(pair) <= [1, 0.1]))
    assert y.argmax() != other.argmax()
    assert np.exp(y).max() / np.exp(y).sum() > 0.8


def test_search_and_fairness(cli, line):
    found = cli("robust", line, *BOX, "--confidence", 0.8, "--search", "eps", "--json").data["search"]
    assert found["proved_at"] < math.log(4) / 4 < found["violated_at"]
    assert [cli("robust", line, *BOX, "--sensitive", i, "--confidence", 0.6).returncode for i in (0, 1)] == [
        10,
        0,
    ]


def test_a_model_is_shown_beside_its_frames(cli):
    done = cli("robust", SHIPPED_MODEL, "--eps", 0.001, "--confidence", 0.8, "--json")
    assert (done.returncode, done.data["vacuous"], done.data["arithmetic"]) == (0, False, "float32")
    assert 0.02 < done.data["coverage"] < 1
    assert "does not drive the car" in " ".join(done.data["findings"])
    done = cli("robust", SHIPPED_MODEL, "--eps", 0.05, "--pixels", 10)
    assert done.returncode == 10
    assert "from one held-out frame to the next" in done.stdout


@pytest.mark.parametrize(
    ("asked", "verdict", "cause"),
    [
        ({"eps": 0.01, "pixels": 300}, "unknown", "true by construction"),
        ({"eps": 0.001, "pixels": 30}, "proved", ""),
        ({"eps": 0.05, "pixels": 10}, "violated", ""),
        ({"eps": 0.001, "pixels": 30, "shift": 100}, "unknown", "vacuous"),
        ({"eps": 0.001, "confidence": 0.8, "shift": 100}, "unknown", "vacuous"),
    ],
)
def test_a_model_gets_the_verdict_that_verify_gives(cli, tmp_path, asked, verdict, cause):
    model, asked = load_model(SHIPPED_MODEL), dict(asked)
    held_out = Examples(model.held_out.features + asked.pop("shift", 0), model.held_out.labels)
    listed = "[[robust]]\nname = 'r'\n" + "".join(f"{key} = {value}\n" for key, value in asked.items())
    save_model(dataclasses.replace(model, held_out=held_out, properties=listed), tmp_path / "m")
    done = cli("robust", tmp_path / "m", *(f"--{key}={value}" for key, value in asked.items()), "--json")
    assert (done.data["verdict"], done.returncode) == (verdict, cli("verify", tmp_path / "m").returncode)
    assert cause in (done.data["reason"] or "")


def test_a_search_that_only_the_clamp_settles_proves_no_value(cli):
    done = cli("robust", SHIPPED_MODEL, "--pixels", 300, "--search", "eps", "--json")
    assert (done.returncode, done.data["search"]["proved_at"]) == (11, None)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("--eps", 1, "--confidence", 0.5), "--lower"),
        ((*BOX, "--eps", 1, "--confidence", 1), "below 1"),
        ((*BOX, "--sensitive", 2, "--confidence", 0.5), "no input 2"),
        (("--lower", "0,0,0", "--upper", 1, "--eps", 1, "--confidence", 0.5), "2 inputs"),
        (("--lower", 2, "--upper", 1, "--eps", 1, "--confidence", 0.5), "lower <= upper"),
    ],
)
def test_bad_input_is_explained(cli, line, words, cause):
    done = cli("robust", line, *words)
    assert done.returncode == 2
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("eps", "confidence", "expected"),
    [(0.1, 0.9, (0, None)), (1.5, 0.6, (10, None)), (1.5, 0.999, (0, True))],
)
def test_saved_evidence_passes_the_auditor_for_its_own_network_only(cli, line, eps, confidence, expected):
    proof = line.with_name("p")
    asked = cli(
        "robust", line, *BOX, "--eps", eps, "--confidence", confidence, "--save-proof", proof, "--json"
    )
    done = cli("audit", proof, line, "--json")
    assert (done.returncode, done.data["vacuous"]) == expected
    assert (done.data["statement"], done.data["asked"]["upper"]) == (asked.data["statement"], [1, 0.1])
    b, gain = Builder([1, 2]), 0.001 if done.returncode else 200.0
    line.write_bytes(b.model(b("MatMul", "x", np.array([[gain, -gain], [0, 0]]))))
    assert cli("audit", proof, line).returncode == 11
