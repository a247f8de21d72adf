"""Network abstraction with CEGAR (Elboher, Gottschlich and Katz, 2020), and its reuse (Proposition 6).

Each neuron is needed from above, from below or both, according to the signs of its paths to the output.
Neurons needed from the same side are merged into one that is beyond them all, so that the abstract network,
a certificate's *merged* one, bounds the real one. Where it is too coarse to prove the property, its
counterexample shows which neurons to split off again: counterexample-guided abstraction refinement.
"""

from __future__ import annotations

import numpy as np

from lapproof.offline_verify.reuse.containment import contains_box
from lapproof.offline_verify.reuse.propositions.state_abstraction import SEARCH_S
from lapproof.offline_verify.reuse.replay import try_replay
from lapproof.offline_verify.reuse.task import ReuseTask, summed_problem
from lapproof.offline_verify.solver.bab import BranchAndBound, Budget
from lapproof.offline_verify.solver.deadline import TIME_LIMIT, OutOfTime, is_past
from lapproof.offline_verify.solver.ibp import Interval
from lapproof.offline_verify.solver.layout import Layout
from lapproof.offline_verify.solver.relaxation import concretise
from lapproof.offline_verify.solver.result import Inconclusive
from lapproof.offline_verify.solver.root import crown_root
from lapproof.offline_verify.spec.certificate import Argument, Claim, MergedLayer
from lapproof.offline_verify.spec.network import Array, Indices, Layer, Network
from lapproof.offline_verify.spec.outcome import Unknown, Violated
from lapproof.offline_verify.spec.problem import Problem
from lapproof.offline_verify.spec.transforms import merged_network

_PADS = (1e-4, 0.003, 0.01, 0.03, 0.1, 0.3)  # room for later tuning, in widths of each merged neuron's range

Abstraction = tuple[MergedLayer, ...]
Partition = list[Indices]  # for each layer, (2, neurons): the merged neuron above and the one below, or -1


def merge_neurons(whole: Problem, budget: Budget) -> Argument:
    """A proof by network abstraction, with as much room for later tuning as will do."""
    problem, best = summed_problem(whole), None
    for pad in _PADS:
        try:
            best = _cegar(problem, pad, budget)
        except Inconclusive as reason:
            if best is None:
                raise Inconclusive(f"no merged network proves it: {reason}") from None
            break
    assert best is not None
    return best


def by_merged_network(task: ReuseTask) -> Argument:
    """Proposition 6: the new network still lies within the abstract one, whose proof holds or is replayed."""
    if task.stored.rule != "merged" or not task.stored.summed:
        raise Inconclusive("the stored proof has no merged network")
    problem, abstraction, claim = task.as_stored().problem, task.stored.merged, task.stored.claims[0]
    if not _same_shape(problem.network, abstraction):
        raise Inconclusive("the stored proof is for a network of another shape")
    deadline = task.budget.deadline
    for index, error in enumerate(_rounding_errors(problem, deadline)):
        merged = abstraction[index]
        needed, _ = _needed_biases(problem, abstraction[:index], merged, error, deadline)
        stored = _directions(merged) * merged.bias
        if not np.all(needed <= stored):
            by = np.nanmax(needed - stored)
            raise Inconclusive(f"layer {index + 1} sticks out of the merged network by {by:.3g}")
    if contains_box(claim, task.region.lower, task.region.upper):
        return task.stored
    result = try_replay(_abstract_problem(problem, abstraction), claim, task.budget.within(SEARCH_S))
    if not isinstance(result, Claim):
        raise Inconclusive(f"on the new box, {_why_not(result)}")
    return Argument("merged", (result,), abstraction, summed=True)


