"""Nothing interrupts a way of reuse, so each has to look at its deadline by itself."""

import dataclasses
import math

import numpy as np
import pytest
from brute_force import case, hard_problem, perturbed, problem_of, random_network
from work_clock import WorkClock

from lapproof.offline_verify.audit.rules import audit
from lapproof.offline_verify.reuse.containment import by_containment
from lapproof.offline_verify.reuse.difference import bound_difference
from lapproof.offline_verify.reuse.headroom import add_headroom, with_margin
from lapproof.offline_verify.reuse.lipschitz import by_lipschitz, gradient_bounds
from lapproof.offline_verify.reuse.propositions import layer_boxes
from lapproof.offline_verify.reuse.propositions.network_abstraction import by_merged_network, merge_neurons
from lapproof.offline_verify.reuse.propositions.state_abstraction import Link, abstract_states, prove_links
from lapproof.offline_verify.reuse.replay import try_replay
from lapproof.offline_verify.reuse.task import ReuseTask
from lapproof.offline_verify.solver.bab import Budget, solve
from lapproof.offline_verify.solver.deadline import GRACE_S, TIME_LIMIT
from lapproof.offline_verify.solver.result import Inconclusive
from lapproof.offline_verify.spec.certificate import Argument, Certificate


def timed(monkeypatch, sizes, limit, disjuncts=1):
    """A clock, and a problem whose work it counts."""
    clock = WorkClock(monkeypatch, random_network(np.random.default_rng(3), sizes))
    return clock, problem_of(
        clock.network, [-1] * sizes[0], [1] * sizes[0], *[case([-1], -limit)] * disjuncts
    )


def only_claim(outcome):
    return outcome.certificate.arguments[0].claims[0]


def why_not(way, *arguments):
    with pytest.raises(Inconclusive) as raised:
        way(*arguments)
    return str(raised.value)


def with_a_margin(problem, budget):
    return Argument("direct", (with_margin(problem, only_claim(solve(problem, budget)), budget, 0),))


@pytest.mark.parametrize(
    ("way", "make"),
    [
        (by_containment, with_a_margin),
        (by_lipschitz, with_a_margin),
        (layer_boxes.by_second_layer, abstract_states),
        (layer_boxes.by_later_layer, abstract_states),
        (layer_boxes.by_single_layers, abstract_states),
        (layer_boxes.by_several_layers, abstract_states),
        (layer_boxes.by_repair, abstract_states),
        (by_merged_network, merge_neurons),
    ],
)
def test_no_way_of_reuse_takes_on_another_region_once_time_is_up(monkeypatch, way, make):
    clock, problem = timed(monkeypatch, [3, 10, 10, 8, 1], limit=200)
    stored = make(problem, Budget().within(5))
    assert isinstance(way(ReuseTask(problem, stored, True, Budget())), Argument)
    late = ReuseTask(problem, stored, True, Budget(clock.now - 2 * GRACE_S))
    assert why_not(way, late) == TIME_LIMIT


@pytest.mark.parametrize("make", [abstract_states, merge_neurons])
def test_making_an_abstraction_of_a_deep_network_keeps_its_deadline(monkeypatch, make):
    clock, problem = timed(monkeypatch, [10, *[40] * 16, 1], limit=3)
    reason = clock.run(lambda deadline: why_not(make, problem, Budget(deadline)), 0.01)
    assert "time" in reason


def test_no_link_is_tried_once_time_is_up(monkeypatch):
    clock, problem = timed(monkeypatch, [3, 10, 1], limit=200)
    link = Link(0, 1, -np.ones(3), np.ones(3), (case(np.ones(10), -200),))
    assert why_not(prove_links, problem, [link], Budget(-2 * GRACE_S)) == TIME_LIMIT
    assert clock.now == 0


def test_lipschitz_bounds_for_many_disjuncts_keep_their_deadline(monkeypatch):
    clock, problem = timed(monkeypatch, [20, 40, 40, 1], limit=200, disjuncts=1000)
    box = problem.regions[0].lower, problem.regions[0].upper
    assert clock.run(lambda deadline: why_not(gradient_bounds, problem, *box, deadline), 0.1) == TIME_LIMIT


@pytest.mark.parametrize(("splits", "sizes"), [("neurons", (20, 24, 12, 1)), ("inputs", (6, 24, 12, 1))])
def test_a_replay_keeps_its_deadline(monkeypatch, splits, sizes):
    problem = hard_problem(sizes=sizes, share=0.05)
    claim = only_claim(solve(problem, Budget(splits=splits)))
    clock = WorkClock(monkeypatch, problem.network)
    replayed = clock.run(lambda deadline: try_replay(problem, claim, Budget(deadline)), math.inf)
    assert replayed.tree is claim.tree
    cut = clock.run(lambda deadline: try_replay(problem, claim, Budget(deadline)), clock.now / 3)
    assert cut.reason == TIME_LIMIT


def test_headroom_outlasts_its_own_allowance_but_not_the_deadline(monkeypatch):
    clock, problem = timed(monkeypatch, [10, *[80] * 40, 1], limit=1e30)
    claim = only_claim(solve(problem, Budget()))
    assert clock.now > 1.2 * GRACE_S  # one pass of CROWN is too long for the allowance
    roomy = clock.run(lambda deadline: add_headroom(problem, claim, 0, Budget(deadline)), math.inf)
    assert roomy.upper.tolist() == [9] * 10
    for seconds, upper in ((0.01, 1), (0.2, 2)):
        cut = clock.run(lambda deadline: add_headroom(problem, claim, 0, Budget(deadline)), seconds)
        assert cut.upper.tolist() == [upper] * 10
        audit(problem, Certificate((Argument("direct", (cut,)),), False))


def test_the_bound_on_a_difference_keeps_its_deadline(monkeypatch):
    old = random_network(np.random.default_rng(0), [10, *[40] * 16, 1])
    new, box = perturbed(np.random.default_rng(1), old, 1e-3), (-np.ones(10), np.ones(10))
    clock = WorkClock(monkeypatch, dataclasses.replace(old, layers=old.layers * 3))  # the size of its problem
    assert clock.run(lambda deadline: bound_difference(old, new, *box, Budget(deadline)), 0.01) is None
