"""`check` on an export against `verify` on its model, and both against answers worked out by hand."""

import dataclasses
import json
from collections import Counter

import numpy as np
import pytest
from onnx import helper
from onnx_graphs import run_onnx
from tiny_model import FEATURES, floats, serialised, tiny_model

from lapproof.cli.main import main
from lapproof.monitor.bounds import Bounds
from lapproof.monitor.box import Box
from lapproof.offline_verify.continuous.demo import SHIPPED_MODEL
from lapproof.offline_verify.continuous.pair_export import CONFIDENCE_GAP, export_question
from lapproof.offline_verify.spec.formats.vnnlib import read_vnnlib
from lapproof.offline_verify.spec.robustness import Question, SameClass
from lapproof.offline_verify.spec.turn_head import TurnHead
from lapproof.vehicle.model.folder import load_model, save_model
from lapproof.vehicle.model.model import Examples

INPUTS = 3
CODES = {"proved": 0, "violated": 10, "unknown": 11}


@pytest.fixture
def lapproof(capsys):
    def run(*words):
        code = main([*map(str, words), "--json"])
        data = json.loads(capsys.readouterr().out)
        assert code == (2 if "error" in data else CODES[data.get("verdict", "proved")])
        return data

    return run


@pytest.fixture
def both_ways(lapproof, tmp_path):
    """What `verify`, `export` and `check` say. Each instance has its property's verdict."""

    def run(model):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        save_model(model, folder / "m")
        verified = lapproof("verify", folder / "m", "--workers", 1, "--no-headroom")
        exported = lapproof("export", folder / "m", "--out", folder / "x")
        checked = lapproof("check", folder / "x", "--workers", 1)
        owed = [each["verdict"] for each in verified["properties"] if not each["by_construction"]]
        assert [each["verdict"] for each in checked["instances"]] == owed
        assert checked["verdict"] == verified["verdict"]
        return verified, exported, checked

    return run


def random_head(random, bend, last):
    def weights(*shape):
        return np.float32(random.normal(size=shape) / 2)

    nodes = [
        helper.make_node("Gemm", ["features", "w1", "b1"], ["z"]),
        helper.make_node(bend, ["z"], ["h"]),
        helper.make_node("Gemm", ["h", "w2", "b2"], ["residual"]),
        helper.make_node("Gemm", ["features", "wp", "bp"], ["probe"]),
        helper.make_node("Add", ["probe", "residual"], ["raw"]),
        helper.make_node(last, ["raw", "low", "high"] if last == "Clip" else ["raw"], ["v"]),
    ]
    constants = {"w1": weights(INPUTS, 3), "b1": weights(3), "w2": weights(3, 1), "b2": np.float32([0])}
    constants |= {"wp": weights(INPUTS, 1), "bp": np.float32([0.5])}
    constants |= {"low": np.array(0, np.float32), "high": np.array(1, np.float32)}
    outputs = [floats(name, ["batch", 1]) for name in ("v", "probe")]
    return serialised(nodes, [floats("features", ["batch", INPUTS])], outputs, **constants)


def random_model(seed):
    """Up to four small boxes, and limits near what the head gives in one of them."""
    random = np.random.default_rng(seed)
    kinds = [("Relu", "Clip"), ("Relu", "Identity"), ("LeakyRelu", "Clip"), ("Relu", "Sigmoid")]
    head = random_head(random, *kinds[seed % len(kinds)])
    centres = random.uniform(-0.5, 0.5, (random.integers(1, 5), INPUTS))
    boxes = [Box(centre - 0.1, centre + 0.1) for centre in centres]
    points = np.float32(centres[np.arange(60) % len(centres)] + random.uniform(-0.09, 0.09, (60, INPUTS)))
    v, probe = run_onnx(head, points).T
    tables = [
        f"[[property]]\nrequire = {{ at_most = {v[0] + random.uniform(0, 0.5):.3f} }}",
        f"[[property]]\nrequire = {{ above = {v.min() - random.uniform(0, 0.2):.3f}, below = 9 }}",
        f"[[property]]\nwhen = {{ output = 'probe', at_least = {np.median(probe):.3f} }}\n"
        f"require = {{ at_least = {np.median(v) - random.uniform(0, 0.4):.3f} }}",
        "[[property]]\nwhen = { output = 'probe', above = 50 }\nrequire = { below = 0.5 }",
        f"[[robust]]\neps = 0.05\npixels = {random.choice([2, 30, 300])}",
        f"[[robust]]\neps = {random.choice([0.01, 0.9])}\nconfidence = 0.6",
    ]
    chosen = sorted(random.choice(len(tables), random.integers(1, 4), replace=False))
    examples = Examples(points, np.float32(points[:, 0]))
    return tiny_model(
        head=head,
        bounds=Bounds(boxes[0], None).with_domain(boxes),
        properties="".join(f"{tables[number]}\nname = 'p{number}'\n" for number in chosen),
        trained_on=examples,
        held_out=examples,
    )


def test_check_agrees_with_verify_over_random_boxes_and_properties(both_ways):
    seen = Counter()
    for seed in range(60):
        verified, exported, _ = both_ways(random_model(seed))
        seen[verified["verdict"], exported["boxes"] > 1] += 1
        seen.update((each["name"], each["verdict"]) for each in verified["properties"])
    assert all(seen[verdict, many] for verdict in CODES for many in (False, True)), seen
    assert all(seen[f"p{k}", verdict] for k in (0, 1, 2, 4, 5) for verdict in ("proved", "violated")), seen


