"""Proposition 6: a merged network that bounds the real one, after Elboher, Gottschlich and Katz (2020).

Each neuron is needed from above, from below or both, according to the signs of its paths to the output.
Neurons needed from the same side are merged into one that is beyond them all. Where the merged network is too
coarse to prove the property, its counterexample shows which neurons to take out again.
"""

from __future__ import annotations

import time

import numpy as np

from lapproof.offline_verify.reuse.propositions.state_abstraction import LINK_S
from lapproof.offline_verify.reuse.replay import replayed_claim
from lapproof.offline_verify.reuse.task import ReuseTask, holds_box, summed_problem
from lapproof.offline_verify.solver.bab import Budget, Result, Search
from lapproof.offline_verify.solver.layout import Layout
from lapproof.offline_verify.solver.relaxation import least
from lapproof.offline_verify.solver.result import Inconclusive
from lapproof.offline_verify.solver.root import plain_root
from lapproof.offline_verify.spec.certificate import Argument, Claim, MergedLayer
from lapproof.offline_verify.spec.network import Array, Indices, Layer, Network
from lapproof.offline_verify.spec.outcome import Violated
from lapproof.offline_verify.spec.problem import Problem
from lapproof.offline_verify.spec.transforms import merged_network

PADS = (1e-4, 0.003, 0.01, 0.03, 0.1, 0.3)  # room for later tuning, in widths of each merged neuron's range
Groups = list[Indices]  # for each layer, (2, neurons): the merged neuron above and the one below, or -1


def merge_neurons(whole: Problem, effort: Budget) -> Argument:
    problem = summed_problem(whole)
    best, gap = None, ""
    for pad in PADS:
        found = _refine(problem, pad, effort)
        if isinstance(found, str):
            gap = found
            break
        best = found
    if best is None:
        raise Inconclusive(f"no merged network proves it: {gap}")
    return best


def by_merged_network(task: ReuseTask) -> Argument:
    """The new network still lies within the merged one, whose proof is replayed if the box has grown."""
    if task.stored.rule != "merged" or not task.stored.summed:
        raise Inconclusive("the stored proof has no merged network")
    problem, merged, claim = task.as_stored().problem, task.stored.merged, task.stored.claims[0]
    if not _same_shape(problem.network, merged):
        raise Inconclusive("the stored proof is for a network of another shape")
    slacks = _slacks(problem)
    for index, layer in enumerate(merged):
        needed, _ = _biases(problem, merged[:index], layer, slacks[index])
        if not np.all(needed <= _directions(layer) * layer.bias):
            gap = np.nanmax(needed - _directions(layer) * layer.bias)
            raise Inconclusive(f"layer {index + 1} sticks out of the merged network by {gap:.3g}")
    if holds_box(claim, task.region.lower, task.region.upper):
        return task.stored
    result = replayed_claim(_small(problem, merged), claim, task.effort.within(LINK_S))
    if not isinstance(result, Claim):
        raise Inconclusive(f"on the new box, {_gap(result)}")
    return Argument("merged", (result,), merged, summed=True)


def _refine(problem: Problem, pad: float, effort: Budget) -> Argument | str:
    groups, gap = _coarsest(problem.network), "there is nothing to merge"
    while any(group.max(initial=-1) + 1 < np.count_nonzero(group >= 0) for group in groups):
        if time.monotonic() > effort.deadline:
            return "the time limit was reached"
        merged = _build(problem, groups, pad)
        small = _small(problem, merged)
        result = Search(small, small.regions[0], effort.within(LINK_S)).run()
        if isinstance(result, Claim):
            return Argument("merged", (result,), merged, summed=True)
        gap = _gap(result)
        if not isinstance(result, Violated) or not _separate(
            problem.network, small.network, groups, result.inputs
        ):
            break
    return gap


def _gap(result: Result) -> str:
    if isinstance(result, Violated):
        return f"the merged network breaks the property by {-result.outputs.min():.3g}"
    return "the merged network could not be proved in time"


def _small(problem: Problem, merged: tuple[MergedLayer, ...]) -> Problem:
    return Problem(merged_network(problem.network, merged), problem.regions)


def _coarsest(network: Network) -> Groups:
    """One merged neuron for each side and kind of activation."""
    groups = [np.stack([np.full(network.outputs, -1), np.arange(network.outputs)])]
    for layer, following in zip(network.layers[-2::-1], network.layers[:0:-1], strict=True):
        needed, rises, falls = groups[0] >= 0, following.weight > 0, following.weight < 0
        needed = (needed @ rises) | (needed[::-1] @ falls)
        kinds = np.unique(np.where(layer.smooth, -1, layer.leak), return_inverse=True)[1]
        groups.insert(0, _renumbered(np.where(needed, 2 * kinds + [[0], [1]], -1)))
    return groups


def _renumbered(labels: Indices) -> Indices:
    return np.where(labels >= 0, np.searchsorted(np.unique(labels[labels >= 0]), labels), -1)


