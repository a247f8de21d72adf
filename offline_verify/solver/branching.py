"""Where to split: each input or neuron is scored by the looseness that it is to blame for."""

from __future__ import annotations

import numpy as np

from lapproof.offline_verify.solver.crown import Bound
from lapproof.offline_verify.solver.layout import Layout
from lapproof.offline_verify.solver.relaxation import Ranges, relax
from lapproof.offline_verify.spec.network import Array, Indices, Mask


def looseness(layout: Layout, ranges: Ranges, bound: Bound) -> Array:
    """How much each neuron's relaxation can cost the bound."""
    lines = relax(ranges.lower, ranges.upper, layout.leak, layout.smooth)
    return np.asarray(np.abs(bound.on_neurons) * (lines.upper_offset - lines.lower_offset))


def choose_neuron(layout: Layout, ranges: Ranges, bound: Bound) -> tuple[Indices, Array, Mask]:
    """For each subproblem: the neuron, the point at which to split it, and whether any can be split."""
    each = np.arange(len(bound.value))
    if not layout.hidden:
        return 0 * each, np.zeros(len(each)), each < 0
    scores = _neuron_scores(layout, ranges, bound)
    neuron = scores.argmax(axis=1)
    lower, upper = ranges.lower[each, neuron], ranges.upper[each, neuron]
    # A tanh is halved by its output, so that its flat tails are not cut up for nothing.
    middle = np.arctanh((np.tanh(lower) + np.tanh(upper)) / 2)
    middle = np.where((lower < middle) & (middle < upper), middle, (lower + upper) / 2)
    return neuron, np.where(layout.smooth[neuron], middle, 0.0), scores[each, neuron] > 0


def choose_input(layout: Layout, ranges: Ranges, bound: Bound) -> tuple[Indices, Array, Mask]:
    """As `choose_neuron`. Where the network is linear, an LP is the better way on."""
    each, scores = np.arange(len(bound.value)), _input_scores(layout, ranges, bound)
    chosen = scores.argmax(axis=1)
    middle = (ranges.box_lower[each, chosen] + ranges.box_upper[each, chosen]) / 2
    return chosen, middle, (scores[each, chosen] > 0) & layout.bent(ranges.lower, ranges.upper).any(axis=1)


def _neuron_scores(layout: Layout, ranges: Ranges, bound: Bound) -> Array:
    # Where the coefficient is positive the lower line is in use, and choosing its slope already does much of
    # what a split would.
    discount = np.where((bound.on_neurons > 0) & ~layout.smooth, 0.1, 1.0)
    splittable = layout.bent(ranges.lower, ranges.upper) & (ranges.upper - ranges.lower > 8 * ranges.slack)
    return np.where(splittable, np.nan_to_num(discount * looseness(layout, ranges, bound)) + 1e-300, 0.0)


def _input_scores(layout: Layout, ranges: Ranges, bound: Bound) -> Array:
    """Share each neuron's looseness among the inputs by how much of its range each one causes.

    The part of a range that no input explains linearly comes from loose neurons in earlier layers, and is
    shared out as their looseness was.
    """
    radius = (ranges.box_upper - ranges.box_lower) / 2
    lines = relax(ranges.lower, ranges.upper, layout.leak, layout.smooth)
    slopes, half_range = 0.9 * lines.lower_slope + 0.1 * lines.upper_slope, (ranges.upper - ranges.lower) / 2
    blame = (np.abs(bound.on_neurons) + 1e-9) * (lines.upper_offset - lines.lower_offset)
    scores, effect = np.zeros_like(radius), None  # (subproblems, inputs, neurons)
    for layer, span in zip(layout.layers, layout.spans, strict=False):
        if effect is None:
            effect = radius[:, :, None] * layer.weight.T
        else:
            effect = (effect.reshape(-1, effect.shape[2]) @ layer.weight.T).reshape(*radius.shape, layer.size)
        size = np.abs(effect)
        direct = np.einsum(
            "bdn,bn->bd", size, blame[:, span] / (np.maximum(size.sum(axis=1), half_range[:, span]) + 1e-300)
        )
        inherited = np.maximum(blame[:, span].sum(axis=1) - direct.sum(axis=1), 0) / (
            scores.sum(axis=1) + 1e-300
        )
        scores += direct + inherited[:, None] * scores
        effect *= slopes[:, None, span]
    scores += 0.3 * np.abs(bound.on_inputs) * radius
    splittable = radius > 2.0**-50 * np.maximum(-ranges.box_lower, ranges.box_upper) + 1e-200
    return np.where(splittable, np.nan_to_num(scores) + 1e-200 * radius + 1e-300, 0.0)