def _cegar(problem: Problem, pad: float, budget: Budget) -> Argument:
    """The CEGAR loop: abstract, verify, and refine by the counterexample. `Inconclusive` if that fails."""
    partition, why_not = _coarsest_partition(problem.network), "there is nothing to merge"
    while any(group.max(initial=-1) + 1 < np.count_nonzero(group >= 0) for group in partition):
        if is_past(budget.deadline):
            raise OutOfTime(TIME_LIMIT)
        abstraction = _abstract(problem, partition, pad, budget.deadline)
        abstract = _abstract_problem(problem, abstraction)
        result = BranchAndBound(abstract, abstract.regions[0], budget.within(SEARCH_S)).run()
        if isinstance(result, Claim):
            return Argument("merged", (result,), abstraction, summed=True)
        why_not = _why_not(result)
        if isinstance(result, Unknown):
            break
        if not _refine(partition, problem.network, abstract.network, result.inputs):
            break
    raise Inconclusive(why_not)


def _why_not(result: Violated | Unknown) -> str:
    if isinstance(result, Violated):
        return f"the merged network breaks the property by {-result.outputs.min():.3g}"
    return "the merged network could not be proved in time"


def _abstract_problem(problem: Problem, abstraction: Abstraction) -> Problem:
    """The problem for the abstract network, over the reals: its biases cover the real one's rounding."""
    return Problem(merged_network(problem.network, abstraction), problem.regions)


def _coarsest_partition(network: Network) -> Partition:
    """One merged neuron for each side and kind of activation. The outputs are needed from below alone."""
    partition = [np.stack([np.full(network.outputs, -1), np.arange(network.outputs)])]
    for layer, following in zip(network.layers[-2::-1], network.layers[:0:-1], strict=True):
        later = partition[0] >= 0
        needed = (later @ (following.weight > 0)) | (later[::-1] @ (following.weight < 0))
        kinds = np.unique(np.where(layer.is_smooth, -layer.curve, layer.negative_slope), return_inverse=True)[
            1
        ]
        partition.insert(0, _renumbered(np.where(needed, 2 * kinds + [[0], [1]], -1)))
    return partition


def _renumbered(labels: Indices) -> Indices:
    """The labels counted from 0 with no gaps. -1 stays."""
    return np.where(labels >= 0, np.searchsorted(np.unique(labels[labels >= 0]), labels), -1)


