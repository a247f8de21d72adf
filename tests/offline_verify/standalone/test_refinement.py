import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lapproof.offline_verify.audit.evidence import audit_record
from lapproof.offline_verify.solver.bab import Budget
from lapproof.offline_verify.spec.classifier import Classifier
from lapproof.offline_verify.spec.network import Network, dense
from lapproof.offline_verify.spec.proof_file import ProofRecord
from lapproof.offline_verify.spec.robustness import (
    FORMS,
    Cut,
    Question,
    Relaxation,
    SameClass,
    SmallChange,
    pair_problem,
)
from lapproof.offline_verify.standalone.refinement import decide, prove_question
from lapproof.offline_verify.standalone.robust import Scale, strongest

LOWER, UPPER = np.array([-1.0, 0.5]), np.array([1.0, 2.0])
# Logits (2 x, -2 x): the confidence is K at |x| = logit(K) / 4, and that is how far the boundary is.
LINE = Classifier(Network((dense([[2, 0], [-2, 0]], [0, 0], 1),)), LOWER, UPPER)


def random_network(random, outputs, is_tanh=False):
    def layer(before, after, leak, curved=False):
        return dense(1.2 * random.normal(size=(after, before)), random.normal(size=after), leak, curved)

    return Network(
        (layer(2, 4, [0, 0, 0.1, 1], [is_tanh, False, False, False]), layer(4, 3, 0), layer(3, outputs, 1))
    )


def softmax(y):
    shares = np.exp(y - y.max(axis=-1, keepdims=True))
    return shares / shares.sum(axis=-1, keepdims=True)


def random_pairs(random, radius, count=20_000):
    x = np.clip(random.uniform(LOWER - 0.1, UPPER + 0.1, (count, 2)), LOWER, UPPER)
    return x, np.clip(x + 0.999999 * radius * np.clip(random.uniform(-2, 2, x.shape), -1, 1), LOWER, UPPER)


def breaks(question, x, other):
    y, moved = question.network(x), question.network(other)
    if isinstance(question.wanted, SmallChange):
        first, second = np.clip([y[:, 0], moved[:, 0]], *question.wanted.clip)
        return np.abs(second - first) > question.wanted.limit
    return (softmax(y).max(axis=1) > question.wanted.confidence) & (y.argmax(axis=1) != moved.argmax(axis=1))


def random_question(seed, is_tanh=False):
    random = np.random.default_rng(seed)
    wanted = (
        SameClass(random.uniform(0.3, 0.95)) if seed % 3 else SmallChange(random.uniform(0.1, 1.5), (-1, 1))
    )
    radius = random.choice([0, 0.02, 0.1, 0.4, 5], 2)
    return Question(
        random_network(random, int(random.integers(2, 5)), is_tanh), LOWER, UPPER, radius, wanted
    ), random


@given(st.integers(0, 10**6), st.sampled_from(FORMS), st.booleans())
def test_every_pair_that_breaks_the_property_is_unsafe_in_the_problem(seed, form, is_tanh):
    question, random = random_question(seed, is_tanh)
    classes = question.network.outputs
    cuts = tuple(Cut.at(3 * random.normal(size=classes), k % classes) for k in range(8))
    problem = pair_problem(question, Relaxation(form, cuts))
    (region,), (x, other) = problem.regions, random_pairs(random, question.radius, 2000)
    if isinstance(question.wanted, SmallChange):
        falls = (question.network(x) > question.network(other))[:, :1]
        x, other = np.where(falls, other, x), np.where(falls, x, other)
    shared = np.minimum(np.minimum(x, other), region.upper[:2])
    points = np.hstack([shared, x - shared, other - shared])
    assert np.all((region.lower <= points) & (points <= region.upper + 1e-15))
    unsafe = np.any(
        [(problem.network(points) @ c.outputs.T <= c.limits).all(axis=1) for c in region.cases], axis=0
    )
    assert unsafe[breaks(question, x, other)].all()


