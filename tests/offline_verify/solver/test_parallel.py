"""Searches whose subtrees are grown elsewhere."""

import functools
import math
import time
from concurrent.futures import ThreadPoolExecutor

import highspy
import numpy as np
import pytest
from brute_force import case, figure_2, hard_problem, problem_of
from dask_cluster import DaskCluster, cluster, wait_until  # noqa: F401
from worker_tasks import grow_and_round_differently, grow_or_die

from lapproof.offline_verify.audit.rules import audit
from lapproof.offline_verify.reuse import replay as replay_module
from lapproof.offline_verify.reuse.propositions.state_abstraction import Link, prove_links
from lapproof.offline_verify.reuse.replay import replay
from lapproof.offline_verify.solver import bab, parallel
from lapproof.offline_verify.solver.bab import BranchAndBound, Budget, solve
from lapproof.offline_verify.solver.implications import Implications
from lapproof.offline_verify.solver.lp import solve_lp
from lapproof.offline_verify.solver.tree import SearchTree
from lapproof.offline_verify.spec.certificate import Argument, Certificate
from lapproof.offline_verify.workers import Workers

KINDS = {"neurons": (20, 24, 12, 1), "inputs": (6, 24, 12, 1)}


@functools.cache
def needing_a_tree(splits):
    return hard_problem(sizes=KINDS[splits], share=0.05)


@pytest.fixture(autouse=True)
def _share_at_once(monkeypatch):
    """Small batches, so that there are many tasks, and each goes several levels down."""
    monkeypatch.setattr(bab, "_ALONE_S", -1)
    monkeypatch.setattr(parallel, "_CLIENT_S", 0.002)
    monkeypatch.setattr(parallel, "_REMOTE_SLICE_S", 0.01)
    monkeypatch.setattr(parallel, "BATCH_S", 0)
    monkeypatch.setattr(SearchTree, "batch_size", lambda tree: 32)


@pytest.mark.parametrize(("splits", "remote"), [("inputs", False), ("neurons", False), ("neurons", True)])
def test_a_worker_that_is_killed_with_a_subtree_in_hand_loses_nothing(tmp_path, monkeypatch, splits, remote):
    monkeypatch.setattr(parallel, "grow", functools.partial(grow_or_die, tmp_path / "died"))
    problem = needing_a_tree(splits)
    with DaskCluster(tmp_path) if remote else Workers(1) as own:
        with Workers(2, own.address if remote else None) as workers:
            outcome = solve(problem, Budget(workers=workers, splits=splits))
        assert not remote or {worker.poll() for worker in own.workers} == {-9, None}
    assert (outcome.verdict, (tmp_path / "died").exists()) == ("proved", True)
    audit(problem, outcome.certificate)


@pytest.mark.parametrize("fault", ["lost", "twice"])
def test_a_lost_or_doubled_result_is_never_a_proof(monkeypatch, fault):
    collect, spoilt = parallel.WorkDistributor.collect, []

    def faulty(self, *limits):
        results = collect(self, *limits)
        if results and not spoilt:
            spoilt.append(results.pop())
            results += spoilt * 2 if fault == "twice" else []
        return results

    monkeypatch.setattr(parallel.WorkDistributor, "collect", faulty)
    with Workers(2) as workers:
        outcome = solve(needing_a_tree("neurons"), Budget(workers=workers, splits="neurons"))
    assert (outcome.verdict, outcome.reason) == (
        "unknown",
        "the result of a subtree was lost or counted twice",
    )


def test_workers_that_learn_different_implications_still_build_one_proof(monkeypatch):
    merge, agreed = Implications.merge, []
    monkeypatch.setattr(parallel, "grow", grow_and_round_differently)
    monkeypatch.setattr(Implications, "merge", lambda *given: agreed.append(merge(*given)) or agreed[-1])
    monkeypatch.setattr(SearchTree, "batch_size", lambda tree: 4)
    with Workers(2) as workers:
        outcome = solve(needing_a_tree("neurons"), Budget(workers=workers, splits="neurons"))
    audit(needing_a_tree("neurons"), outcome.certificate)
    assert set(agreed) == {False, True}


