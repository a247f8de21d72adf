"""The cycle's commands on a head whose range can be worked out by hand.

v = 0.5 + the sum of 48 features, half of them negated, over 24. On [0.3, 0.7] it runs from 0.1 to 0.9.
"""

import dataclasses
import json

import cv2
import numpy as np
import pytest
from onnx import helper
from tiny_model import FEATURES, WEIGHTS, floats, grey, head, serialised, spotted, tiny_model

from lapproof.offline_verify.continuous.prove_model import prove_model
from lapproof.offline_verify.methods import METHODS, REUSE_METHODS
from lapproof.offline_verify.reuse import registry
from lapproof.offline_verify.spec.properties import output_range, turn_contracts
from lapproof.vehicle.model.folder import load_model, save_model
from lapproof.vehicle.model.model import Examples


def limit(at_most):
    return f'[[property]]\nname = "not far right"\nrequire = {{ at_most = {at_most} }}\n'


def saved(folder, properties, **changes):
    save_model(prove_model(tiny_model(properties=properties, **changes)).model, folder)
    return folder


@pytest.fixture(scope="module")
def log(cli, tmp_path_factory):
    """Frame 5 takes three features that push v right from 0.7 to 1, so that v can reach 0.9375."""
    folder = tmp_path_factory.mktemp("drive")
    (folder / "images").mkdir()
    for number in range(10):
        cv2.imwrite(str(folder / "images" / f"{number}.png"), spotted()[:, ::-1] if number == 5 else grey())
    cli("replay", saved(folder / "model", limit(1)), folder / "images", "--out", folder / "log")
    return folder / "log"


def test_an_enlargement_is_proved_from_the_stored_proof(cli, tmp_path, log):
    first, second = saved(tmp_path / "m1", limit(3)), tmp_path / "m2"
    done = cli("verify", first, "--logs", log, "--out", second, "--json")
    assert (done.returncode, done.data["widened_neurons"], done.data["properties"][0]["method"]) == (
        0,
        3,
        "containment",
    )
    assert load_model(second).parent == load_model(first).digest
    assert cli("audit", second).returncode == 0
    assert cli("replay", second, log, "--out", tmp_path / "again", "--json").data["flagged"] == []
    steps = cli("history", second, "--json").data["history"]
    assert [(step.get("widened_neurons"), step["proof"]["verdict"]) for step in steps] == [
        (None, "proved"),
        (3, "proved"),
    ]
    assert "3 neurons widened" in cli("history", second).stdout
    assert (
        cli("verify", first, "--logs", log, "--from-scratch", "--json").data["properties"][0]["method"]
        == "linear bounds"
    )


def test_an_unsafe_enlargement_names_its_frame_and_the_part_that_is_safe(cli, tmp_path, log):
    model, out = saved(tmp_path / "m1", limit(0.92)), tmp_path / "m2"
    done = cli("verify", model, "--logs", log, "--out", out, "--json")
    assert (done.returncode, out.exists()) == (10, False)
    assert 0.5 + WEIGHTS @ done.data["properties"][0]["witness"] > 0.92
    assert [each["frame"] for each in done.data["opened_by"]] == [5]
    assert 0.5 < done.data["provable_share"] < 0.02 / 0.0375
    assert "may match no image" in cli("verify", model, "--logs", log).stdout
    assert (
        cli("verify", model, "--logs", log, "--share", done.data["provable_share"], "--out", out).returncode
        == 0
    )


def test_a_tuned_head_gets_a_proved_bound_on_how_far_it_moved(cli, tmp_path):
    old, new = (
        saved(tmp_path / "old", limit(1)),
        saved(tmp_path / "new", limit(1), head=head(WEIGHTS * np.float32(1.1))),
    )
    done = cli("verify", new, "--previous", old, "--out", tmp_path / "out", "--json")
    assert done.data["properties"][0]["method"] == "replay"
    assert 0.04 * 224 <= done.data["difference"]["at_most_px"] < 0.042 * 224
    assert [each["verdict"] for each in cli("audit", tmp_path / "out", "--json").data["properties"]] == [
        "proved"
    ] * 2


def test_edited_properties_void_the_proof_and_a_forged_verdict_fails_the_audit(cli, tmp_path):
    model = saved(tmp_path / "m", limit(1))
    (model / "properties.toml").write_text(limit(0.8))
    assert load_model(model).proof_problem()
    assert cli("verify", model).returncode == 10
    manifest = json.loads((model / "model.json").read_text())
    manifest["proof"]["subject"] = load_model(model).subject_digest
    manifest["digest"] = load_model(model).digest
    (model / "model.json").write_text(json.dumps(manifest))
    assert cli("audit", model).returncode == 11


