"""Reusing state abstractions: Propositions 1, 2, 4 and 5, and the repair of section IV-C.

The stored claims form a chain. The box of the one that starts at layer k is the paper's S_k.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from itertools import combinations, pairwise

from lapproof.offline_verify.reuse.propositions.state_abstraction import Link, next_box, prove_links
from lapproof.offline_verify.reuse.task import ReuseTask, covers, holds_box
from lapproof.offline_verify.solver.result import Inconclusive
from lapproof.offline_verify.spec.certificate import Argument, Claim
from lapproof.offline_verify.spec.network import Array
from lapproof.offline_verify.spec.transforms import on_outputs

_NEW_PADS = (0.02, 1e-6)  # around a box that replaces a stored one
_MAX_SKIPPED = 3  # stored boxes that one link of Proposition 5 may pass over


class _Chain:
    """The stored boxes, with the new region before them and the new property after."""

    def __init__(self, task: ReuseTask) -> None:
        self.task, self.depth = task, len(task.problem.network.layers)
        claims = task.stored.claims
        if task.stored.rule != "chain" or task.stored.summed:
            raise Inconclusive("the stored proof has no state abstractions")
        self.cuts = [0, *(claim.stop for claim in claims)]
        joined = [claim.start for claim in claims] == self.cuts[:-1] and self.cuts[-1] == self.depth
        if not (joined and all(a < b for a, b in pairwise(self.cuts)) and all(map(self._fits, claims))):
            raise Inconclusive("the stored proof is for a network of another shape")
        self.stored = {claim.start: claim for claim in claims}
        self.boxes = {claim.start: (claim.lower, claim.upper) for claim in claims} | {
            0: (task.region.lower, task.region.upper)
        }
        self.cases = {claim.stop: claim.cases for claim in claims} | {
            self.depth: tuple(map(on_outputs, task.region.cases))
        }

    def _fits(self, claim: Claim) -> bool:
        layers = self.task.problem.network.layers
        inputs, outputs = layers[claim.start].weight.shape[1], layers[claim.stop - 1].size
        return len(claim.lower) == inputs and {outputs} == {
            case.outputs.shape[1] if case.inputs is None else None for case in claim.cases
        }

    def link(self, start: int, stop: int, box: tuple[Array, Array] | None = None) -> Link:
        return Link(start, stop, *(box or self.boxes[start]), self.cases[stop])

    def prove(self, links: Sequence[Link]) -> list[Claim | str]:
        """A stored claim that already says as much is taken as it is."""
        known = [self._known(link) for link in links]
        proved = iter(
            prove_links(
                self.task.problem, [k for k, c in zip(links, known, strict=True) if not c], self.task.effort
            )
        )
        return [claim or next(proved) for claim in known]

    def _known(self, link: Link) -> Claim | None:
        claim = self.stored.get(link.start) if self.task.same_network else None
        fits = (
            claim
            and claim.stop == link.stop
            and holds_box(claim, link.lower, link.upper)
            and covers(claim, link.cases)
        )
        return claim if fits else None

    def links_from(self, start: int) -> list[Link]:
        return [self.link(a, b) for a, b in pairwise(self.cuts) if a >= start]

    def argument(self, links: Sequence[Link]) -> Argument:
        return _joined(self.prove(links))

    def rejoin(self, start: int) -> Argument:
        """From the box at `start`, make a new box after each layer until one maps into a stored box."""
        for pad in _NEW_PADS[:-1]:
            with contextlib.suppress(Inconclusive):
                return self._rejoin(start, pad)
        return self._rejoin(start, _NEW_PADS[-1])

    def _rejoin(self, start: int, pad: float) -> Argument:
        before = [link for link in self.links_from(0) if link.stop <= start]
        box, gap = self.boxes[start], "no layer is left in which to rejoin the stored boxes"
        for layer in range(start + 1, self.depth):
            link, low, high = next_box(self.task.problem, layer - 1, layer, box, pad)
            before, box = [*before, link], (low, high)
            if layer + 1 in self.cases:
                after = self.prove([self.link(layer, layer + 1, box), *self.links_from(layer + 1)])
                if not (gaps := [each for each in after if isinstance(each, str)]):
                    return _joined([*self.prove(before), *after])
                gap = gaps[0]
        raise Inconclusive(gap)


def _joined(results: Sequence[Claim | str]) -> Argument:
    if gaps := [result for result in results if isinstance(result, str)]:
        raise Inconclusive(gaps[0])
    return Argument("chain", tuple(result for result in results if isinstance(result, Claim)))


def by_second_layer(task: ReuseTask) -> Argument:
    """Proposition 1: the first two layers take the enlarged domain into S_2."""
    chain = _Chain(task)
    task.need_same_network()
    if 2 not in chain.boxes:
        raise Inconclusive("the stored proof has no box after layer 2")
    return chain.argument([chain.link(0, 2), *chain.links_from(2)])


def by_later_layer(task: ReuseTask) -> Argument:
    """Proposition 2: new boxes up to some layer j, and the next layer takes S'_j into S_j+1."""
    chain = _Chain(task)
    task.need_same_network()
    return chain.rejoin(0)


def by_single_layers(task: ReuseTask) -> Argument:
    """Proposition 4: each layer of the new network takes one stored box into the next."""
    chain = _Chain(task)
    if len(chain.cuts) <= chain.depth:
        raise Inconclusive("the stored proof does not have a box after every layer")
    return chain.argument(chain.links_from(0))


def by_several_layers(task: ReuseTask) -> Argument:
    """Proposition 5: keep some of the stored boxes. All short links are tried, and the most boxes kept."""
    chain = _Chain(task)
    spans = [
        (chain.cuts[a], chain.cuts[b])
        for a, b in combinations(range(len(chain.cuts)), 2)
        if b - a <= _MAX_SKIPPED + 1
    ]
    spans = [span for span in spans if span != (0, chain.depth)]
    results = dict(zip(spans, chain.prove([chain.link(*span) for span in spans]), strict=True))
    paths: dict[int, list[Claim | str]] = {0: []}
    for (start, stop), result in results.items():
        if start in paths and isinstance(result, Claim) and len(paths[start]) >= len(paths.get(stop, [])):
            paths[stop] = [*paths[start], result]
    if chain.depth in paths:
        return _joined(paths[chain.depth])
    gaps = [gap for (start, _), gap in results.items() if start in paths and isinstance(gap, str)]
    raise Inconclusive(gaps[-1] if gaps else "the stored proof has no box between input and output")


def by_repair(task: ReuseTask) -> Argument:
    """Section IV-C: replace the first box that broke and go on until the old proof covers it again.

    Failing that, search the sub-network from the last box that held.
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
        if not broken:
            raise
    return _joined([*results[:broken], *chain.prove([chain.link(links[broken].start, chain.depth)])])
