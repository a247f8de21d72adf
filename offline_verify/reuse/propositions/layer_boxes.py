"""Reusing state abstractions (Cheng and Yan): Propositions 1, 2, 4 and 5, and the repair of section IV-C.

The stored claims form a chain. The box of the one that starts at layer k is the paper's S_k.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from itertools import combinations, pairwise

from lapproof.offline_verify.reuse.containment import contains_box, rules_out
from lapproof.offline_verify.reuse.propositions.state_abstraction import Link, next_box, prove_links
from lapproof.offline_verify.reuse.task import ReuseTask
from lapproof.offline_verify.solver.deadline import check_deadline
from lapproof.offline_verify.solver.ibp import Interval
from lapproof.offline_verify.solver.result import Inconclusive
from lapproof.offline_verify.spec.certificate import Argument, Claim
from lapproof.offline_verify.spec.transforms import on_outputs

_ROOMY_PAD, _TIGHT_PAD = 0.02, 1e-6  # around a box that replaces a stored one, in its own widths
_MAX_SKIPPED = 3  # stored boxes that one link of Proposition 5 may pass over


def by_second_layer(task: ReuseTask) -> Argument:
    """Proposition 1: the first two layers take the enlarged domain into S_2."""
    chain = _Chain(task)
    task.require_same_network()
    if 2 not in chain.boxes:
        raise Inconclusive("the stored proof has no box after layer 2")
    return _joined(chain.prove([chain.link(0, 2), *chain.links_from(2)]))


def by_later_layer(task: ReuseTask) -> Argument:
    """Proposition 2: new boxes up to some layer j, and the next layer takes S'_j into S_j+1."""
    chain = _Chain(task)
    task.require_same_network()
    return chain.rejoin(0)


def by_single_layers(task: ReuseTask) -> Argument:
    """Proposition 4: each layer of the new network takes one stored box into the next."""
    chain = _Chain(task)
    if len(chain.cuts) <= chain.depth:
        raise Inconclusive("the stored proof does not have a box after every layer")
    return _joined(chain.prove(chain.links_from(0)))


def by_several_layers(task: ReuseTask) -> Argument:
    """Proposition 5: some of the stored boxes still link up. All short links are tried, to keep the most."""
    chain = _Chain(task)
    spans = [
        (start, stop)
        for (first, start), (last, stop) in combinations(enumerate(chain.cuts), 2)
        if last - first <= _MAX_SKIPPED + 1 and (start, stop) != (0, chain.depth)
    ]
    results = dict(zip(spans, chain.prove([chain.link(*span) for span in spans]), strict=True))
    paths: dict[int, list[Claim]] = {0: []}  # the longest from the domain to each cut
    for (start, stop), result in results.items():
        if start in paths and isinstance(result, Claim) and len(paths[start]) >= len(paths.get(stop, [])):
            paths[stop] = [*paths[start], result]
    if chain.depth in paths:
        return _joined(paths[chain.depth])
    reasons = _reasons([result for (start, _), result in results.items() if start in paths])
    raise Inconclusive(reasons[-1] if reasons else "the stored proof has no box between input and output")


def by_repair(task: ReuseTask) -> Argument:
    """Section IV-C: the first box that broke is replaced, and so on until the old proof covers it again.

    Failing that, the sub-network from the last box that held is searched.
    """
    chain = _Chain(task)
    links = chain.links_from(0)
    results = chain.prove(links)
    broken = next((index for index, result in enumerate(results) if isinstance(result, str)), None)
    if broken is None:
        return _joined(results)
    try:
        return chain.rejoin(links[broken].start)
    except Inconclusive:
        if broken == 0:  # that sub-network is the whole, which is for a full search
            raise
    return _joined([*results[:broken], *chain.prove([chain.link(links[broken].start, chain.depth)])])


