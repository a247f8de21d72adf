"""Proposition 3: a proof with a margin still holds as far outside its box as the margin pays for."""

from __future__ import annotations

import dataclasses

import numpy as np

from lapproof.offline_verify.reuse.task import ReuseTask, margins
from lapproof.offline_verify.solver.layout import Layout
from lapproof.offline_verify.solver.result import Inconclusive
from lapproof.offline_verify.solver.root import plain_root
from lapproof.offline_verify.spec.certificate import Argument, Claim
from lapproof.offline_verify.spec.network import Array
from lapproof.offline_verify.spec.problem import Problem


def by_lipschitz(task: ReuseTask) -> Argument:
    task.need_same_network()
    claim, problem = task.whole_claim(), task.as_stored().problem
    room = margins(claim, problem.regions[0].cases)
    if room is None or not np.all(room > 0):
        raise Inconclusive("the stored proof has no margin")
    needed = drift(problem, claim)
    if not np.all(room >= needed):
        worst = int(np.argmax(np.nan_to_num(needed / room, nan=np.inf)))
        raise Inconclusive(f"the output can move by {needed[worst]:.3g}, and the margin is {room[worst]:.3g}")
    return dataclasses.replace(task.stored, rule="lipschitz")


def drift(problem: Problem, claim: Claim) -> Array:
    """For each row of the cases, how far it can fall between the claim's box and any point of the region."""
    (region,) = problem.regions
    hull = np.minimum(claim.lower, region.lower), np.maximum(claim.upper, region.upper)
    low, high, rounding = gradient_bounds(problem, *hull)
    down, up = np.maximum(claim.lower - region.lower, 0), np.maximum(region.upper - claim.upper, 0)
    moved = np.maximum(np.maximum(high, 0) * down, np.maximum(-low, 0) * up).sum(axis=1)
    return np.asarray((moved + rounding) * (1 + 1e-6))


def gradient_bounds(problem: Problem, lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """Bounds over the box on each row's gradient in each input, and what rounding adds to the row.

    These are Lipschitz constants for each input and direction. They use the weights' signs and the neurons
    that stay on or off, so they are never worse than the product of the layers' norms.
    """
    cases, network = problem.regions[0].cases, problem.network
    layout = Layout.of(network.layers, problem.float32)
    with np.errstate(all="ignore"):
        root = plain_root(layout, lower, upper)
    rows = np.vstack([case.outputs for case in cases])
    direct = np.vstack(
        [np.zeros((len(c.limits), network.inputs)) if c.inputs is None else c.inputs for c in cases]
    )
    limits = np.concatenate([case.limits for case in cases])
    rounding = layout.roundoff * (np.abs(limits) + np.abs(direct) @ np.maximum(-lower, upper)) + 1e-240
    # The auditor's bounds differ in the last digits, so a neuron only counts as on or off if it clearly is.
    doubt = 1e-9 * (root.upper[0] - root.lower[0])
    flat = np.where(layout.smooth, 0, np.where(root.lower[0] > doubt, 1, layout.leak))
    steep = np.where(layout.smooth | (root.upper[0] > -doubt), 1, layout.leak)
    ones = np.ones(network.outputs)
    slopes = [*((flat[span], steep[span]) for span in layout.spans), (ones, ones)]
    slacks = [*(root.slack[0, span] for span in layout.spans), root.output_slack[0]]
    steepest = np.empty((len(rows), 2 * network.inputs))
    for number, row in enumerate(rows):
        steepest[number], noise = _steepest(layout, row, slopes, slacks)
        rounding[number] += noise
    rise, fall = np.split(steepest, 2, axis=1)
    return direct - fall, direct + rise, rounding


def _steepest(
    layout: Layout, row: Array, slopes: list[tuple[Array, Array]], slacks: list[Array]
) -> tuple[Array, float]:
    """How fast the row can rise as each input rises, then as each falls; and what rounding can add to it.

    A pass backwards gives intervals for the gradient at each layer. A pass forwards then replaces each
    product of an unknown slope and that gradient by its chord, so that paths of opposite sign cancel.
    """
    middle, radius, noise, gradients = row, 0 * row, 0.0, []
    for layer, (flat, steep), slack in zip(layout.layers[::-1], slopes[::-1], slacks[::-1], strict=True):
        gradients.append((middle, radius))
        corners = np.stack([middle - radius, middle + radius])[:, None] * np.stack([flat, steep])
        low, high = corners.min(axis=(0, 1)), corners.max(axis=(0, 1))
        noise += np.maximum(-low, high) @ slack
        middle = (low + high) / 2 @ layer.weight
        radius = ((high - low) / 2 + layout.roundoff * np.maximum(-low, high)) @ np.abs(layer.weight)
    first = layout.layers[0].weight.T
    step, total = np.vstack([first, -first]), np.zeros(2 * len(first))
    for index, ((flat, steep), (middle, radius)) in enumerate(zip(slopes, gradients[::-1], strict=True)):
        step = step @ layout.layers[index].weight.T if index else step
        centre, spread = step * middle, np.abs(step) * radius
        below, above = np.minimum(centre - spread, 0), np.maximum(centre + spread, 0)
        share = (steep - flat) * above / np.maximum(above - below, 1e-300)
        total += 1e-9 * (above - below).sum(axis=1) - (share * below).sum(axis=1)
        step = step * (flat + share)
    return total + step @ row, noise