def _refine(partition: Partition, network: Network, abstract: Network, counterexample: Array) -> bool:
    """Split off, in place, the eighth of the neurons that are furthest from their merged ones at that point.

    False if none is left to split off.
    """
    real_h = abstract_h = counterexample
    errors = []
    for layer, merged, following, group in zip(
        network.layers, abstract.layers, network.layers[1:], partition, strict=False
    ):
        real_h = layer.activate(layer.weight @ real_h + layer.bias)
        abstract_h = merged.activate(merged.weight @ abstract_h + merged.bias)
        shared = (group >= 0) & (np.bincount(group.ravel() + 1)[group + 1] > 1)
        error = np.abs(np.r_[abstract_h, 0][group] - real_h) * np.abs(following.weight).max(axis=0)
        errors.append(np.where(shared, error + 1e-300, 0))
    ranked = np.sort(np.concatenate([error[error > 0] for error in errors]))
    if not len(ranked):
        return False
    threshold = ranked[-1 - len(ranked) // 8]
    for index, error in enumerate(errors):
        alone = partition[index].size + np.arange(error.size).reshape(error.shape)
        partition[index] = _renumbered(np.where(error >= threshold, alone, partition[index]))
    return True


def _abstract(problem: Problem, partition: Partition, pad: float, deadline: float) -> Abstraction:
    """The abstraction in which each merged neuron has its members' mean weights, and a bias beyond them."""
    abstraction: Abstraction = ()
    errors = _rounding_errors(problem, deadline)
    for layer, group, error in zip(problem.network.layers, partition, errors, strict=True):
        members = group.ravel() == np.arange(group.max(initial=-1) + 1)[:, None]
        weight = members @ _weights_on_merged(layer, abstraction) / members.sum(axis=1, keepdims=True)
        draft = MergedLayer(weight, np.zeros(len(weight)), group[0], group[1])
        needed, width = _needed_biases(problem, abstraction, draft, error, deadline)
        abstraction += (MergedLayer(weight, _directions(draft) * (needed + pad * width), group[0], group[1]),)
    return abstraction


def _weights_on_merged(layer: Layer, before: Abstraction) -> Array:
    """Each neuron's weights on the merged layer before it: to bound it from above, then from below."""
    if not before:
        return np.vstack([layer.weight, layer.weight])
    merged = np.arange(len(before[-1].bias))
    above, below = before[-1].above[:, None] == merged, before[-1].below[:, None] == merged
    positive, negative = np.maximum(layer.weight, 0), np.minimum(layer.weight, 0)
    return np.vstack([positive @ above + negative @ below, positive @ below + negative @ above])


def _directions(layer: MergedLayer) -> Array:
    """1 for each merged neuron that lies above its members, and -1 for one below."""
    return np.where(np.isin(np.arange(len(layer.bias)), layer.above), 1.0, -1.0)


def _needed_biases(
    problem: Problem, before: Abstraction, merged: MergedLayer, error: Array, deadline: float
) -> tuple[Array, Array]:
    """The least `direction * bias` with which each merged neuron is beyond its members, and its range."""
    layer = problem.network.layers[len(before)]
    low, high = _inputs_of(problem, before, merged, deadline)
    if before:
        _require_kept_sides(layer, before, merged)
    # A row for each member: the real neurons that are needed from above, then those needed from below.
    group = np.r_[merged.above, merged.below]
    members = np.flatnonzero(group >= 0)
    sign = np.repeat([1.0, -1.0], layer.size)[members]
    own, shared = _weights_on_merged(layer, before)[members], merged.weight[group[members]]
    by_weights = concretise(sign[:, None] * (shared - own), low, high)
    beyond = sign * np.tile(layer.bias, 2)[members] - by_weights + np.tile(error, 2)[members]
    magnitude = (np.abs(own) + np.abs(shared)) @ np.maximum(-low, high)[0] + np.abs(beyond)
    needed = np.full(len(merged.bias), -np.inf)
    np.maximum.at(needed, group[members], beyond + 1e-9 * magnitude + 1e-30)
    return needed, np.abs(merged.weight) @ (high - low)[0] + np.abs(needed)


def _inputs_of(problem: Problem, before: Abstraction, merged: MergedLayer, deadline: float) -> Interval:
    """CROWN's bounds, as one row each, on what the merged layers `before` give to the next one."""
    (region,) = problem.regions
    if not before:
        return region.lower[None], region.upper[None]
    part = merged_network(Network(problem.network.layers[: len(before) + 1]), (*before, merged))
    layout = Layout.of(part.layers, False)
    root = crown_root(layout, region.lower, region.upper, deadline)
    layer, span = layout.hidden_layers[-1]
    return layer.activate(root.lower[:, span]), layer.activate(root.upper[:, span])


def _require_kept_sides(layer: Layer, before: Abstraction, merged: MergedLayer) -> None:
    """Raise `Inconclusive` if a weight needs a neuron of the layer before from a side that is not there."""
    from_above, from_below = (merged.above >= 0)[:, None], (merged.below >= 0)[:, None]
    for sign, side in ((1, before[-1].above), (-1, before[-1].below)):
        needed = ((sign * layer.weight > 0) & from_above) | ((sign * layer.weight < 0) & from_below)
        if needed[:, side < 0].any():
            raise Inconclusive(
                f"a weight of layer {len(before) + 1} has changed sign, to a side that was not kept"
            )


def _rounding_errors(problem: Problem, deadline: float) -> list[Array]:
    """How far rounding can move each layer of the real network."""
    (region,), layout = problem.regions, Layout.of(problem.network.layers, problem.float32)
    return crown_root(layout, region.lower, region.upper, deadline).rounding_errors_by_layer(layout)


def _same_shape(network: Network, abstraction: Abstraction) -> bool:
    """Whether a stored abstraction is well formed for this network."""
    inputs = [network.inputs, *(len(merged.bias) for merged in abstraction)]
    return len(abstraction) == len(network.layers) and all(
        len(merged.above) == len(merged.below) == real.size
        and merged.weight.shape == (len(merged.bias), width)
        and np.r_[merged.above, merged.below].max(initial=-1) < len(merged.bias)
        for real, merged, width in zip(network.layers, abstraction, inputs, strict=False)
    )