class _Chain:
    """The stored boxes, with the new region before them and the new property after."""

    def __init__(self, task: ReuseTask) -> None:
        if task.stored.rule != "chain" or task.stored.summed:
            raise Inconclusive("the stored proof has no state abstractions")
        check_deadline(task.budget.deadline)
        claims = task.stored.claims
        self.task, self.depth = task, len(task.problem.network.layers)
        self.cuts = [0, *(claim.stop for claim in claims)]
        joined = [claim.start for claim in claims] == self.cuts[:-1] and self.cuts[-1] == self.depth
        rising = all(start < stop for start, stop in pairwise(self.cuts))
        if not (joined and rising and all(map(self._fits, claims))):
            raise Inconclusive("the stored proof is for a network of another shape")
        self.stored = {claim.start: claim for claim in claims}
        self.boxes = {claim.start: (claim.lower, claim.upper) for claim in claims}
        self.boxes[0] = task.region.lower, task.region.upper
        self.unsafe = {claim.stop: claim.cases for claim in claims}  # at a cut, leaving its box
        self.unsafe[self.depth] = tuple(map(on_outputs, task.region.cases))

    def _fits(self, claim: Claim) -> bool:
        """Whether the claim's box and disjuncts have the sizes of this network's layers."""
        layers = self.task.problem.network.layers
        inputs, outputs = layers[claim.start].weight.shape[1], layers[claim.stop - 1].size
        fitting = [
            disjunct.inputs is None and disjunct.outputs.shape[1] == outputs for disjunct in claim.cases
        ]
        return len(claim.lower) == inputs and bool(fitting) and all(fitting)

    def link(self, start: int, stop: int, box: Interval | None = None) -> Link:
        """The link between two cuts, from the stored box or the given one."""
        return Link(start, stop, *(box or self.boxes[start]), self.unsafe[stop])

    def links_from(self, cut: int) -> list[Link]:
        """The links between successive cuts, from that one on."""
        return [self.link(start, stop) for start, stop in pairwise(self.cuts) if start >= cut]

    def prove(self, links: Sequence[Link]) -> list[Claim | str]:
        """The results of `prove_links`. A stored claim that already says as much is taken as it is."""
        known = [self._stored_claim(link) for link in links]
        new = [link for link, claim in zip(links, known, strict=True) if claim is None]
        proved = iter(prove_links(self.task.problem, new, self.task.budget))
        return [claim or next(proved) for claim in known]

    def _stored_claim(self, link: Link) -> Claim | None:
        claim = self.stored.get(link.start)
        if claim is None or claim.stop != link.stop or not self.task.same_network:
            return None
        says_as_much = contains_box(claim, link.lower, link.upper) and rules_out(claim, link.disjuncts)
        return claim if says_as_much else None

    def rejoin(self, start: int) -> Argument:
        """The proof with a new box after each layer from `start`, until one maps into a stored box."""
        with contextlib.suppress(Inconclusive):
            return self._rejoin(start, _ROOMY_PAD)
        return self._rejoin(start, _TIGHT_PAD)

    def _rejoin(self, start: int, pad: float) -> Argument:
        before = [link for link in self.links_from(0) if link.stop <= start]
        box, why_not = self.boxes[start], "no layer is left in which to rejoin the stored boxes"
        for layer in range(start + 1, self.depth):
            link, box = next_box(self.task.problem, layer - 1, layer, box, pad, self.task.budget.deadline)
            before.append(link)
            if layer + 1 in self.unsafe:
                after = self.prove([self.link(layer, layer + 1, box), *self.links_from(layer + 1)])
                reasons = _reasons(after)
                if not reasons:
                    return _joined([*self.prove(before), *after])
                why_not = reasons[0]
        raise Inconclusive(why_not)


def _reasons(results: Sequence[Claim | str]) -> list[str]:
    return [result for result in results if isinstance(result, str)]


def _joined(results: Sequence[Claim | str]) -> Argument:
    """The chain of these links' claims. `Inconclusive` for the first that has none."""
    if reasons := _reasons(results):
        raise Inconclusive(reasons[0])
    return Argument("chain", tuple(result for result in results if isinstance(result, Claim)))
