"""Reuse by Lipschitz bounds (Cheng and Yan, Proposition 3): a margin pays for a distance outside the box.

The constants are local, and one for each input and direction: interval bounds on the gradient, as in
Fast-Lip (Weng et al., 2018), tightened by a linear relaxation. The auditor works out its own.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from lapproof.offline_verify.reuse.containment import proved_margins
from lapproof.offline_verify.reuse.task import ReuseTask
from lapproof.offline_verify.solver.deadline import check_deadline
from lapproof.offline_verify.solver.ibp import Interval
from lapproof.offline_verify.solver.layout import Layout
from lapproof.offline_verify.solver.result import Inconclusive
from lapproof.offline_verify.solver.root import crown_root
from lapproof.offline_verify.spec.certificate import Argument, Claim
from lapproof.offline_verify.spec.network import Array
from lapproof.offline_verify.spec.problem import Problem


def by_lipschitz(task: ReuseTask) -> Argument:
    """The stored claim as a `lipschitz` argument, if no row can drift by more than its margin."""
    task.require_same_network()
    check_deadline(task.budget.deadline)
    claim, problem = task.whole_claim(), task.as_stored().problem
    margins = proved_margins(claim, problem.regions[0].cases)
    if margins is None or not np.all(margins > 0):
        raise Inconclusive("the stored proof has no margin")
    needed = drift(problem, claim, task.budget.deadline)
    if not np.all(margins >= needed):
        worst = int(np.argmax(np.nan_to_num(needed / margins, nan=np.inf)))
        raise Inconclusive(
            f"the output can move by {needed[worst]:.3g}, and the margin is {margins[worst]:.3g}"
        )
    return dataclasses.replace(task.stored, rule="lipschitz")


def drift(problem: Problem, claim: Claim, deadline: float = math.inf) -> Array:
    """How far each row of the disjuncts can fall between the claim's box and any point of the region."""
    (region,) = problem.regions
    hull = np.minimum(claim.lower, region.lower), np.maximum(claim.upper, region.upper)
    low, high, rounding = gradient_bounds(problem, *hull, deadline)
    down, up = np.maximum(claim.lower - region.lower, 0), np.maximum(region.upper - claim.upper, 0)
    moved = np.maximum(np.maximum(high, 0) * down, np.maximum(-low, 0) * up).sum(axis=1)
    return np.asarray((moved + rounding) * (1 + 1e-6))


def gradient_bounds(
    problem: Problem, lower: Array, upper: Array, deadline: float = math.inf
) -> tuple[Array, Array, Array]:
    """Lower and upper bounds over the box on each row's gradient, and what rounding adds to each row.

    They use the weights' signs and the stable ReLUs, so they are never worse than the product of the layers'
    norms.
    """
    disjuncts, network = problem.regions[0].cases, problem.network
    layout = Layout.of(network.layers, problem.float32)
    with np.errstate(all="ignore"):
        root = crown_root(layout, lower, upper, deadline)
    on_y = np.vstack([disjunct.outputs for disjunct in disjuncts])
    on_x = np.vstack(
        [
            np.zeros((len(disjunct.limits), network.inputs)) if disjunct.inputs is None else disjunct.inputs
            for disjunct in disjuncts
        ]
    )
    limits = np.concatenate([disjunct.limits for disjunct in disjuncts])
    rounding = layout.roundoff * (np.abs(limits) + np.abs(on_x) @ np.maximum(-lower, upper)) + 1e-240
    # The auditor's bounds differ in the last digits, so a ReLU only counts as stable if it clearly is.
    tolerance = 1e-9 * (root.upper[0] - root.lower[0])
    flattest = np.where(layout.is_smooth, 0, np.where(root.lower[0] > tolerance, 1, layout.negative_slope))
    steepest = np.where(layout.is_smooth | (root.upper[0] > -tolerance), 1, layout.negative_slope)
    ones = np.ones(network.outputs)
    slopes = [*((flattest[span], steepest[span]) for span in layout.spans), (ones, ones)]
    errors = root.rounding_errors_by_layer(layout)
    rates = np.empty((len(on_y), 2 * network.inputs))
    for number, row in enumerate(on_y):
        gradients, error = _interval_gradients(layout, row, slopes, errors)
        rates[number] = _fastest_rise(layout, row, slopes, gradients, deadline)
        rounding[number] += error
    rise, fall = np.split(rates, 2, axis=1)
    return on_x - fall, on_x + rise, rounding


def _interval_gradients(
    layout: Layout, row: Array, slopes: list[Interval], errors: list[Array]
) -> tuple[list[tuple[Array, Array]], float]:
    """The centre and radius of the row's gradient in each layer's output, and what rounding adds to it."""
    centre, radius = row, 0 * row
    gradients, total_error = [], 0.0
    for layer, slope, error in zip(layout.layers[::-1], slopes[::-1], errors[::-1], strict=True):
        gradients.append((centre, radius))
        corners = np.stack([centre - radius, centre + radius])[:, None] * np.stack(slope)
        low, high = corners.min(axis=(0, 1)), corners.max(axis=(0, 1))
        total_error += np.maximum(-low, high) @ error
        centre = (low + high) / 2 @ layer.weight
        radius = ((high - low) / 2 + layout.roundoff * np.maximum(-low, high)) @ np.abs(layer.weight)
    return gradients[::-1], total_error


def _fastest_rise(
    layout: Layout, row: Array, slopes: list[Interval], gradients: list[tuple[Array, Array]], deadline: float
) -> Array:
    """How fast the row can rise as each input rises, and then as each one falls.

    A pass forwards replaces each product of an unknown slope and an interval gradient by its chord, so that
    paths of opposite sign cancel.
    """
    first = layout.layers[0].weight.T
    step, total = np.vstack([first, -first]), np.zeros(2 * len(first))
    for index, ((flattest, steepest), (centre, radius)) in enumerate(zip(slopes, gradients, strict=True)):
        check_deadline(deadline)
        if index:
            step = step @ layout.layers[index].weight.T
        middle, spread = step * centre, np.abs(step) * radius
        below, above = np.minimum(middle - spread, 0), np.maximum(middle + spread, 0)
        chord = (steepest - flattest) * above / np.maximum(above - below, 1e-300)
        total += 1e-9 * (above - below).sum(axis=1) - (chord * below).sum(axis=1)
        step = step * (flattest + chord)
    return np.asarray(total + step @ row)
