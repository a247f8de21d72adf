"""Nothing interrupts a search, so each stretch of it has to look at its deadline by itself."""

import dataclasses
import math
import time

import highspy
import numpy as np
import pytest
from brute_force import case, figure_2, hard_problem, problem_of, random_network
from work_clock import ROW_S, WorkClock

from lapproof.offline_verify.solver import batch
from lapproof.offline_verify.solver.bab import BranchAndBound, Budget, solve
from lapproof.offline_verify.solver.deadline import GRACE_S, OutOfTime
from lapproof.offline_verify.solver.implications import Implications
from lapproof.offline_verify.solver.layout import Layout, PaddedSpec
from lapproof.offline_verify.solver.lp import solve_lp
from lapproof.offline_verify.solver.one_pass import by_bounds
from lapproof.offline_verify.solver.output_bounds import BOUNDS
from lapproof.offline_verify.solver.parallel import map_until
from lapproof.offline_verify.solver.pgd import pgd
from lapproof.offline_verify.solver.root import alpha_crown_root, crown_root, stored_root
from lapproof.offline_verify.spec.network import Network, dense
from lapproof.offline_verify.workers import Workers

SHAPES = {  # the layers' sizes, the disjuncts and the regions
    "deep": ([10, *[60] * 24, 1], 1, 1),
    "wide": ([30, 300, 300, 300, 1], 1, 1),
    "many disjuncts": ([6, 40, 40, 40, 40, 1], 8000, 1),
    "many regions": ([20, 40, 40, 1], 1, 3000),
}


def slow_problem(monkeypatch, sizes, disjuncts=1, regions=1):
    """A clock, and a problem whose limit is far above the outputs and far below their bounds."""
    clock = WorkClock(monkeypatch, random_network(np.random.default_rng(0), sizes))
    problem = problem_of(clock.network, [-1] * sizes[0], [1] * sizes[0], *[case([-1], -3)] * disjuncts)
    return clock, dataclasses.replace(problem, regions=problem.regions * regions)