def test_an_interruption_does_not_give_one_side_the_implications_of_another(monkeypatch):
    problem = needing_a_tree("neurons")
    context = BranchAndBound(problem, problem.regions[0], Budget()).new_tree(False).context
    root, cut, whole = context.root, *(Implications(context.layout, context.root) for _ in range(2))
    sides = 2 * np.flatnonzero(context.layout.unstable(root.lower, root.upper)[0])[:2]

    def bounds(implications, side):
        lower, upper = root.lower.copy(), root.upper.copy()
        implications.apply(np.array([side]), lower, upper, math.inf)
        return np.r_[lower, upper]

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(np, "vstack", interrupt)
        with pytest.raises(KeyboardInterrupt):
            bounds(cut, sides[0])
    assert not np.array_equal(bounds(cut, sides[1]), bounds(whole, sides[0]))
    np.testing.assert_array_equal(bounds(cut, sides[0]), bounds(whole, sides[0]))


def test_a_counterexample_that_only_a_worker_finds_is_confirmed(cluster, monkeypatch):  # noqa: F811
    monkeypatch.setattr(BranchAndBound, "attack", lambda self: None)
    problem = hard_problem(share=-0.02)
    with Workers(cluster=cluster.address) as workers:
        outcome = solve(problem, Budget(workers=workers))
    assert problem.network(outcome.inputs)[0] >= -problem.regions[0].cases[0].limits[0]


def test_a_cancelled_slice_does_not_hold_a_dask_worker(cluster):  # noqa: F811
    problem = hard_problem(sizes=(100, 128, 128, 64, 1), share=0.6)
    tree = BranchAndBound(problem, problem.regions[0], Budget())._opened_tree(splits_inputs=False)
    budget = parallel.TaskBudget(600, 600, tree.node_s, seed=0, batch=0)
    with Workers(cluster=cluster.address) as workers:
        task = workers.submit(parallel.grow, tree.context, tree.implications.snapshot(), tree.pop(1), budget)
        wait_until(cluster.busy)
        assert workers.wait([task], 1) == []
        workers.cancel([task])
        cancelled_at = time.monotonic()
        wait_until(lambda: not cluster.busy())
        assert time.monotonic() - cancelled_at < 5


def test_links_and_a_replay_give_on_dask_what_they_give_here(cluster, monkeypatch):  # noqa: F811
    monkeypatch.setattr(replay_module, "_WORTH_WORKERS_NS", 0)
    problem = problem_of(figure_2(), [-1, -1], [1, 1], case([-1], -6.01))
    (region,), depth = problem.regions, len(problem.network.layers)
    links = [Link(0, depth, region.lower, region.upper, (case([-1], -top),)) for top in (6.01, 5, 6.02)]
    hard = needing_a_tree("neurons")
    (argument,) = solve(hard, Budget(splits="neurons")).certificate.arguments
    with Workers(cluster=cluster.address) as workers:
        before = sum(cluster.tasks_run().values())
        first, gap, second = prove_links(problem, links, Budget(workers=workers))
        assert sum(cluster.tasks_run().values()) == before + 2
        replayed = replay(hard, argument.claims[0], Budget(workers=workers))
        assert sum(cluster.tasks_run().values()) > before + 2
    assert ("breaks the property" in gap, second.cases[0].limits[0], replayed.reopened) == (True, -6.02, 0)
    audit(problem, Certificate((Argument("direct", (first,)),), False))


def test_linear_programmes_are_solved_after_the_caller_has_used_highs_with_more_threads():
    def after_the_callers():
        theirs = highspy.Highs()
        theirs.setOptionValue("output_flag", False)
        theirs.setOptionValue("threads", 2)
        theirs.addVars(1, np.zeros(1), np.ones(1))
        assert theirs.run() == highspy.HighsStatus.kOk
        problem = problem_of(figure_2(), [-1, -1], [1, 1], case([-1], -7))
        search = BranchAndBound(problem, problem.regions[0], Budget())
        return solve_lp(search.layout, search.spec, search.new_tree(True).context.root, math.inf)

    with ThreadPoolExecutor(1) as thread:  # each thread has a number of its own
        assert thread.submit(after_the_callers).result() is not None
