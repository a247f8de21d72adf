"""Bounds on a network's outputs over a box, with no branching: IBP, symbolic, CROWN and alpha-CROWN.

Each takes the network, the box, whether to cover float32's rounding, and a deadline for `OutOfTime`.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from lapproof.offline_verify.solver.alpha_beta_crown import Duals, Schedule, dual_bound, optimise_alpha
from lapproof.offline_verify.solver.ibp import Interval, ibp_bounds, symbolic_bounds
from lapproof.offline_verify.solver.layout import Layout, PaddedSpec
from lapproof.offline_verify.solver.root import alpha_crown_root, crown_root
from lapproof.offline_verify.spec.network import Array, Network

_SCHEDULE = Schedule(steps=40, rate=0.4, last_rate=0.01, stop_above_zero=False)


def crown_bounds(
    network: Network, lower: Array, upper: Array, float32: bool = False, deadline: float = math.inf
) -> Interval:
    """Bounds on each output by CROWN."""
    layout, spec = Layout.of(network.layers, float32), _both_sides(network)
    with np.errstate(all="ignore"):
        root = crown_root(layout, lower, upper, deadline)
        duals = Duals.crown(np.ones((spec.disjuncts, 1)), layout.hidden)
        least = dual_bound(layout, spec, root, duals).value
    return least[: network.outputs], -least[network.outputs :]


def alpha_crown_bounds(
    network: Network, lower: Array, upper: Array, float32: bool = False, deadline: float = math.inf
) -> Interval:
    """Bounds on each output by alpha-CROWN, which optimises the hidden neurons' bounds too."""
    layout, spec = Layout.of(network.layers, float32), _both_sides(network)
    with np.errstate(all="ignore"):
        root, _ = alpha_crown_root(layout, lower, upper, deadline)
        duals = optimise_alpha(layout, spec, root, _SCHEDULE, deadline)
        least = dual_bound(layout, spec, root, duals).value
    return least[: network.outputs], -least[network.outputs :]


def _both_sides(network: Network) -> PaddedSpec:
    """The specification that minimises each output, and then each one's negative."""
    identity = np.eye(network.outputs)
    return PaddedSpec.minimise(np.vstack([identity, -identity]))


# By their names in `--method`.
BOUNDS: dict[str, Callable[[Network, Array, Array, bool, float], Interval]] = {
    "interval": ibp_bounds,
    "symbolic": symbolic_bounds,
    "linear": crown_bounds,
    "optimised": alpha_crown_bounds,
}