def test_an_export_gives_the_same_verdict_as_standard_files(cli, tmp_path):
    for at_most, code in ((0.91, 0), (0.89, 10)):
        out = tmp_path / f"export{code}"
        files = cli("export", saved(tmp_path / f"m{code}", limit(at_most)), "--out", out, "--json").data
        assert cli("check", out / "head.onnx", out / files["properties"]["not far right"]).returncode == code


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--accept-all"], "--logs"),
        (["--out", "."], "already exists"),
        (["--properties", "typo.toml"], "Did you mean 'at_most'"),
        (["--properties", "probe.toml"], "this head has none"),
        (["--previous", "other"], "another backbone"),
        (["--logs", "m"], "m"),
    ],
)
def test_bad_input_gets_one_message(cli, tmp_path, words, message):
    saved(tmp_path / "m", limit(1))
    saved(tmp_path / "other", limit(1), gain=2.0)
    (tmp_path / "typo.toml").write_text(limit(1).replace("at_most", "at_mots"))
    (tmp_path / "probe.toml").write_text(turn_contracts(0.3, 0.5, 0.7))
    done = cli("verify", "m", *words, cwd=tmp_path)
    assert done.returncode == 2
    assert message in done.stderr.splitlines()[-1]


def clamped(residual):
    """v = clip(probe + residual), where the probe is the plain tiny head's v."""
    nodes = [
        helper.make_node("Gemm", ["features", "weights", "bias"], ["probe"]),
        helper.make_node("Add", ["probe", "residual"], ["sum"]),
        helper.make_node("Clip", ["sum", "zero", "one"], ["v"]),
    ]
    ends = [floats("features", ["batch", FEATURES])], [floats(name, ["batch", 1]) for name in ("v", "probe")]
    numbers = {"bias": [0.5], "residual": [residual], "zero": 0, "one": 1}
    content = serialised(
        nodes, *ends, weights=WEIGHTS[:, None], **{k: np.array(v, np.float32) for k, v in numbers.items()}
    )
    features = 0.5 + np.float32([-0.15, 0, 0, 0.15])[:, None] * np.sign(
        WEIGHTS
    )  # probes of 0.2, 0.5, 0.5 and 0.8
    return tiny_model(head=content, held_out=Examples(features, np.float32([0.1, 0.5, 0.5, 0.4])))


def test_audit_gives_the_warning_on_turn_contracts_that_verify_gives(cli, tmp_path):
    for centre, count in ((0.5, 0), (0.55, 1)):
        old, new = tmp_path / f"old{count}", tmp_path / f"new{count}"
        save_model(dataclasses.replace(clamped(0.0), properties=turn_contracts(0.3, centre, 0.7)), old)
        warnings = cli("verify", old, "--out", new, "--json").data["warnings"]
        assert (len(warnings), cli("audit", new, "--json").data["warnings"]) == (count, warnings)
    done = cli("audit", new)
    assert (done.returncode, f"WARNING: {warnings[0]}" in done.stdout) == (0, True)


@pytest.mark.parametrize(("command", "methods"), [("verify", REUSE_METHODS), ("check", METHODS)])
def test_the_help_says_what_each_method_does(cli, command, methods):
    section = cli(command, "--help").stdout.partition("methods:\n")[2].partition("\n\n")[0]
    assert dict(line.split(None, 1) for line in section.splitlines()) == methods


def test_every_way_of_reuse_can_be_asked_for():
    assert set(REUSE_METHODS) == set(registry.METHODS)


def test_contracts_are_proved_or_violated_and_the_clamp_is_no_proof():
    def run(residual, properties):
        return prove_model(dataclasses.replace(clamped(residual), properties=properties)).facts

    good = run(0.19, turn_contracts(0.3, 0.5, 0.7))
    assert (good["verdict"], good["unclamped_bounds"]) == ("proved", pytest.approx((0.29, 1.09), abs=1e-3))
    facts = [(each["by_construction"], each["coverage"], each["labels_agree"]) for each in good["properties"]]
    assert facts == [(True, 1, None), (False, 0.25, 1), (False, 0.25, 0)]
    assert [each["verdict"] for each in run(0.21, turn_contracts(0.3, 0.5, 0.7))["properties"]] == [
        "proved",
        "violated",
        "proved",
    ]
    assert run(0.19, output_range())["verdict"] == "unknown"
    assert run(0.19, limit(0.999))["verdict"] == "violated"
    vacuous = run(0.19, turn_contracts(0.15, 0.5, 0.85))
    assert (vacuous["verdict"], [each["vacuous"] for each in vacuous["properties"]]) == (
        "unknown",
        [False, True, True],
    )
