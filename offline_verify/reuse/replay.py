"""Replaying a branch-and-bound proof on a changed network, box or limits.

A leaf's duals give a valid bound for any weights and any box, so one pass with no optimisation proves most
leaves again. Only the others are searched.
"""

from __future__ import annotations

import dataclasses
import heapq
import time
from dataclasses import dataclass

import numpy as np

from lapproof.offline_verify.audit.claims import Rejected, check_form
from lapproof.offline_verify.solver.alpha_beta import Sides
from lapproof.offline_verify.solver.bab import Budget, Result, Search
from lapproof.offline_verify.solver.batch import Context, Nodes, closes, examine
from lapproof.offline_verify.solver.crown import Duals, evaluate, propagate
from lapproof.offline_verify.solver.result import Inconclusive
from lapproof.offline_verify.solver.root import stored_root
from lapproof.offline_verify.solver.tree import GrowingTree
from lapproof.offline_verify.spec.certificate import LEAF, Claim, Tree
from lapproof.offline_verify.spec.network import Array, Indices, Mask
from lapproof.offline_verify.spec.outcome import Unknown
from lapproof.offline_verify.spec.problem import Problem

_WORTH_SHARING_NS = 60_000_000


@dataclass(frozen=True, eq=False)
class _Level:
    """Nodes of a stored tree, with the bounds that their splits give now."""

    index: Indices
    case: Indices
    depth: Indices
    box_lower: Array
    box_upper: Array
    lower: Array
    upper: Array
    sides: Sides

    def take(self, rows: Indices | slice) -> _Level:
        return _Level(*(array[rows] for array in vars(self).values()))


def failing_leaves(
    tree: GrowingTree, stored: Tree, effort: Budget, wanted: Mask | None = None
) -> list[Nodes]:
    """The leaves that no longer hold, of all or of the `wanted` nodes. `tree` supplies the new problem."""
    roots, layout, workers = tree.roots(), tree.context.layout, effort.workers
    level = _Level(*(getattr(roots, field.name) for field in dataclasses.fields(_Level)))
    cost_ns = len(stored.variable) * layout.pass_cost * (20 if tree.context.splits_inputs else 1)
    failed: list[Nodes] = []
    if wanted is not None or not workers.parallel or cost_ns < _WORTH_SHARING_NS:
        return _walk(level, tree, stored, effort.deadline - time.monotonic(), wanted)
    # Go down until there are enough subtrees to deal out evenly.
    sizes = _subtree_sizes(stored)
    while len(level.index) and sizes[level.index].max() > len(sizes) / (3 * workers.count):
        level = _step(tree, stored, level, failed)
    hands: list[tuple[int, list[int]]] = [(0, []) for _ in range(workers.count)]
    for row in np.argsort(-sizes[level.index]).tolist():
        load, rows = hands[0]
        rows.append(row)
        heapq.heapreplace(hands, (load + int(sizes[level.index[row]]), rows))
    starts = (level.take(np.array(rows)) for _, rows in hands if rows)
    common = workers.share(tree), workers.share(stored), effort.deadline - time.monotonic()
    return failed + [nodes for part in workers.map(_walk, starts, *common) for nodes in part]


def _subtree_sizes(tree: Tree) -> Indices:
    sizes, levels = np.ones(len(tree.variable), np.intp), []
    nodes = np.arange(len(sizes) - 2 * np.count_nonzero(tree.variable != LEAF))
    while len(nodes := nodes[tree.variable[nodes] != LEAF]):
        levels.append(nodes)
        nodes = np.concatenate([tree.link[nodes], tree.link[nodes] + 1])
    for nodes in reversed(levels):
        sizes[nodes] += sizes[tree.link[nodes]] + sizes[tree.link[nodes] + 1]
    return sizes


