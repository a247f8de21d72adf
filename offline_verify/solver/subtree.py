"""A worker's share of a search: it grows the subtrees under some open nodes for a while."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import time
from dataclasses import dataclass

import numpy as np

from offline_verify.certificate import Lemmas
from offline_verify.solver.implications import Implications
from offline_verify.solver.root import no_lemmas
from offline_verify.solver.step import Context, Examined, Nodes, examine
from offline_verify.solver.tree import GrowingTree, Growth

ATTACK_EVERY = 6  # batches
_MOST_BYTES = 32 << 20  # in one answer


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
            enough = time.monotonic() > started + terms.slice_s or held_bytes > _MOST_BYTES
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
