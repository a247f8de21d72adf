"""State abstractions: a box for a layer's output, and the proofs that one box maps into the next."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lapproof.offline_verify.solver.bab import Budget, Result, Search
from lapproof.offline_verify.solver.output_bounds import ibp_bounds, symbolic_bounds
from lapproof.offline_verify.solver.result import Inconclusive
from lapproof.offline_verify.spec.certificate import Argument, Claim
from lapproof.offline_verify.spec.network import Array, Layer
from lapproof.offline_verify.spec.outcome import Unknown, Violated
from lapproof.offline_verify.spec.problem import Disjunct, Problem, Region
from lapproof.offline_verify.spec.transforms import at_most, on_outputs, sliced
from lapproof.offline_verify.workers import Workers

LINK_S = 2.0  # for the search of one link; a link is meant to be much easier than the whole
PADS = (0.5, 0.25, 0.1, 0.03, 0.01, 1e-3, 1e-6)  # room left around each box, in its own widths


@dataclass(frozen=True, eq=False)
class Link:
    """Layers `start` to `stop` take the box clear of the cases."""

    start: int
    stop: int
    lower: Array
    upper: Array
    cases: tuple[Disjunct, ...]


def prove_links(problem: Problem, links: Sequence[Link], effort: Budget) -> list[Claim | str]:
    """For each link its claim, or the gap that stopped it. Those that need a search run in parallel."""
    parts = [
        Problem(
            sliced(problem.network, k.start, k.stop), (Region(k.lower, k.upper, k.cases),), problem.float32
        )
        for k in links
    ]
    results = [Search(part, part.regions[0], effort).begin() for part in parts]
    slow = [index for index, result in enumerate(results) if result is None]
    seconds = min(LINK_S, (effort.deadline - time.monotonic()) / max(len(slow), 1))
    workers = effort.workers if len(slow) > 1 else Workers(1)
    for number, result in workers.as_finished(_search, [parts[index] for index in slow], seconds):
        results[slow[number]] = result
    return [
        _placed(link, result, len(problem.network.layers))
        for link, result in zip(links, results, strict=True)
    ]


def _search(part: Problem, seconds: float) -> Result:
    return Search(part, part.regions[0], Budget(time.monotonic() + seconds)).run()


def _placed(link: Link, result: Result | None, depth: int) -> Claim | str:
    if isinstance(result, Claim):
        return dataclasses.replace(result, start=link.start, stop=link.stop)
    source = f"the box after layer {link.start}" if link.start else "the domain"
    target = (
        "the output breaks the property" if link.stop == depth else f"layer {link.stop} leaves its stored box"
    )
    if isinstance(result, Violated):
        excess = [case.outputs @ result.outputs - case.limits for case in link.cases]
        return f"from {source}, {target} by {-min(float(rows.max(initial=-np.inf)) for rows in excess):.3g}"
    assert isinstance(result, Unknown)
    return f"from {source}, it is not known whether {target}: {result.reason}"


def next_box(
    problem: Problem, start: int, stop: int, box: tuple[Array, Array], pad: float
) -> tuple[Link, Array, Array]:
    """A link from the box into a new one around its image, and that box after the activation."""
    part, layer = sliced(problem.network, start, stop), problem.network.layers[stop - 1]
    with np.errstate(all="ignore"):
        (low, high), (low_too, high_too) = (
            way(part, *box, problem.float32) for way in (ibp_bounds, symbolic_bounds)
        )
    low, high = np.maximum(low, low_too), np.minimum(high, high_too)
    if not np.isfinite(high - low).all():
        raise Inconclusive(f"layer {stop} could overflow")
    room = pad * (high - low) + 1e-7 * np.maximum(-low, high) + 1e-30
    low, high = low - room, high + room
    relu = (layer.leak == 0) & ~layer.smooth
    high = np.where(relu, np.maximum(high, 0), high)
    rows = np.eye(layer.size)
    cases = [at_most(-rows[i], -high[i]) for i in range(layer.size)]
    cases += [at_most(rows[i], low[i]) for i in range(layer.size) if low[i] > 0 or not relu[i]]
    return Link(start, stop, *box, tuple(cases)), *_activated(layer, low, high)


def _activated(layer: Layer, low: Array, high: Array) -> tuple[Array, Array]:
    low, high = layer.activate(low), layer.activate(high)
    return low - 1e-12 * np.abs(low), high + 1e-12 * np.abs(high)


def abstract_states(problem: Problem, effort: Budget) -> Argument:
    """A proof by a chain of boxes: after as many layers as will do, and with as much room as will do."""
    (region,), depth = problem.regions, len(problem.network.layers)
    gap = "the network has no hidden layer"
    for first_cut in range(1, depth):
        for pad in PADS:
            links: list[Link] = []
            start, box = 0, (region.lower, region.upper)
            for stop in range(first_cut, depth):
                link, low, high = next_box(problem, start, stop, box, pad)
                links, start, box = [*links, link], stop, (low, high)
            (last,) = prove_links(
                problem, [Link(start, depth, *box, tuple(map(on_outputs, region.cases)))], effort
            )
            if isinstance(last, str):
                gap = last
                continue
            claims = [claim for claim in prove_links(problem, links, effort) if isinstance(claim, Claim)]
            if len(claims) == len(links):
                return Argument("chain", (*claims, last))
    raise Inconclusive(f"no chain of boxes proves it: {gap}")