def _walk(
    start: _Level, tree: GrowingTree, stored: Tree, time_left_s: float, wanted: Mask | None = None
) -> list[Nodes]:
    deadline = time.monotonic() + time_left_s
    batch = 256 if tree.context.splits_inputs else max(64, 40_000 // max(tree.context.layout.hidden, 1))
    stack, failed = [start], list[Nodes]()
    while stack:
        if time.monotonic() > deadline:
            raise Inconclusive("the time limit was reached")
        level = stack.pop()
        while stack and len(level.index) < batch // 2:
            level = _Level(
                *map(np.concatenate, zip(vars(level).values(), vars(stack.pop()).values(), strict=True))
            )
        if wanted is not None:
            level = level.take(np.flatnonzero(wanted[level.index]))
        if len(level.index) > batch:
            stack.append(level.take(slice(batch, None)))
        if len(level.index):
            stack.append(_step(tree, stored, level.take(slice(batch)), failed))
    return failed


def _step(tree: GrowingTree, stored: Tree, level: _Level, failed: list[Nodes]) -> _Level:
    """Bound the level's leaves, add those that fail to `failed`, and return the other nodes' children."""
    context = tree.context
    with np.errstate(all="ignore"):
        if context.splits_inputs:
            ranges = propagate(context.layout, (level.box_lower, level.box_upper), (level.lower, level.upper))
            level = dataclasses.replace(level, lower=ranges.lower, upper=ranges.upper)
        else:
            ranges = dataclasses.replace(context.root, lower=level.lower, upper=level.upper)
        is_leaf = stored.variable[level.index] == LEAF
        if len(leaves := np.flatnonzero(is_leaf)):
            goal, known = context.goal.take(level.case[leaves]), ranges.take(leaves)
            duals = Duals.stored(stored.duals.take(stored.link[level.index[leaves]]), goal)
            bound = evaluate(context.layout, goal, known, duals)
            if len(rows := np.flatnonzero(~closes(bound, known))):
                failed.append(
                    Nodes(**vars(level.take(leaves[rows])), bound=bound.value[rows], **vars(duals.take(rows)))
                )
    splits = np.flatnonzero(~is_leaf)
    parents, level = level.index[splits], level.take(np.repeat(splits, 2))
    level.index[:], level.depth[:] = (stored.link[parents, None] + [0, 1]).ravel(), level.depth + 1
    bounds = (level.box_lower, level.box_upper) if context.splits_inputs else (level.lower, level.upper)
    tree.narrow(*bounds, level.sides, stored.variable[parents], stored.point[parents])
    return level


_SAMPLE = 24  # leaves that are tried first, to see whether the tree still suits a changed network
_SMALL_TREE = 400  # nodes: replaying these costs no more than sampling them


@dataclass(frozen=True)
class Replayed:
    result: Result
    reopened: int  # leaves that had to be searched again


def replay(problem: Problem, stored: Claim, effort: Budget, same_network: bool = True) -> Replayed:
    (region,) = problem.regions
    stored = dataclasses.replace(stored, start=0, stop=len(problem.network.layers), exact=False)
    stored = dataclasses.replace(stored, lower=region.lower, upper=region.upper, cases=region.cases)
    try:
        check_form(problem.network, stored)
    except Rejected as error:
        raise Inconclusive(f"the stored proof does not fit: {error}") from None
    search = Search(problem, region, effort)
    with np.errstate(all="ignore"):
        root = stored_root(search.layout, region.lower, region.upper, stored.root_slopes)
        tree = GrowingTree(
            Context(search.layout, search.goal, root, stored.splits_inputs), stored.root_slopes
        )
        tree.implications.adopt(stored.implications)
    if not same_network and len(stored.tree.variable) > _SMALL_TREE:
        if quick := search.begin():
            return Replayed(quick, 0)
        tree = _suitable(search, tree, stored.tree)
    if not stored.splits_inputs:
        with np.errstate(all="ignore"):
            tree.implications.prepare(stored.tree)
    failed = failing_leaves(tree, stored.tree, effort)
    if not failed:
        return Replayed(
            dataclasses.replace(
                stored, root_slopes=tree.root_slopes, implications=tree.implications.lemmas()
            ),
            0,
        )
    reopened = Nodes.join(failed)
    if len(stored.tree.variable) <= _SMALL_TREE and (found := search.attack()):
        return Replayed(found, len(reopened))
    tree.graft(stored.tree, reopened.index)
    tree.push(reopened)
    search.trees = [tree]
    return Replayed(search.finish(fresh=False), len(reopened))


def replayed_claim(problem: Problem, stored: Claim, effort: Budget) -> Result:
    try:
        return replay(problem, stored, effort).result
    except Inconclusive as reason:
        return Unknown(str(reason), "replay")


def _suitable(search: Search, tree: GrowingTree, stored: Tree) -> GrowingTree:
    """The tree to replay into, judged on a sample of leaves. Where many fail, its lemmas are made anew.

    A new search examines about two nodes for each leaf. Replay goes on only if mending should take fewer.
    """
    wanted, effort = _sample(stored), search.effort
    doubtful = failing_leaves(tree, stored, effort, wanted)
    if sum(map(len, doubtful)) <= _SAMPLE // 4:
        return tree
    if not tree.context.splits_inputs:
        with np.errstate(all="ignore"):
            tree = search.new_tree(False)
        doubtful = failing_leaves(tree, stored, effort, wanted)
    if doubtful:
        stubborn = len(examine(tree.context, Nodes.join(doubtful), effort.deadline - time.monotonic()).open)
        if stubborn > _SAMPLE // 3:
            raise Inconclusive(f"{stubborn} of {_SAMPLE} sampled leaves no longer hold, even with new duals")
    return tree


def _sample(tree: Tree) -> Mask:
    """The nodes on the paths to some leaves."""
    splits = np.flatnonzero(tree.variable != LEAF)
    parent = np.arange(len(tree.variable))
    parent[tree.link[splits]] = parent[tree.link[splits] + 1] = splits
    leaves = np.flatnonzero(tree.variable == LEAF)
    nodes, wanted = (
        leaves[np.linspace(0, len(leaves) - 1, _SAMPLE).astype(np.intp)],
        np.zeros(len(parent), np.bool_),
    )
    while len(nodes):
        wanted[nodes] = True
        nodes = parent[nodes][~wanted[parent[nodes]]]
    return wanted