@pytest.mark.parametrize("seconds", [0.01, 1, 4])
@pytest.mark.parametrize("splits", ["inputs", "neurons"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_search_keeps_its_deadline(monkeypatch, shape, splits, seconds):
    clock, problem = slow_problem(monkeypatch, *SHAPES[shape])
    outcome = clock.run(lambda deadline: solve(problem, Budget(deadline, splits=splits)), seconds)
    assert (outcome.verdict, outcome.timed_out) == ("unknown", True)
    assert outcome.margin_at_least is None or outcome.margin_at_least < 0


@pytest.mark.parametrize("kind", BOUNDS)
def test_each_kind_of_bound_keeps_its_deadline(monkeypatch, kind):
    clock, problem = slow_problem(monkeypatch, *SHAPES["many regions"])
    outcome = clock.run(lambda deadline: by_bounds(problem, kind, Budget(deadline)), 0.01)
    assert (outcome.verdict, outcome.timed_out, outcome.method) == ("unknown", True, f"{kind} bounds")


def test_the_root_of_a_very_wide_layer_is_bounded_a_block_at_a_time(monkeypatch):
    clock, problem = slow_problem(monkeypatch, [30, 40, 1500, 1])
    (region,), layout = problem.regions, Layout.of(problem.network.layers, False)
    given = layout, region.lower, region.upper
    crown = clock.run(lambda deadline: crown_root(*given, deadline), math.inf)
    optimised, alpha = clock.run(lambda deadline: alpha_crown_root(*given, deadline), math.inf)
    stored = clock.run(lambda deadline: stored_root(*given, alpha, deadline), math.inf, most_rows=300)
    assert np.array_equal(stored.upper, optimised.upper)
    assert np.all(stored.upper <= crown.upper)


def test_many_inputs_are_scored_a_layer_at_a_time(monkeypatch):
    clock, problem = slow_problem(monkeypatch, [2000, *[60] * 12, 1])
    budget = Budget(splits="inputs").within(1)
    assert clock.run(lambda _: solve(problem, budget), 1, most_rows=400).timed_out


def test_implications_stop_in_time_and_can_be_taken_up_again(monkeypatch):
    clock, problem = slow_problem(monkeypatch, [20, 60, 60, 1])
    (region,), layout = problem.regions, Layout.of(problem.network.layers, False)
    root, sides = crown_root(layout, region.lower, region.upper, math.inf), np.arange(2 * layout.hidden)

    def implied(implications, deadline):
        lower, upper = (np.repeat(row, len(sides), axis=0) for row in (root.lower, root.upper))
        implications.apply(sides, lower, upper, deadline)
        return np.r_[lower, upper]

    cut, whole = Implications(layout, root), Implications(layout, root)
    with pytest.raises(OutOfTime):
        clock.run(lambda deadline: implied(cut, deadline), 0)
    assert 0 < cut.count < len(sides)
    np.testing.assert_array_equal(implied(cut, math.inf), implied(whole, math.inf))
    clock.run(lambda deadline: Implications(layout, root).adopt(whole.lemmas(), deadline), math.inf, 300)


def test_pgd_stops_at_its_deadline_with_the_best_points_so_far(monkeypatch):
    clock, problem = slow_problem(monkeypatch, [20, 40, 1])
    (region,), x = problem.regions, np.zeros((1, 20))
    spec = PaddedSpec.of(region.cases, problem.network.layers)
    best, margin = pgd(problem.network, spec, x, (region.lower, region.upper), 1000, 10 * ROW_S)
    assert clock.now < 14 * ROW_S
    assert margin == pytest.approx(3 - problem.network(best)[0])
    assert margin < 3 - problem.network(x)[0]


def test_an_lp_is_given_only_the_time_that_is_left(monkeypatch):
    problem, limits, run = problem_of(figure_2(), [-1, -1], [1, 1], case([-1], -7)), [], highspy.Highs.run
    monkeypatch.setattr(time, "monotonic", lambda: 100.0)
    monkeypatch.setattr(highspy.Highs, "run", lambda lp: limits.append(lp.getOptions().time_limit) or run(lp))
    search = BranchAndBound(problem, problem.regions[0], Budget())
    for deadline in (90, 102, math.inf):
        solve_lp(search.layout, search.spec, search.new_tree(True).context.root, deadline)
    assert sorted(set(limits)) == [0.01, 2, 10]


def test_an_lp_that_is_cut_short_is_a_timeout_and_not_a_margin_too_thin_to_call(monkeypatch):
    identity, now = Network((dense([[1]], [0], 1.0),)), [0.0]
    problem = problem_of(identity, [0], [1], case([[1], [-3]], [0.4, -1.8]), float32=True)
    assert solve(problem, Budget()).verdict == "proved"

    def cut_short(*_):
        now[0] = 1.1

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(batch, "solve_lp", cut_short)
    monkeypatch.setattr(batch._Batch, "optimise", lambda self: None)  # so that it is left to the LP
    assert solve(problem, Budget(1.0, splits="neurons")).timed_out


def test_a_batch_that_is_abandoned_does_not_count_as_closed(monkeypatch):
    """Its nodes are then in no queue, so a margin worked out afresh would be 0."""
    problem, now = hard_problem(share=0.05), [0.0]
    optimise = batch._Batch.optimise

    def far_too_slow(self):
        now[0] = 1 + 2 * GRACE_S
        optimise(self)

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(batch._Batch, "optimise", far_too_slow)
    monkeypatch.setattr(batch, "optimise_duals", lambda *_: pytest.fail("the batch went on"))
    outcome = solve(problem, Budget(1.0))
    assert (outcome.verdict, outcome.timed_out) == ("unknown", True)
    assert outcome.margin_at_least < 0 < outcome.margin_at_most


def test_rational_arithmetic_is_not_begun_once_time_is_up(monkeypatch):
    network, now = Network((dense([[1], [-1]], [0, 0]), dense([[1, -1]], [0], 1.0))), [0.0]
    problem = problem_of(network, [-1], [1], case([-1], -1 - 1e-14))
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    assert solve(problem, Budget(1.0)).method == "exact arithmetic"

    def late_once_undecided(search):
        if any(tree.undecided for tree in search.trees):
            now[0] = 1 + 2 * GRACE_S

    assert solve(problem, Budget(1.0, watch=late_once_undecided)).timed_out


def test_workers_that_do_not_answer_are_not_waited_for():
    with Workers(2) as workers:
        assert map_until(math.inf, workers, abs, [-3, 1, -2]) == [3, 1, 2]
        with pytest.raises(OutOfTime):
            map_until(time.monotonic() + 0.1, workers, time.sleep, [3, 3])
