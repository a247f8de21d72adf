"""Bounds on a network's outputs over a box, by each of the one-pass methods."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from lapproof.offline_verify.solver.alpha_beta import Schedule, ascend
from lapproof.offline_verify.solver.crown import Duals, evaluate
from lapproof.offline_verify.solver.layout import Layout, PaddedSpec
from lapproof.offline_verify.solver.root import optimised_root, plain_root
from lapproof.offline_verify.spec.network import Array, Network

Bounds = tuple[Array, Array]


def ibp_bounds(network: Network, lower: Array, upper: Array, float32: bool = False) -> Bounds:
    layout = Layout.of(network.layers, float32)
    for index, layer in enumerate(network.layers):
        middle = layer.weight @ (lower + upper) / 2 + layer.bias
        radius = np.abs(layer.weight) @ (upper - lower) / 2 + layout.slack(index, np.maximum(-lower, upper))
        lower, upper = layer.activate(middle - radius), layer.activate(middle + radius)
    return lower, upper


def symbolic_bounds(network: Network, lower: Array, upper: Array, float32: bool = False) -> Bounds:
    """ReluVal's symbolic intervals (Wang et al., 2018): each neuron lies between two linear functions of x.

    A function that may change sign at a ReLU is replaced by a constant.
    """
    layout = Layout.of(network.layers, float32)
    middle, radius = np.r_[(lower + upper) / 2, 1], np.r_[(upper - lower) / 2, 0]
    below = above = np.eye(len(middle))[:-1]  # a row for each neuron: coefficients, then a constant
    unit = np.eye(len(middle))[-1]
    for index, layer in enumerate(network.layers):
        slack = layout.slack(index, np.maximum(np.abs(below), np.abs(above)) @ (np.abs(middle) + radius))
        positive, negative = np.maximum(layer.weight, 0), np.minimum(layer.weight, 0)
        below, above = (
            positive @ below + negative @ above + np.outer(layer.bias - slack, unit),
            positive @ above + negative @ below + np.outer(layer.bias + slack, unit),
        )
        (low, low_top), (high_bottom, high) = (
            (rows @ middle - np.abs(rows) @ radius, rows @ middle + np.abs(rows) @ radius)
            for rows in (below, above)
        )
        lower, upper = layer.activate(low - slack), layer.activate(high + slack)
        for rows, least, most, constant in ((below, low, low_top, lower), (above, high_bottom, high, upper)):
            lost = layer.smooth | ((least < slack) & (most > -slack) & (layer.leak < 1))
            rows *= np.where(most < 0, layer.leak, 1)[:, None]
            rows[lost] = np.outer(constant[lost], unit)
    return lower, upper


def crown_bounds(
    network: Network, lower: Array, upper: Array, float32: bool = False, optimise: bool = False
) -> Bounds:
    layout, count = Layout.of(network.layers, float32), network.outputs
    goal = PaddedSpec.minimise(np.vstack([np.eye(count), -np.eye(count)]))
    with np.errstate(all="ignore"):
        root = (
            optimised_root(layout, lower, upper, math.inf)[0]
            if optimise
            else plain_root(layout, lower, upper)
        )
        duals = Duals.plain(np.ones((2 * count, 1)), layout.hidden)
        if optimise:
            sides = np.zeros(duals.slopes.shape, np.int8)
            duals, _ = ascend(layout, goal, root, duals, sides, Schedule(40, 0.4, 0.01, to_zero=False))
        bound = evaluate(layout, goal, root, duals).value
    return bound[:count], -bound[count:]


BOUNDS: dict[str, Callable[[Network, Array, Array, bool], Bounds]] = {
    "interval": ibp_bounds,
    "symbolic": symbolic_bounds,
    "linear": crown_bounds,
    "optimised": lambda network, lower, upper, float32: crown_bounds(network, lower, upper, float32, True),
}
