import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lapproof.errors import InputError
from lapproof.offline_verify.testing.sampling.guarantee import Target, assess
from lapproof.offline_verify.testing.sampling.logs import assess_drives

METHODS = ("dkw", "scenario", "exact")


@pytest.mark.parametrize(
    ("delta", "counts"),
    [(0.001, [3_800_452, 12_510, 6905]), (0.01, [38_005, 1251, 688]), (0.1, [381, 126, 66])],
)
def test_sample_counts_are_the_papers(delta, counts):
    assert [Target(delta, 0.001, method, delta).samples_needed for method in METHODS] == counts


def at_most(count, samples, chance):
    return sum(math.comb(samples, k) * chance**k * (1 - chance) ** (samples - k) for k in range(count + 1))


@given(st.integers(1, 150), st.sampled_from([0.02, 0.1, 0.37]), st.sampled_from([0.001, 0.05, 0.4]))
def test_every_method_risks_at_most_beta_and_exact_allows_all_it_can(samples, delta, beta):
    for method in METHODS:
        allowed = Target(delta, beta, method, 0.7 * delta).may_lie_outside(samples)
        allowed = -1 if allowed is None else allowed
        assert at_most(allowed, samples, Fraction(delta)) <= beta
    assert at_most(allowed + 1, samples, Fraction(delta)) > beta


@pytest.mark.parametrize("method", METHODS)
def test_wrong_verdicts_and_thetas_stay_under_beta(method):
    random, target = np.random.default_rng(0), Target(0.1, 0.05, method, 0.07)

    def trials(truth):
        return [assess(random.random(400) - truth, target) for _ in range(1500)]

    short = trials(0.899)
    assert np.mean([each.verdict == "satisfied" for each in short]) <= 0.05
    assert np.mean([0.899 + each.theta < 0.9 for each in short]) <= 0.05
    verdicts = [assess(np.arange(400.0) - 399 + outside, target).verdict for outside in range(401)]
    assert 1 - at_most(verdicts.index("not_satisfied") - 1, 400, Fraction(1, 10)) <= 0.05
    assert all(each.verdict == "not_satisfied" for each in trials(0.7))
    assert np.mean([each.verdict == "satisfied" for each in trials(0.9999)]) > 0.9


def test_dkw_takes_epsilon_off_the_share_inside():
    target, ranks = Target(0.3, 0.001, "dkw", 0.1), np.arange(1.0, 1001)
    verdicts = [assess(ranks - inside, target).verdict for inside in (800, 799, 601, 599)]
    assert verdicts == ["satisfied", "inconclusive", "inconclusive", "not_satisfied"]
    assert assess(ranks, target).theta == 800


@pytest.mark.parametrize("method", METHODS)
def test_one_sample_too_few_is_never_satisfied(method):
    target = Target(0.1, 0.001, method)
    few, enough = (assess(-np.ones(target.samples_needed - missing), target) for missing in (1, 0))
    assert (few.verdict, few.theta, enough.verdict, enough.theta) == ("inconclusive", None, "satisfied", -1)


def test_dkw_does_not_reject_on_an_epsilon_that_its_samples_cannot_give():
    assert assess(np.array([1.0, -1, -1]), Target(0.1, 0.001, "dkw", 0.01)).verdict == "inconclusive"


def test_epsilon_above_delta_gives_no_theta():
    found = assess(-np.ones(10_000), Target(0.1, 0.001, "dkw", 0.2))
    assert (found.verdict, found.theta) == ("inconclusive", None)


def test_nan_is_outside_every_set():
    found = assess(np.r_[np.nan, -np.ones(65)], Target(0.1, 0.001))
    assert (found.verdict, found.inside, found.theta) == ("inconclusive", 65, None)


@pytest.mark.parametrize(
    "values", [(0, 0.1), (1, 0.1), (0.1, math.nan), (0.1, 0.1, "dkw", -1), (0.1, 0.1, "x")]
)
def test_a_target_that_means_nothing_is_refused(values):
    with pytest.raises(InputError):
        Target(*values)


def test_a_count_past_the_limit_is_refused_before_drawing():
    with pytest.raises(InputError, match="50,000,000"):
        Target(1e-6, 0.001, "dkw").count()


def test_a_drive_counts_as_one_sample():
    target = Target(0.1, 0.001)
    assert [assess_drives([1.0] * n, target).verdict for n in (1, 65, 66)] == [
        *["inconclusive"] * 2,
        "satisfied",
    ]
    assert assess_drives([0.2] * 10, target).verdict == "not_satisfied"


def test_drives_whose_frames_all_go_together_are_not_accepted_wrongly():
    random, target = np.random.default_rng(0), Target(0.1, 0.05)
    verdicts = [assess_drives(1.0 * (random.random(40) < 0.899), target).verdict for _ in range(300)]
    assert verdicts.count("satisfied") <= 15


def test_distances_may_be_a_list_but_no_table():
    assert assess([-0.5] * 66, Target(delta=0.1)).verdict == "satisfied"
    with pytest.raises(InputError, match="one number for each"):
        assess(-np.ones((66, 2)), Target(delta=0.1))