@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_verdicts_agree_with_brute_force(seed):
    question, random = random_question(seed)
    decision, (x, other) = decide(question, Budget()), random_pairs(random, question.radius)
    outcome = decision.result.outcome
    if outcome.verdict == "violated":
        pair = outcome.inputs.reshape(2, 2)
        assert breaks(question, pair[:1], pair[1:])[0]
        assert np.all((np.abs(pair[0] - pair[1]) <= question.radius) & (pair >= LOWER) & (pair <= UPPER))
    elif outcome.verdict == "proved":
        assert not breaks(question, x, other).any()
    else:  # a tie of the two best classes, which no proof can break, needs a confidence of at most a half
        assert question.wanted.confidence <= 0.5
        assert not breaks(question, x, other).any()
    if decision.vacuous:
        assert softmax(question.network(x)).max() <= question.wanted.confidence


def verdict(question):
    decision = decide(question, Budget())
    return decision.result.outcome.verdict, decision.vacuous


def test_both_sides_of_a_known_threshold():
    eps, most = math.log(0.8 / 0.2) / 4, softmax(np.array([2.0, -2]))[0]
    assert verdict(LINE.question(eps - 1e-5, 0.8)) == ("proved", False)
    assert verdict(LINE.question(eps + 1e-5, 0.8)) == ("violated", False)
    assert verdict(LINE.question(5, most + 1e-6)) == ("proved", True)
    assert verdict(LINE.question(5, most - 1e-6)) == ("violated", False)


def test_the_second_point_stays_within_the_bounds():
    assert verdict(dataclasses.replace(LINE, lower=np.array([0.01, 0.5])).question(5, 0.5)) == (
        "proved",
        False,
    )


def test_fairness_lets_only_the_named_inputs_differ():
    assert [verdict(LINE.question(math.inf, 0.6, [index]))[0] for index in (0, 1)] == ["violated", "proved"]


def test_softmax_is_refined_until_it_settles_a_close_call():
    box = np.zeros(1), np.ones(1)
    three = Classifier(Network((dense([[0], [3], [-1]], [2, -2, 0], 1),)), *box)
    most = softmax(three.network(np.linspace(*box, 100_001))).max()
    assert [verdict(three.question(0.01, most + step))[1] for step in (1e-5, -1e-5)] == [True, False]


def test_searches_find_the_known_thresholds():
    eps, _, violated_at = strongest(lambda eps: LINE.question(eps, 0.8), Scale.geometric(1e-6, 2), Budget())
    assert eps < math.log(4) / 4 < violated_at < 1.01 * eps
    least, _, violated_at = strongest(
        lambda confidence: LINE.question(0.25, confidence), Scale.confidences(2), Budget()
    )
    assert least - 0.003 < violated_at < 1 / (1 + math.exp(-1)) < least


def test_a_witness_that_the_file_does_not_confirm_is_not_reported():
    other_file = dataclasses.replace(LINE, rerun=lambda x: np.array([9.0, 0.0]))
    assert verdict(other_file.question(1, 0.6))[0] == "unknown"


def test_a_stored_answer_proves_only_what_is_true():
    holds, fails = LINE.question(0.3, 0.8), LINE.question(0.4, 0.8)
    answers = [prove_question(question, Budget()) for question in (holds, fails)]
    proof, witness = (ProofRecord.of(each.result.outcome, "", **each.notes()) for each in answers)
    assert [audit_record(each, proof).verdict for each in (holds, fails)] == ["proved", "unknown"]
    assert [audit_record(each, witness).verdict for each in (holds, fails)] == ["unknown", "violated"]
    assert audit_record(LINE.question(0.3, 0.7), proof).verdict == "unknown"
    assert prove_question(fails, Budget(), proof).result.outcome.verdict == "violated"
    assert prove_question(holds, Budget(), witness).result.outcome.verdict == "proved"


@pytest.mark.parametrize("cut", [[0, 2**24 + 1], [0, -1], [2, 2**24], [0, 2.0**24], [0, 2**23, 2**23], 3])
def test_a_stored_cut_that_is_no_distribution_is_refused(cut):
    question = LINE.question(0.3, 0.8)
    assert Relaxation.from_notes({"form": "both", "cuts": [[0, 2**24]]}, question)
    assert Relaxation.from_notes({"form": "both", "cuts": [cut]}, question) is None