@pytest.mark.parametrize("unsafe", [0, 1, 2])
def test_a_violation_in_any_one_box_is_found(both_ways, unsafe):
    boxes = [Box(np.full(FEATURES, low), np.full(FEATURES, low + 0.1)) for low in (0.1, 0.4, 0.7)]
    boxes[unsafe] = Box(boxes[unsafe].lower, boxes[unsafe].upper + 0.1)  # v reaches 0.7 there, and 0.6 else
    bounds = tiny_model().bounds.with_domain(boxes)
    _, exported, checked = both_ways(
        tiny_model(bounds=bounds, properties="[[property]]\nname = 'Not right!'\nrequire = { below = 0.65 }")
    )
    assert (exported["properties"], exported["boxes"]) == ({"Not right!": "property-1-not-right.vnnlib"}, 3)
    assert boxes[unsafe].holds(np.float32([checked["instances"][0]["witness"]])).all()


@pytest.mark.parametrize(("factor", "verdict"), [(1.01, "proved"), (0.99, "violated")])
def test_the_pixel_limit_of_a_linear_head_is_its_hand_sum(both_ways, factor, verdict):
    moves = 224 * 0.01 * 0.4 * FEATURES / 24  # eps times each width times the sum of the weights' sizes
    model = tiny_model(properties=f"[[robust]]\nname = 'r'\neps = 0.01\npixels = {moves * factor}")
    _, exported, checked = both_ways(model)
    files = {"network": "robust-1-r.onnx", "property": "robust-1-r.vnnlib", "approximation": None}
    assert (checked["verdict"], exported["robust"]) == (verdict, {"r": files})


def test_a_trained_head_is_within_reach(both_ways):
    model = load_model(SHIPPED_MODEL)
    more = "[[robust]]\nname = 'a'\neps = 0.001\npixels = 10\n"
    more += "[[robust]]\nname = 'b'\neps = 0.001\nconfidence = 0.8"
    _, exported, checked = both_ways(dataclasses.replace(model, properties=model.properties + more))
    assert (checked["verdict"], checked["counts"]["proved"]) == ("proved", 4)
    assert "no softmax" in exported["robust"]["b"]["approximation"]


@pytest.mark.parametrize("kind", [("Relu", "Identity"), ("LeakyRelu", "Identity"), ("Tanh", "Sigmoid")])
def test_the_two_copies_give_what_the_head_does_at_each_point(lapproof, tmp_path, kind):
    random = np.random.default_rng(1)
    head, box = random_head(random, *kind), Box(-np.ones(INPUTS), np.ones(INPUTS))
    properties = "[[robust]]\nname = 'r'\neps = 0.25\npixels = 9"
    model = dataclasses.replace(random_model(0), head=head, bounds=Bounds(box, None), properties=properties)
    save_model(model, tmp_path / "m")
    lapproof("export", tmp_path / "m", "--out", tmp_path / "x")
    a, s, t = random.uniform(-1, 0.5, (50, INPUTS)), *random.uniform(0, 0.5, (2, 50, INPUTS))
    outputs = run_onnx((tmp_path / "x/robust-1-r.onnx").read_bytes(), np.hstack([a, s, t]))
    assert outputs[:, :4] == pytest.approx(
        np.hstack([run_onnx(head, a + s), run_onnx(head, a + t)]), abs=1e-5
    )
    text = (tmp_path / "x/robust-1-r.vnnlib").read_text()
    (region,) = read_vnnlib(text, "r", 3 * INPUTS, outputs.shape[1])
    assert (region.lower.tolist(), region.upper) == ([-1] * 3 + [0] * 6, pytest.approx([0.5] * 9))
    assert "(+" not in text


@pytest.mark.parametrize("confidence", [0.4, 0.5, 0.8, 0.99])
def test_the_planes_hold_every_confident_point_and_little_more(confidence):
    logits = TurnHead(np.eye(3, dtype=np.float32), np.zeros(3, np.float32), np.zeros(2)).network
    found = export_question(Question(logits, *np.outer([-99, 99, 198], np.ones(3)), SameClass(confidence)))
    share = np.linspace(1e-4, 0.9999, 300)
    case = found.region.cases[0]  # class 0 wins at x, and class 1 overtakes it at x'
    for level, met in ((confidence + 1e-5, True), (confidence - CONFIDENCE_GAP, False)):
        x = np.log(np.column_stack([np.full(300, level), (1 - level) * share, (1 - level) * (1 - share)]))
        x = x[x.argmax(axis=1) == 0]
        y = run_onnx(found.onnx, np.hstack([x, 0 * x, 0 * x + [0, 50, 0]]))
        assert set(np.all(y @ case.outputs.T <= case.limits, axis=1)) == {met}


@pytest.mark.parametrize(
    "table",
    ["when = { above = 0.8 }\nrequire = { below = 1 }", "when = { above = 1 }\nrequire = { above = 0 }"],
)
def test_an_export_that_proves_nothing_says_so_and_does_not_check_as_proved(cli, tmp_path, table):
    save_model(tiny_model(properties=f"[[property]]\nname = 'a'\n{table}"), tmp_path / "m")
    assert "the model is NOT PROVED" in cli("export", tmp_path / "m", "--out", tmp_path / "x").stdout
    done = cli("check", tmp_path / "x" / "instances.csv")
    assert (done.returncode, "nothing has been proved" in done.stdout) == (11, True)


def test_nothing_is_written_if_a_property_cannot_be_exported(lapproof, tmp_path):
    properties = "[[property]]\nname = 'a'\nrequire = { below = 1 }\n"
    properties += "[[robust]]\nname = 'sure'\neps = 0.1\nconfidence = 0.9"
    save_model(tiny_model(properties=properties), tmp_path / "m")
    error = lapproof("export", tmp_path / "m", "--out", tmp_path / "x")["error"]
    assert ("'sure'" in error, "too few turns" in error, (tmp_path / "x").exists()) == (True, True, False)
