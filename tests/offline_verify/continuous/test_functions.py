"""The commands on a model, called from Python. The tiny head's v runs from 0.1 to 0.9."""

from dataclasses import dataclass, field
from pathlib import Path

import pytest
from tiny_drives import log_of, proved_model
from tiny_model import FEATURES, spotted, tiny_model

from lapproof import InputError, audit_model, check_network, verify_model
from lapproof.offline_verify.continuous.export import export_model
from lapproof.offline_verify.continuous.history import model_history
from lapproof.offline_verify.continuous.prove_model import prove_and_save
from lapproof.offline_verify.continuous.results import ModelProof
from lapproof.offline_verify.continuous.robust import robust_model
from lapproof.serialise import INLINE, Serialisable


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return proved_model(Path("m1"))


def test_the_history_has_what_each_step_changed_and_cost(model):
    log_of(model, "day", 10, {5: spotted()})
    result = verify_model("m1", "day", out="m2")
    history = model_history("m2")
    _, last = history.steps
    assert (history.parent, history.proof_problem, last.digest) == (model.digest, None, history.digest)
    assert (last.logs, last.widened_neurons, last.proof.solve_s) == (["day"], 3, result.proof.solve_s)
    assert history.facts["history"][-1]["frames_taken_in"] == result.change.frames_taken_in == 1


def test_an_export_names_files_that_check_as_proved():
    export = export_model("m1", "x")
    assert (export.boxes, export.no_proof, export.facts["folder"]) == (1, None, "x")
    assert check_network(export.folder / export.network, export.folder / export.properties["in range"]).proved
    with pytest.raises(InputError, match="exported to a folder"):
        export_model("m1", "x.csv")


def test_the_fewest_pixels_are_the_hand_sum():
    moves = 224 * 0.01 * 0.4 * FEATURES / 24  # eps times each width times the sum of the weights' sizes
    found = robust_model("m1", eps=0.01, search="pixels")
    assert (found.proved, found.by_construction, found.coverage) == (True, False, 1)
    assert found.search.violated_at < moves < found.pixels < 1.02 * moves


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"eps": 0.1}, "a model takes"),
        ({"eps": 2, "pixels": 1}, "up to 1"),
        ({"eps": 0.1, "pixels": 1, "confidence": 0.5}, "a model takes"),
        ({"eps": 0.1, "pixels": -1}, "above 0"),
        ({"eps": 0.1, "confidence": 0}, "above 0"),
    ],
)
def test_robustness_refuses_bad_arguments(keywords, message):
    with pytest.raises(InputError, match=message):
        robust_model("m1", **keywords)


@pytest.mark.parametrize(("limit", "verdict"), [(0.95, "proved"), (0.8, "violated")])
def test_a_model_is_saved_with_any_verdict_and_its_proof_fits_in_another_result(limit, verdict):
    @dataclass(frozen=True)
    class Made(Serialisable):
        model: Path
        proof: ModelProof = field(metadata=INLINE)

    properties = f"[[property]]\nname = 'p'\nrequire = {{ at_most = {limit} }}\n"
    facts = Made(Path("m"), prove_and_save(tiny_model(properties=properties), Path("m"))).facts
    assert (facts["model"], facts["verdict"], facts["properties"][0]["verdict"]) == ("m", verdict, verdict)
    assert audit_model("m").verdict == verdict