def _separate(network: Network, small: Network, groups: Groups, x: Array) -> bool:
    """Give their own merged neuron to those that the counterexample shows to be furthest from theirs."""
    real = fake = x
    errors = []
    for layer, merged, following, group in zip(
        network.layers, small.layers, network.layers[1:], groups, strict=False
    ):
        real, fake = (
            each.activate(each.weight @ h + each.bias) for each, h in ((layer, real), (merged, fake))
        )
        shared = (group >= 0) & (np.bincount(group.ravel() + 1)[group + 1] > 1)
        error = np.abs(np.r_[fake, 0][group] - real) * np.abs(following.weight).max(axis=0)
        errors.append(np.where(shared, error + 1e-300, 0))
    ranked = np.sort(np.concatenate([error[error > 0] for error in errors]))
    if not len(ranked):
        return False
    for index, error in enumerate(errors):
        alone = groups[index].size + np.arange(error.size).reshape(error.shape)
        groups[index] = _renumbered(np.where(error >= ranked[-1 - len(ranked) // 8], alone, groups[index]))
    return True


def _build(problem: Problem, groups: Groups, pad: float) -> tuple[MergedLayer, ...]:
    """Each merged neuron takes its members' mean weights, and the bias that puts it beyond them all."""
    merged: tuple[MergedLayer, ...] = ()
    for layer, group, slack in zip(problem.network.layers, groups, _slacks(problem), strict=True):
        members = group.ravel() == np.arange(group.max(initial=-1) + 1)[:, None]
        weight = members @ _rows(layer, merged) / members.sum(axis=1, keepdims=True)
        draft = MergedLayer(weight, np.zeros(len(weight)), group[0], group[1])
        needed, width = _biases(problem, merged, draft, slack)
        merged = (
            *merged,
            MergedLayer(weight, _directions(draft) * (needed + pad * width), group[0], group[1]),
        )
    return merged


def _rows(layer: Layer, before: tuple[MergedLayer, ...]) -> Array:
    """Each neuron's weights on the merged layer before it: to bound it from above, then from below."""
    if not before:
        return np.vstack([layer.weight, layer.weight])
    above, below = (
        side[:, None] == np.arange(len(before[-1].bias)) for side in (before[-1].above, before[-1].below)
    )
    rises, falls = np.maximum(layer.weight, 0), np.minimum(layer.weight, 0)
    return np.vstack([rises @ above + falls @ below, rises @ below + falls @ above])


def _directions(layer: MergedLayer) -> Array:
    return np.where(np.isin(np.arange(len(layer.bias)), layer.above), 1.0, -1.0)


def _biases(
    problem: Problem, before: tuple[MergedLayer, ...], merged: MergedLayer, slack: Array
) -> tuple[Array, Array]:
    """The least `direction * bias` with which each merged neuron is beyond its members; and its range."""
    (region,), layer = problem.regions, problem.network.layers[len(before)]
    low, high = region.lower[None], region.upper[None]
    if before:
        part = merged_network(Network(problem.network.layers[: len(before) + 1]), (*before, merged))
        layout = Layout.of(part.layers, False)
        root, span = plain_root(layout, region.lower, region.upper), layout.spans[-1]
        low, high = (part.layers[-2].activate(bound[:, span]) for bound in (root.lower, root.upper))
        for way, side in ((1, before[-1].above), (-1, before[-1].below)):
            lost = ((way * layer.weight > 0) & (merged.above >= 0)[:, None]) | (
                (way * layer.weight < 0) & (merged.below >= 0)[:, None]
            )
            if lost[:, side < 0].any():
                raise Inconclusive(
                    f"a weight of layer {len(before) + 1} has changed sign, to a side that was not kept"
                )
    group, sign = np.r_[merged.above, merged.below], np.repeat([1.0, -1.0], layer.size)
    mine = np.flatnonzero(group >= 0)
    rows, theirs = _rows(layer, before)[mine], merged.weight[group[mine]]
    reach, bias = np.maximum(-low, high)[0], np.tile(layer.bias, 2)[mine]
    beyond = (
        sign[mine] * bias - least(sign[mine, None] * (theirs - rows), low, high) + np.tile(slack, 2)[mine]
    )
    needed = np.full(len(merged.bias), -np.inf)
    np.maximum.at(
        needed,
        group[mine],
        beyond + 1e-9 * ((np.abs(rows) + np.abs(theirs)) @ reach + np.abs(beyond)) + 1e-30,
    )
    return needed, np.abs(merged.weight) @ (high - low)[0] + np.abs(needed)


def _slacks(problem: Problem) -> list[Array]:
    layout, (region,) = Layout.of(problem.network.layers, problem.float32), problem.regions
    root = plain_root(layout, region.lower, region.upper)
    return [*(root.slack[0, span] for span in layout.spans), root.output_slack[0]]


def _same_shape(network: Network, merged: tuple[MergedLayer, ...]) -> bool:
    inputs = [network.inputs, *(len(layer.bias) for layer in merged)]
    return len(merged) == len(network.layers) and all(
        len(small.above) == len(small.below) == real.size
        and small.weight.shape == (len(small.bias), width)
        and np.r_[small.above, small.below].max(initial=-1) < len(small.bias)
        for real, small, width in zip(network.layers, merged, inputs, strict=False)
    )
