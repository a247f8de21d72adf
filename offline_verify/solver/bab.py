"""Branch and bound: the complete search of a problem, region by region."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from lapproof.offline_verify.audit.counterexample import confirm
from lapproof.offline_verify.solver.batch import Context, Examined, examine
from lapproof.offline_verify.solver.layout import Layout, PaddedSpec
from lapproof.offline_verify.solver.parallel import ATTACK_EVERY, Sharing, Terms, keep_freed_memory
from lapproof.offline_verify.solver.pgd import opening_attack
from lapproof.offline_verify.solver.root import no_lemmas, optimised_root, plain_root
from lapproof.offline_verify.solver.tree import GrowingTree
from lapproof.offline_verify.spec.certificate import Argument, Certificate, Claim
from lapproof.offline_verify.spec.network import Array
from lapproof.offline_verify.spec.outcome import Outcome, Proved, Unknown, Violated
from lapproof.offline_verify.spec.problem import Problem, Region
from lapproof.offline_verify.workers import Workers
from lapproof.progress import Progress

FEW_INPUTS = 16  # up to here, splitting inputs is tried first
MANY_INPUTS = 64  # beyond this it is not tried at all
MAX_PROOF_BYTES = 600 << 20
_ALONE_S = 0.08  # a search that ends sooner is not worth starting workers for
_HEAD_START_S = 1.5  # before the second kind of splitting gets any time
_FOLLOWER_SHARE = 0.15
_TELL_EVERY_S = 0.25
TOO_LARGE = f"the proof grew past {MAX_PROOF_BYTES >> 20} MB"

Splits = Literal["auto", "inputs", "neurons", "none"]
Result = Claim | Violated | Unknown


@dataclass(frozen=True)
class Budget:
    deadline: float = math.inf  # on `time.monotonic`
    workers: Workers = field(default_factory=lambda: Workers(1))
    splits: Splits = "auto"
    seed: int = 0
    proof_bytes: int = MAX_PROOF_BYTES  # what is left of the whole file's room
    watch: Callable[[Search], None] = lambda search: None  # called now and then, when its bounds hold

    def within(self, seconds: float) -> Budget:
        return replace(self, deadline=min(self.deadline, time.monotonic() + seconds))


class Search:
    """`begin` does the quick work and may settle the region; `finish` does the rest."""

    def __init__(self, problem: Problem, region: Region, effort: Budget) -> None:
        self.problem, self.region, self.effort = problem, region, effort
        keep_freed_memory()
        goal = PaddedSpec.of(region.cases, problem.network.layers)
        self.layout = Layout.of(problem.network.layers, problem.float32, goal.rows)
        with np.errstate(all="ignore"):
            self.goal = goal.balanced(problem.network, region.lower, region.upper)
        self.trees: list[GrowingTree] = []
        self.method = "linear bounds"
        self._free_inputs = int(np.count_nonzero(region.lower < region.upper))
        self.closest = math.inf  # the least excess of any point tried
        self.floor = -math.inf  # a margin that has been proved
        self._batches = ATTACK_EVERY - 3
        self._sharing = Sharing(effort.workers)

    def run(self) -> Result:
        return self.begin() or self.finish()

    def begin(self) -> Result | None:
        with np.errstate(all="ignore"):
            inputs = self.effort.splits == "inputs" or (
                self.effort.splits == "auto" and self._free_inputs <= FEW_INPUTS
            )
            root = plain_root(self.layout, self.region.lower, self.region.upper)
            tree = GrowingTree(Context(self.layout, self.goal, root, inputs), no_lemmas(self.layout.hidden))
            self.trees = [tree]
            roots = tree.close_plain_roots()
            if not len(roots):
                return self._claim(tree)
            tree.push(roots)
            self._tell()
            if found := self.attack():
                return found
            self._tell()
            return None

    def attack(self) -> Violated | None:
        region, effort = self.region, self.effort
        with np.errstate(all="ignore"):
            x, excess = opening_attack(
                self.layout, self.goal, region.lower, region.upper, effort.seed, effort.deadline
            )
            self.closest = min(self.closest, float(excess[0]))
            return self.confirm(x[excess <= 0], "attack")

    def finish(self, fresh: bool = True) -> Result:
        """Without `fresh`, go on from the tree in `trees` as it is."""
        try:
            with np.errstate(all="ignore"):
                if fresh and not self.trees[0].context.splits_inputs and len(self.layout.spans) > 1:
                    self.trees = [self._with_roots(False)]
                return self._branch()
        finally:
            self._sharing.cancel()

    def new_tree(self, inputs: bool) -> GrowingTree:
        box = self.region.lower, self.region.upper
        if inputs:
            root, slopes = plain_root(self.layout, *box), no_lemmas(self.layout.hidden)
        else:
            root, slopes = optimised_root(self.layout, *box, self.effort.deadline)
        return GrowingTree(Context(self.layout, self.goal, root, inputs), slopes)

    def _with_roots(self, inputs: bool) -> GrowingTree:
        tree = self.new_tree(inputs)
        tree.push(tree.roots())
        return tree

    def _branch(self) -> Result:
        started, told_s, workers = time.monotonic(), 0.0, self.effort.workers
        at_hand = workers.started and not workers.remote
        while True:
            for tree in self.trees:
                if not tree.open_count and not self._sharing.bounds(tree):
                    return self._claim(tree)
            if stop := self._reason_to_stop():
                return stop
            if (lasted_s := time.monotonic() - started) > told_s + _TELL_EVERY_S:
                told_s = lasted_s
                self._tell()
            if len(self.trees) == 1 and lasted_s > _HEAD_START_S and self._both_kinds_may_work():
                self.trees.append(self._with_roots(not self.trees[0].context.splits_inputs))
            shared = workers.parallel and (at_hand or lasted_s > _ALONE_S)
            for tree, examined in self._share_out(lasted_s) if shared else self._work_alone():
                tree.record(examined)
                self.method = _method(tree)
                self.closest = min(self.closest, examined.closest)
                if found := self.confirm(examined.suspects, self.method):
                    return found

    def _both_kinds_may_work(self) -> bool:
        return self.effort.splits == "auto" and 0 < self._free_inputs <= MANY_INPUTS

    def _next_tree(self) -> GrowingTree | None:
        """The tree that has closed more of its region gets most of the time."""
        leader = max(self.trees, key=lambda tree: tree.closed_share)
        waiting = [tree for tree in self.trees if tree.open_count]
        return min(waiting, key=lambda t: t.seconds / (1 if t is leader else _FOLLOWER_SHARE), default=None)

    def _work_alone(self) -> list[tuple[GrowingTree, Examined]]:
        tree = self._next_tree()
        assert tree is not None
        terms, nodes = self._terms(tree), tree.pop(tree.batch_size())
        self._batches += 1
        return [(tree, examine(tree.context, nodes, terms.time_left_s, terms.attack_seed()))]

    def _terms(self, tree: GrowingTree) -> Terms:
        return Terms(self.effort.deadline - time.monotonic(), 0, tree.node_s, self.effort.seed, self._batches)

    def _share_out(self, lasted_s: float) -> list[tuple[GrowingTree, Examined]]:
        while (tree := self._next_tree()) and self._sharing.hand_out(tree, self._terms(tree), lasted_s):
            self._batches += 1
        if not self._sharing.busy:
            return self._work_alone()
        return self._sharing.take_back(min(self.effort.deadline - time.monotonic(), _TELL_EVERY_S))

    def confirm(self, suspects: Array, method: str) -> Violated | None:
        for x in suspects[:12]:
            found = confirm(self.problem, self.region, x, method)
            if found or time.monotonic() > self.effort.deadline:
                return found
        return None

    def _reason_to_stop(self) -> Unknown | None:
        if time.monotonic() > self.effort.deadline:
            return self._unknown("the time limit was reached", timed_out=True)
        if sum(tree.proof_bytes for tree in self.trees) > self.effort.proof_bytes:
            return self._unknown(TOO_LARGE)
        if self.effort.splits == "none" and self.trees[0].size > len(self.region.cases):
            return self._unknown("bounds alone do not settle it")
        return None

    def _tell(self) -> None:
        def worst(tree: GrowingTree) -> float:  # thin leaves are unproved
            return -math.inf if tree.thin else min([tree.worst_bound(), *self._sharing.bounds(tree)])

        self.floor = max(self.floor, *map(worst, self.trees))
        self.effort.watch(self)

    def _unknown(self, reason: str, timed_out: bool = False) -> Unknown:
        self._tell()
        margins = (self.floor, self.closest)
        return Unknown(reason, self.method, timed_out, *(m if math.isfinite(m) else None for m in margins))

    def _claim(self, tree: GrowingTree) -> Result:
        if not tree.is_whole():
            return Unknown("the result of a subtree was lost or counted twice", self.method)
        self._tell()
        claim = tree.claim(self.region)
        if not tree.thin:
            return claim
        # Some leaves are too close to call in floating point. Rational arithmetic has no such doubt.
        from lapproof.offline_verify.audit.claims import Rejected, check_claim

        with contextlib.suppress(Rejected):
            check_claim(self.problem.network, claim, self.problem.float32)
            self.method = "exact arithmetic"
            return claim
        return self._unknown(_TOO_CLOSE)


_TOO_CLOSE = "the margin is smaller than rounding error, and no point near it is unsafe when run again"


def _method(tree: GrowingTree) -> str:
    if tree.size == len(tree.context.goal.limits):
        return "linear programme" if tree.used_lp else "optimised linear bounds"
    return "input splitting" if tree.context.splits_inputs else "neuron splitting"


class SearchProgress:
    """Give `note` to `Budget.watch`."""

    def __init__(self, problem: Problem, progress: Progress) -> None:
        self._problem, self._progress = problem, progress
        self._floors = dict.fromkeys(problem.regions, -math.inf)
        self._closed: dict[Region, float] = {}
        self._closed_in_all, self._closest, self._method = 0.0, math.inf, "search"

    def note(self, search: Search) -> None:
        region = search.region
        if region not in self._floors or search.problem.network is not self._problem.network:
            return  # a link, a margin or some other problem that was derived from this one
        self._floors[region] = max(self._floors[region], search.floor)
        self._closest, self._method = min(self._closest, search.closest), search.method
        closed = max(tree.closed_share for tree in search.trees)
        self._closed_in_all += closed - self._closed.get(region, 0.0)
        self._closed[region] = closed
        self._progress("Per cent closed", int(100 * self._closed_in_all / len(self._floors)), 100)

    def timed_out(self) -> Unknown:
        margins = min(self._floors.values(), default=-math.inf), self._closest
        known = (margin if math.isfinite(margin) else None for margin in margins)
        return Unknown("the time limit was reached", self._method, True, *known)


_BY_STRENGTH = (
    "linear bounds",
    "optimised linear bounds",
    "linear programme",
    "input splitting",
    "neuron splitting",
    "exact arithmetic",
)


def solve(problem: Problem, effort: Budget) -> Outcome:
    """Every region gets the quick methods before any gets the slow ones, since one witness ends it all."""
    results: list[Result | Search] = []
    methods = {_BY_STRENGTH[0]}
    for region in problem.regions:
        if time.monotonic() > effort.deadline:
            return Unknown("the time limit was reached", _BY_STRENGTH[0], timed_out=True)
        search = Search(problem, region, effort)
        results.append(search.begin() or search)
        if isinstance(found := results[-1], Violated):
            return found
    room = effort.proof_bytes - sum(each.stored_bytes for each in results if isinstance(each, Claim))
    for index, pending in enumerate(results):
        if isinstance(pending, Search):
            pending.effort = dataclasses.replace(effort, proof_bytes=room)
            result = results[index] = pending.finish()
            room -= result.stored_bytes if isinstance(result, Claim) else 0
            methods.add(pending.method)
            if isinstance(result, Violated) or (isinstance(result, Unknown) and result.timed_out):
                return _with_later_regions(result, results[index + 1 :])
    if unknown := [result for result in results if isinstance(result, Unknown)]:
        return unknown[0]
    if room < 0:
        return Unknown(TOO_LARGE, max(methods, key=_BY_STRENGTH.index))
    arguments = tuple(Argument("direct", (claim,)) for claim in results if isinstance(claim, Claim))
    return Proved(Certificate(arguments, problem.float32), max(methods, key=_BY_STRENGTH.index))


def _with_later_regions(result: Violated | Unknown, later: list[Result | Search]) -> Violated | Unknown:
    """The margin proved so far must hold for the regions that never had their turn as well."""
    if isinstance(result, Violated) or result.margin_at_least is None:
        return result
    bounds = [each.floor for each in later if isinstance(each, Search)]
    least = min([result.margin_at_least, *bounds])
    return dataclasses.replace(result, margin_at_least=least if math.isfinite(least) else None)
