"""One pass over a stored tree: every leaf is bounded again with its stored duals."""

from __future__ import annotations

import dataclasses
import heapq
import time
from dataclasses import dataclass

import numpy as np

from offline_verify.certificate import LEAF, Tree
from offline_verify.network import Array, Indices, Mask
from offline_verify.settled import NotSettled
from offline_verify.solver.ascent import Sides
from offline_verify.solver.bounds import propagate
from offline_verify.solver.duals import Duals, evaluate
from offline_verify.solver.search import Effort
from offline_verify.solver.step import Nodes, closes
from offline_verify.solver.tree import GrowingTree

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
    tree: GrowingTree, stored: Tree, effort: Effort, wanted: Mask | None = None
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
            raise NotSettled("the time limit was reached")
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
