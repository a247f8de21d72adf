"""The search for unsafe points by projected gradient descent."""

from __future__ import annotations

import time

import numpy as np

from lapproof.offline_verify.solver.layout import Layout, PaddedSpec
from lapproof.offline_verify.spec.network import Array, Network

_BUDGET_NS = 3_000_000  # for the random points that the opening attack starts from


def worst_excess(network: Network, goal: PaddedSpec, x: Array) -> Array:
    """At most 0 where point k meets case k."""
    excess = np.where(goal.real, goal.excess(x, network(x)), -1e300).max(axis=1)
    return np.where(np.isnan(excess), np.inf, excess)


def opening_attack(
    layout: Layout, goal: PaddedSpec, lower: Array, upper: Array, seed: int, deadline: float
) -> tuple[Array, Array]:
    """Descend from the best of some random points. Returns the ends and their excess, worst first."""
    random = np.random.default_rng(seed)
    count = int(np.clip(_BUDGET_NS // layout.pass_cost, 64, 1024))
    # Stretched, so that faces and corners, where violations tend to be, get a share of the points.
    share = np.clip(
        0.5 + random.uniform(-1, 1, (count, len(lower))) * random.uniform(0.5, 1.2, (count, 1)), 0, 1
    )
    share[0] = 0.5
    x = np.clip(lower + share * (upper - lower), lower, upper)
    case = (
        np.arange(count) % len(goal.limits)
        if len(goal.limits) <= count
        else random.permutation(len(goal.limits))[:count]
    )
    excess = worst_excess(layout.network, goal.take(case), x)
    rank = np.empty(count)
    for each in set(case.tolist()):
        mine = np.flatnonzero(case == each)
        rank[mine[np.argsort(excess[mine])]] = np.arange(len(mine))
    chosen = np.lexsort((excess, rank))[:32]
    x, excess = descend(layout.network, goal.take(case[chosen]), x[chosen], (lower, upper), 30, deadline)
    return x[np.argsort(excess)], np.sort(excess)


def descend(
    network: Network, goal: PaddedSpec, x: Array, box: tuple[Array, Array], steps: int, deadline: float
) -> tuple[Array, Array]:
    """Move point k towards case k. Returns the best point of each path, and its excess."""
    best, best_x = np.full(len(x), np.inf), x.copy()
    each, heading, weights = np.arange(len(x)), np.zeros_like(x), np.zeros(goal.limits.shape)
    stride = np.resize([0.25, 0.04, 0.1], len(x))[:, None] * (
        box[1] - box[0]
    )  # no one length suits all networks
    for step in range(steps + 1):
        h, slopes = x, []
        for layer in network.layers:
            z = h @ layer.weight.T + layer.bias
            h = layer.activate(z)
            slope = np.maximum(z > 0, layer.leak)
            slopes.append(np.where(layer.smooth, 1 - h * h, slope) if layer.smooth.any() else slope)
        excess = np.where(goal.real, goal.excess(x, h), -1e300)
        row = excess.argmax(axis=1)
        better = excess[each, row] < best
        best[better], best_x[better] = excess[each, row][better], x[better]
        if step == steps or time.monotonic() > deadline:
            break
        # Rows gain weight while they are furthest from holding, so the weights settle on the ridge between
        # them.
        weights *= 1 - (pace := max(1 / (step + 1), 0.4 * 0.25 ** (step / steps)))
        weights[each, row] += pace
        pull = (weights + (np.arange(goal.rows) == row[:, None]) * 0.25)[:, :, None]
        gradient = (pull * goal.outputs).sum(axis=1)
        for layer, slope in zip(network.layers[::-1], slopes[::-1], strict=True):
            gradient = (gradient * slope) @ layer.weight
        if goal.inputs is not None:
            gradient += (pull * goal.inputs).sum(axis=1)
        heading = 0.6 * heading + gradient / (np.abs(gradient).sum(axis=1, keepdims=True) + 1e-300)
        x = np.clip(x - 0.03 ** (step / steps) * stride * np.sign(heading), *box)
    return best_x, best
