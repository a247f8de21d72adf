"""CROWN (Zhang et al., 2018; DeepPoly, Singh et al., 2019): bounds by back-substitution.

A linear function of one layer is bounded by a linear function of the layer before: a positive coefficient
takes its neuron's lower line, and a negative one the upper. At the input it is minimised over the box.

`back_substitute` is the general form. It has two special ones, for speed alone: `_bound_both_sides` here, and
the float32 pass with gradients in `alpha_beta_crown`.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lapproof.offline_verify.solver.deadline import check_deadline
from lapproof.offline_verify.solver.layout import Layout
from lapproof.offline_verify.solver.relaxation import (
    LinearRelaxation,
    PreActivationBounds,
    concretise,
    dot,
    relax,
)
from lapproof.offline_verify.spec.network import Array, Indices

_CACHE_DOUBLES = 1 << 14  # rows are substituted in blocks that stay in the processor's cache

# Given a layer's index and the bounds so far, tighten that layer's bounds in place.
Tighten = Callable[[int, PreActivationBounds], None]


def back_substitute(
    layout: Layout,
    relaxation: LinearRelaxation,
    depth: int,
    on_h: Array,
    on_z: Array,
    constant: Array,
    on_neurons: Array | None = None,
) -> tuple[Array, Array]:
    """The coefficients and the constant of a linear function of x below `on_h @ h + on_z @ z + constant`.

    There is a row for each function. Here h is the input of layer `depth`, and z holds the hidden neurons
    before it. `on_neurons` is filled with the coefficient that reaches each of those neurons' outputs.
    """
    for layer, span in reversed(layout.hidden_layers[:depth]):
        if on_neurons is not None:
            on_neurons[:, span] = on_h
        positive, negative = np.maximum(on_h, 0), np.minimum(on_h, 0)
        constant = constant + (
            dot(positive, relaxation.lower_offset[:, span]) + dot(negative, relaxation.upper_offset[:, span])
        )
        positive *= relaxation.lower_slope[:, span]
        negative *= relaxation.upper_slope[:, span]
        rows = np.add(positive, negative, out=positive)
        rows += on_z[:, span]
        constant += rows @ layer.bias
        on_h = rows @ layer.weight
    return on_h, constant


def pre_activation_bounds(
    layout: Layout,
    box: tuple[Array, Array],
    deadline: float,
    known: tuple[Array, Array] | None = None,
    tighten: Tighten | None = None,
) -> PreActivationBounds:
    """Bounds on every hidden neuron for each box, a row each, no looser than those already `known`.

    Layer by layer: IBP, then CROWN for the neurons that it leaves unstable, then `tighten`.
    """
    shape = (len(box[0]), layout.hidden)
    if known is None:
        lower, upper = np.full(shape, -np.inf), np.full(shape, np.inf)
    else:
        lower, upper = np.copy(known[0]), np.copy(known[1])
    output_error = np.zeros((shape[0], layout.layers[-1].size))
    bounds = PreActivationBounds(*box, lower, upper, np.zeros(shape), output_error)
    low, high = box
    packed: list[Array] = []
    for index, (layer, span) in enumerate(layout.hidden_layers):
        check_deadline(deadline)
        error = bounds.rounding_error[:, span] = layout.rounding_error(index, np.maximum(-low, high))
        centre = (low + high) / 2 @ layer.weight.T + layer.bias
        radius = (high - low) / 2 @ np.abs(layer.weight).T + error
        low, high = lower[:, span], upper[:, span]
        np.maximum(low, centre - radius, out=low)
        np.minimum(high, centre + radius, out=high)
        if index:  # for the first layer, IBP is exact
            _tighten_unstable(layout, index, bounds, packed, deadline)
            if tighten:
                tighten(index, bounds)
        packed.append(_packed_relaxation(layout, index, bounds))
        low, high = layer.activate(low), layer.activate(high)
    output_error[:] = layout.rounding_error(len(layout.spans), np.maximum(-low, high))
    return bounds


def _packed_relaxation(layout: Layout, index: int, bounds: PreActivationBounds) -> Array:
    """A layer's lines as functions of `weight @ h`: the lower one, and what the upper one adds to it."""
    layer, span = layout.hidden_layers[index]
    lines = relax(
        bounds.lower[:, span],
        bounds.upper[:, span],
        layer.negative_slope,
        layer.curve,
        bounds.rounding_error[:, span],
    )
    steeper = lines.upper_slope - lines.lower_slope
    offset = lines.lower_offset + lines.lower_slope * layer.bias
    higher = lines.gap + steeper * layer.bias
    return np.stack([lines.lower_slope, steeper, offset, higher])


def _tighten_unstable(
    layout: Layout, index: int, bounds: PreActivationBounds, packed: list[Array], deadline: float
) -> None:
    """Tighten a layer's unstable neurons by CROWN, in place. The others' relaxations are exact already."""
    layer, span = layout.hidden_layers[index]
    lower, upper = bounds.lower[:, span], bounds.upper[:, span]
    boxes, neurons = np.nonzero(layout.unstable(lower, upper, span))
    block = max(128, _CACHE_DOUBLES // max(other.weight.shape[1] for other in layout.layers))
    for start in range(0, len(boxes), block):
        check_deadline(deadline)
        box, neuron = boxes[start : start + block], neurons[start : start + block]
        least = _bound_both_sides(
            layout, layer.weight[neuron], box if len(lower) > 1 else box[:1], bounds, packed
        )
        bias, error = layer.bias[neuron], bounds.rounding_error[box, span.start + neuron]
        lower[box, neuron] = np.maximum(lower[box, neuron], bias + least[0] - error)
        upper[box, neuron] = np.minimum(upper[box, neuron], bias - least[1] + error)


def _bound_both_sides(
    layout: Layout, weights: Array, box: Indices, bounds: PreActivationBounds, packed: list[Array]
) -> Array:
    """Lower bounds of `weights @ h` and of its negative, where h is the last packed layer's output.

    Input splitting spends most of its time here, so both signs share one gathering of each box's lines.
    """
    rows = np.stack([weights, -weights])
    constant = np.zeros(rows.shape[:2])
    for index in reversed(range(len(packed))):
        slope, steeper, offset, higher = packed[index].take(box, axis=1)
        negative = np.minimum(rows, 0)
        constant += dot(rows, offset) + dot(negative, higher)
        rows *= slope
        negative *= steeper
        rows += negative
        rows = (rows.reshape(2 * len(weights), -1) @ layout.layers[index].weight).reshape(2, len(weights), -1)
    return constant + concretise(rows, bounds.box_lower[box], bounds.box_upper[box])
