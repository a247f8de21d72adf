"""Branching heuristics: each input or unstable neuron is scored by what its relaxation costs the bound.

A neuron's score is like the intercept term of BaBSR (Bunel et al., 2020).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lapproof.offline_verify.solver.alpha_beta_crown import DualBound
from lapproof.offline_verify.solver.deadline import check_deadline
from lapproof.offline_verify.solver.layout import Layout
from lapproof.offline_verify.solver.relaxation import PreActivationBounds
from lapproof.offline_verify.spec.network import ELU, Array, Indices, Mask


class Branch(NamedTuple):
    """Where to split each subproblem."""

    variable: Indices  # an input or a hidden neuron
    point: Array
    possible: Mask  # false where nothing is worth splitting


def relaxation_cost(layout: Layout, bounds: PreActivationBounds, bound: DualBound) -> Array:
    """The most that each neuron's relaxation can cost the bound."""
    return np.asarray(np.abs(bound.on_neurons) * bounds.relaxation(layout, sound=False).gap)


def choose_neuron(layout: Layout, bounds: PreActivationBounds, bound: DualBound) -> Branch:
    """The unstable neuron to split in each subproblem: a ReLU at 0, or a curve in the middle."""
    count = len(bound.value)
    if not layout.hidden:
        return Branch(np.zeros(count, np.intp), np.zeros(count), np.zeros(count, np.bool_))
    rows, scores = np.arange(count), _neuron_scores(layout, bounds, bound)
    neuron = scores.argmax(axis=1)
    lower, upper = bounds.lower[rows, neuron], bounds.upper[rows, neuron]
    # A curve is halved by its output, so that its flat tails are not cut up for nothing.
    middle = np.arctanh((np.tanh(lower) + np.tanh(upper)) / 2)
    of_elu = np.logaddexp(lower, np.minimum(upper, 0)) - np.log(2)  # of the part that is not straight
    middle = np.where(layout.curve[neuron] == ELU, of_elu, middle)
    middle = np.where((lower < middle) & (middle < upper), middle, (lower + upper) / 2)
    return Branch(neuron, np.where(layout.is_smooth[neuron], middle, 0.0), scores[rows, neuron] > 0)


def choose_input(layout: Layout, bounds: PreActivationBounds, bound: DualBound, deadline: float) -> Branch:
    """The input to halve in each subproblem. With no unstable neuron there is none: an LP is exact there."""
    rows, scores = np.arange(len(bound.value)), _input_scores(layout, bounds, bound, deadline)
    chosen = scores.argmax(axis=1)
    nonlinear = layout.unstable(bounds.lower, bounds.upper).any(axis=1)
    return Branch(chosen, bounds.box_centre[rows, chosen], (scores[rows, chosen] > 0) & nonlinear)


def _neuron_scores(layout: Layout, bounds: PreActivationBounds, bound: DualBound) -> Array:
    # Where the coefficient is positive the lower line is in use, and alpha does much of what a split would.
    discount = np.where((bound.on_neurons > 0) & ~layout.is_smooth, 0.1, 1.0)
    wide_enough = bounds.upper - bounds.lower > 8 * bounds.rounding_error
    scores = np.nan_to_num(discount * relaxation_cost(layout, bounds, bound)) + 1e-300
    return np.where(layout.unstable(bounds.lower, bounds.upper) & wide_enough, scores, 0.0)


def _input_scores(layout: Layout, bounds: PreActivationBounds, bound: DualBound, deadline: float) -> Array:
    """Each neuron's relaxation cost, shared among the inputs by how much of its range each one causes.

    The part of a range that no input explains linearly comes from unstable neurons in earlier layers, and is
    shared out as their cost was.
    """
    radius, half_range = bounds.box_radius, (bounds.upper - bounds.lower) / 2
    lines = bounds.relaxation(layout, sound=False)
    slopes = 0.9 * lines.lower_slope + 0.1 * lines.upper_slope
    cost = (np.abs(bound.on_neurons) + 1e-9) * lines.gap
    scores = np.zeros_like(radius)
    effect = None  # of each input's radius on each z: (subproblems, inputs, neurons)
    for layer, span in layout.hidden_layers:
        check_deadline(deadline)
        if effect is None:
            effect = radius[:, :, None] * layer.weight.T
        else:
            effect = (effect.reshape(-1, effect.shape[2]) @ layer.weight.T).reshape(*radius.shape, layer.size)
        size = np.abs(effect)
        whole_range = np.maximum(size.sum(axis=1), half_range[:, span]) + 1e-300
        direct = np.einsum("bdn,bn->bd", size, cost[:, span] / whole_range)
        unexplained = np.maximum(cost[:, span].sum(axis=1) - direct.sum(axis=1), 0)
        scores += direct + (unexplained / (scores.sum(axis=1) + 1e-300))[:, None] * scores
        effect *= slopes[:, None, span]
    scores += 0.3 * np.abs(bound.on_inputs) * radius
    wide_enough = radius > 2.0**-50 * np.maximum(-bounds.box_lower, bounds.box_upper) + 1e-200
    return np.where(wide_enough, np.nan_to_num(scores) + 1e-200 * radius + 1e-300, 0.0)
