"""A branch-and-bound tree as it grows, and the subproblems still open in it."""

from __future__ import annotations

import dataclasses
import heapq
from dataclasses import dataclass

import numpy as np

from lapproof.offline_verify.solver.alpha_beta import Sides
from lapproof.offline_verify.solver.batch import Context, Examined, Nodes, closes
from lapproof.offline_verify.solver.crown import Duals, evaluate
from lapproof.offline_verify.solver.implications import Implications
from lapproof.offline_verify.spec.certificate import LEAF, Claim, Lemmas, Table, Tree
from lapproof.offline_verify.spec.network import Array, Indices
from lapproof.offline_verify.spec.problem import Region

_WORST_FIRST_BYTES = 200 << 20  # beyond this the open nodes are taken deepest first, which keeps them few
_CHUNK = 64
BATCH_S = 0.06


@dataclass(frozen=True, eq=False)
class Growth:
    """What has grown under some nodes of a tree. Here those are numbered from 0, and the new ones follow."""

    size: int
    splits: list[tuple[Indices, Indices, Array, Indices]]
    leaves: list[tuple[Indices, Table]]
    open: list[Nodes]
    closed_share: float
    proof_bytes: int
    thin: int
    used_lp: bool
    seconds: float


class GrowingTree:
    def __init__(self, context: Context, root_slopes: Lemmas) -> None:
        self.context, self.root_slopes = context, root_slopes
        self.implications = Implications(context.layout, context.root)
        self.size = len(context.goal.limits)
        self.closed_share = 0.0  # taking each split to halve its node
        self.thin = self.open_count = self.proof_bytes = 0
        self.used_lp = False
        self.seconds = 0.0
        self.node_s = (
            2e-9 * context.layout.pass_cost * (context.layout.hidden if context.splits_inputs else 20)
        )
        self._splits: list[tuple[Indices, Indices, Array, Indices]] = []
        self._leaves: list[tuple[Indices, Table]] = []
        self._open: list[tuple[float, int, Nodes]] = []
        self._pushed = 0  # breaks ties in the heap
        self._deepest_first = False

    def roots(self) -> Nodes:
        context = self.context
        count, root = len(context.goal.limits), context.root
        box = (root.box_lower, root.box_upper) if context.splits_inputs else (np.empty((1, 0)),) * 2
        # Equal weights on the rows as they were written: in a turn contract, that cancels the probe.
        weights = context.goal.real / context.goal.scale
        duals = Duals.plain(
            weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-30), context.layout.hidden
        )
        box_lower, box_upper, lower, upper = (
            np.repeat(row, count, axis=0) for row in (*box, root.lower, root.upper)
        )
        index, sides = np.arange(count), np.zeros(lower.shape, np.int8)
        depth, bound = np.zeros(count, np.intp), np.full(count, -np.inf)
        return Nodes(index, index, depth, bound, box_lower, box_upper, lower, upper, sides, **vars(duals))

    def close_plain_roots(self) -> Nodes:
        """Close the cases that one pass of linear bounds rules out, and return the others' roots."""
        roots, context = self.roots(), self.context
        duals = Duals(roots.weights, roots.slopes, roots.multipliers)
        bound = evaluate(context.layout, context.goal, context.root, duals)
        closed = closes(bound, context.root)
        done = np.flatnonzero(closed)
        self.close(done, roots.depth[done], duals.take(done).table(context.goal.take(done)))
        return dataclasses.replace(roots, bound=bound.value).take(np.flatnonzero(~closed))

    def record(self, examined: Examined) -> None:
        self.close(examined.leaves, examined.leaf_depth, examined.duals)
        self.thin += examined.thin
        self.used_lp |= examined.used_lp
        self.seconds += examined.seconds
        self.node_s = examined.node_s
        if not (self.context.splits_inputs or self.context.layout.hidden):
            self.push(examined.open)  # time ran out before their LPs, and there is no neuron to split
        elif len(examined.open):
            self.push(self.split(examined.open, examined.variable, examined.point))

    def close(self, index: Indices, depth: Indices, duals: Table) -> None:
        self._leaves.append((index, duals))
        self.closed_share += float((0.5**depth).sum()) / len(self.context.goal.limits)
        self.proof_bytes += duals.values.nbytes + duals.present.nbytes + 64 * len(index)

    def split(self, nodes: Nodes, variable: Indices, point: Array) -> Nodes:
        """The two children of each node, side by side."""
        self._splits.append((nodes.index, variable, point, self.size + 2 * np.arange(len(nodes))))
        children = nodes.take(np.repeat(np.arange(len(nodes)), 2))
        children = dataclasses.replace(
            children, index=self.size + np.arange(len(children)), depth=children.depth + 1
        )
        self.size += len(children)
        box = (children.box_lower, children.box_upper)
        lower, upper = box if self.context.splits_inputs else (children.lower, children.upper)
        self.narrow(lower, upper, children.sides, variable, point)
        return children

    def narrow(self, lower: Array, upper: Array, sides: Sides, variable: Indices, point: Array) -> None:
        """Apply split k, in place, to rows 2k and 2k + 1 of the bounds of the inputs or neurons."""
        first = 2 * np.arange(len(variable))
        below, above = (first, variable), (first + 1, variable)
        upper[below], lower[above] = np.minimum(upper[below], point), np.maximum(lower[above], point)
        if not self.context.splits_inputs:
            sides[below], sides[above] = -1, 1
            self.implications.apply(
                np.where(point[:, None] == 0, 2 * variable[:, None] + [1, 0], -1).ravel(), lower, upper
            )

    def graft(self, stored: Tree, reopened: Indices) -> None:
        """Start from an earlier proof's tree, all of whose leaves still hold except the `reopened` ones."""
        self.size = len(stored.variable)
        splits, held = np.flatnonzero(stored.variable != LEAF), stored.variable == LEAF
        held[reopened] = False
        self._splits.append((splits, stored.variable[splits], stored.point[splits], stored.link[splits]))
        self._leaves.append((np.flatnonzero(held), stored.duals.take(stored.link[held])))

    def begin_under(self, nodes: int, implications: Implications, node_s: float) -> None:
        """Become the part of another tree under that many of its nodes. Deepest first, few stay open."""
        self.size, self.implications, self.node_s, self._deepest_first = nodes, implications, node_s, True

    def growth(self) -> Growth:
        left = [Nodes.join([chunk for _, _, chunk in self._open])] if self._open else []
        totals = self.closed_share, self.proof_bytes, self.thin, self.used_lp, self.seconds
        return Growth(self.size, self._splits, self._leaves, left, *totals)

    def join(self, under: Indices, growth: Growth) -> Indices:
        """Add what has grown under these nodes. Returns the number here of each of its nodes."""
        index: Indices = np.r_[under, self.size + np.arange(growth.size - len(under))]
        self.size += growth.size - len(under)
        self._splits += [(index[at], by, point, index[child]) for at, by, point, child in growth.splits]
        self._leaves += [(index[at], duals) for at, duals in growth.leaves]
        for nodes in growth.open:
            self.push(dataclasses.replace(nodes, index=index[nodes.index]))
        self.closed_share += growth.closed_share
        self.proof_bytes += growth.proof_bytes
        self.thin += growth.thin
        self.used_lp |= growth.used_lp
        self.seconds += growth.seconds
        return index

    def is_whole(self) -> bool:
        """Whether every node was split or closed, and only once. No running count is trusted."""
        settled = np.concatenate(
            [np.empty(0, np.intp), *(part[0] for part in (*self._splits, *self._leaves))]
        )
        return np.array_equal(np.sort(settled), np.arange(self.size))

    def push(self, nodes: Nodes) -> None:
        self.open_count += len(nodes)
        if not self._deepest_first and self.open_count * nodes.node_bytes > _WORST_FIRST_BYTES:
            self._deepest_first = True
            self._open = [(self._priority(chunk), order, chunk) for _, order, chunk in self._open]
            heapq.heapify(self._open)
        order = np.argsort(nodes.bound, kind="stable")
        for start in range(0, len(nodes), _CHUNK):
            chunk = nodes.take(order[start : start + _CHUNK])
            heapq.heappush(self._open, (self._priority(chunk), self._pushed, chunk))
            self._pushed += 1

    def batch_size(self) -> int:
        """Enough nodes to hide the cost of a call, and few enough to stay near the processor's cache."""
        return int(np.clip(BATCH_S / max(self.node_s, 1e-9), 2, 512))

    def pop(self, most: int) -> Nodes:
        parts, count = [], 0
        while self._open and count < most:
            priority, order, chunk = heapq.heappop(self._open)
            if len(chunk) > most - count:
                heapq.heappush(self._open, (priority, order, chunk.take(slice(most - count, None))))
                chunk = chunk.take(slice(most - count))
            parts.append(chunk)
            count += len(chunk)
        self.open_count -= count
        return Nodes.join(parts)

    def _priority(self, chunk: Nodes) -> float:
        return -float(chunk.depth.max()) if self._deepest_first else float(chunk.bound[0])

    def worst_bound(self) -> float:
        return min((float(chunk.bound.min()) for _, _, chunk in self._open), default=0.0)

    def claim(self, region: Region) -> Claim:
        variable, point, link = np.full(self.size, LEAF), np.zeros(self.size), np.zeros(self.size, np.intp)
        for index, *values in self._splits:
            variable[index], point[index], link[index] = values
        leaves = np.concatenate([np.empty(0, np.intp), *(index for index, _ in self._leaves)])
        link[leaves] = np.arange(len(leaves))
        width = self.context.goal.rows + 2 * self.context.layout.hidden
        return Claim(
            start=0,
            stop=len(self.context.layout.layers),
            lower=region.lower,
            upper=region.upper,
            cases=region.cases,
            splits_inputs=self.context.splits_inputs,
            root_slopes=self.root_slopes,
            implications=self.implications.lemmas(),
            tree=Tree(variable, point, link, Table.join(width, [duals for _, duals in self._leaves])),
            exact=self.thin > 0,
        )
