"""Interval bound propagation (IBP; Gowal et al., 2018), and symbolic intervals (ReluVal; Wang et al., 2018).

Both bound a network's outputs over a box in one pass forwards, rounding included.
"""

from __future__ import annotations

import math

import numpy as np

from lapproof.offline_verify.solver.deadline import check_deadline
from lapproof.offline_verify.solver.layout import Layout
from lapproof.offline_verify.spec.network import Array, Network

Interval = tuple[Array, Array]  # lower and upper bounds


def ibp_bounds(
    network: Network, lower: Array, upper: Array, float32: bool = False, deadline: float = math.inf
) -> Interval:
    """Bounds on each output by interval arithmetic."""
    layout = Layout.of(network.layers, float32)
    for index, layer in enumerate(network.layers):
        check_deadline(deadline)
        error = layout.rounding_error(index, np.maximum(-lower, upper))
        centre = layer.weight @ (lower + upper) / 2 + layer.bias
        radius = np.abs(layer.weight) @ (upper - lower) / 2 + error
        lower, upper = layer.activate(centre - radius), layer.activate(centre + radius)
    return lower, upper


def symbolic_bounds(
    network: Network, lower: Array, upper: Array, float32: bool = False, deadline: float = math.inf
) -> Interval:
    """Bounds on each output by symbolic intervals: each neuron lies between two linear functions of x.

    A function that may change sign at a ReLU is replaced by a constant.
    """
    layout = Layout.of(network.layers, float32)
    centre, radius = np.r_[(lower + upper) / 2, 1], np.r_[(upper - lower) / 2, 0]
    below = above = np.empty(0)  # a row for each neuron: coefficients, then a constant
    unit = np.r_[np.zeros(len(lower)), 1]

    def over_box(rows: Array) -> Interval:
        middle, spread = rows @ centre, np.abs(rows) @ radius
        return middle - spread, middle + spread

    for index, layer in enumerate(network.layers):
        check_deadline(deadline)
        reach = np.abs(centre) + radius
        if index:
            error = layout.rounding_error(index, np.maximum(np.abs(below), np.abs(above)) @ reach)
            positive, negative = np.maximum(layer.weight, 0), np.minimum(layer.weight, 0)
            next_below = positive @ below + negative @ above
            check_deadline(deadline)
            below, above = next_below, positive @ above + negative @ below
        else:  # the inputs' own rows would be a square matrix, too large for a wide Flatten layer
            error = layout.rounding_error(index, reach[:-1])
            below = above = np.c_[layer.weight, np.zeros(layer.size)]
        below, above = below + np.outer(layer.bias - error, unit), above + np.outer(layer.bias + error, unit)
        of_below, of_above = over_box(below), over_box(above)
        lower, upper = layer.activate(of_below[0] - error), layer.activate(of_above[1] + error)
        for rows, (least, most), constant in ((below, of_below, lower), (above, of_above, upper)):
            unstable = layer.is_smooth | ((least < error) & (most > -error) & (layer.negative_slope < 1))
            rows *= np.where(most < 0, layer.negative_slope, 1)[:, None]
            rows[unstable] = np.outer(constant[unstable], unit)
    return lower, upper
