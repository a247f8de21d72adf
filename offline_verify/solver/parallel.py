"""Parallel branch and bound: workers grow the subtrees under a search's open nodes."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import time
from dataclasses import dataclass

import numpy as np

from lapproof.offline_verify.solver.batch import Context, Examined, Nodes, examine
from lapproof.offline_verify.solver.implications import Implications
from lapproof.offline_verify.solver.root import no_lemmas
from lapproof.offline_verify.solver.tree import BATCH_S, GrowingTree, Growth
from lapproof.offline_verify.spec.certificate import Lemmas
from lapproof.offline_verify.workers import Shared, Task, Workers

ATTACK_EVERY = 6  # batches
_MAX_BYTES = 32 << 20  # in one answer


@dataclass(frozen=True)
class Terms:
    time_left_s: float  # of the whole search
    slice_s: float  # after which no further batch is begun
    node_s: float  # what a node has cost lately
    seed: int
    batch: int  # the number of the first

    def attack_seed(self, later: int = 0) -> int | None:
        return None if (self.batch + later) % ATTACK_EVERY else self.seed + self.batch + later


@dataclass(frozen=True, eq=False)
class Subtrees:
    growth: Growth
    learnt: Lemmas  # the implications that it relies on, besides those it was given
    last: Examined  # whose open nodes are yet to be split. Its `closest` is that of all batches


def grow(context: Context, implications: Implications | None, nodes: Nodes, terms: Terms) -> Subtrees:
    """Without `implications` nothing can be split, and one batch is examined."""
    keep_freed_memory()
    started, closest = time.monotonic(), np.inf
    tree = GrowingTree(context, no_lemmas(context.layout.hidden))
    tree.begin_under(len(nodes), implications or tree.implications, terms.node_s)
    nodes = dataclasses.replace(nodes, index=np.arange(len(nodes)))
    with np.errstate(all="ignore"):
        for batch in itertools.count():
            time_left_s = started + terms.time_left_s - time.monotonic()
            examined = examine(context, nodes, time_left_s, terms.attack_seed(batch))
            closest = min(closest, examined.closest)
            held_bytes = tree.proof_bytes + tree.open_count * nodes.node_bytes
            enough = time.monotonic() > started + terms.slice_s or held_bytes > _MAX_BYTES
            closed = not (tree.open_count or len(examined.open))
            if implications is None or enough or closed or len(examined.suspects):
                break
            tree.record(examined)
            nodes = tree.pop(tree.batch_size())
    return Subtrees(tree.growth(), tree.implications.lemmas(), dataclasses.replace(examined, closest=closest))


@functools.cache
def keep_freed_memory() -> None:
    """Otherwise a third of the time goes on page faults, as temporary arrays go back to the system.

    Once glibc has seen a block of this size freed, it keeps smaller ones for reuse.
    """
    np.empty(30 << 20, np.uint8)


_SLICE_SHARE = 1 / 12  # of the search so far, which bounds what waiting for the last task can cost
_LONGEST_SLICE_S = 12.0
_REMOTE_SLICE_S = 0.2  # at least: some ten round trips
_CLIENT_S = 0.025  # a task's cost to the client, which has to serve every worker within a slice


@dataclass(frozen=True, eq=False)
class _Lent:
    tree: GrowingTree
    nodes: Nodes
    bound: float


class Sharing:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._lent: dict[Task[Subtrees], _Lent] = {}
        self._contexts: dict[GrowingTree, Shared[Context]] = {}
        self._implications: dict[GrowingTree, tuple[float, int, Shared[Implications]]] = {}

    def bounds(self, tree: GrowingTree) -> list[float]:
        """The worst bound in each of the tree's tasks."""
        return [lent.bound for lent in self._lent.values() if lent.tree is tree]

    def hand_out(self, tree: GrowingTree, terms: Terms, lasted_s: float) -> bool:
        """False if no worker needs more now."""
        count, batch, remote = self._workers.count, tree.batch_size(), self._workers.remote
        idle = count - len(self._lent)
        if idle < -(count // 4) or (idle <= 0 and tree.open_count < batch):
            return False  # a few tasks wait for the next free workers, but only full ones
        if not (self._lent or remote) and tree.open_count < min(16, batch):
            return False
        nodes = tree.pop(min(batch, math.ceil(tree.open_count / max(idle, 1))))
        least_s = max(_REMOTE_SLICE_S, 2 * _CLIENT_S * count) if remote else _CLIENT_S * count
        slice_s = min(max(_SLICE_SHARE * lasted_s, least_s), _LONGEST_SLICE_S)
        if tree.open_count < batch:  # the others will soon need what this one opens
            slice_s = remote * _REMOTE_SLICE_S / 2
        if tree not in self._contexts:
            self._contexts[tree] = self._workers.share(tree.context)
        implications = self._known(tree, lasted_s) if slice_s > BATCH_S else None
        terms = dataclasses.replace(terms, slice_s=slice_s)
        task = self._workers.submit(grow, self._contexts[tree], implications, nodes, terms)
        self._lent[task] = _Lent(tree, nodes, float(nodes.bound.min()))
        return True

    def take_back(self, timeout_s: float) -> list[tuple[GrowingTree, Examined]]:
        """Join what has been grown, up to each task's last batch, which is for the caller to record."""
        results = []
        for task in self._workers.wait(self._lent, timeout_s):
            lent, grown = self._lent.pop(task), task.result()
            tree = lent.tree
            if tree.implications.merge(grown.learnt):
                results.append((tree, grown.last.renumbered(tree.join(lent.nodes.index, grown.growth))))
            else:
                tree.push(lent.nodes)
                self._implications.pop(tree, None)  # so that the next task is given ours
        return results

    @property
    def busy(self) -> bool:
        return bool(self._lent)

    def cancel(self) -> None:
        self._workers.cancel(self._lent)

    def _known(self, tree: GrowingTree, lasted_s: float) -> Shared[Implications]:
        """The tree's implications, sent anew when there are more and the search has aged by a quarter."""
        at_s, count, shared = self._implications.get(tree, (0.0, 0, None))
        if shared is None or (tree.implications.count > count and lasted_s > 1.25 * at_s):
            shared = self._workers.share(tree.implications.snapshot())
            self._implications[tree] = lasted_s, tree.implications.count, shared
        return shared
