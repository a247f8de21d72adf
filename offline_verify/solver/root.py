"""The pre-activation bounds at the root of a search, over the whole box: by CROWN or by alpha-CROWN.

alpha-CROWN (Xu et al., 2021) gives each side of each unstable neuron an alpha of its own. These go into the
certificate as its `root_slopes`, from which the auditor and a replay get the bounds without optimising.
"""

from __future__ import annotations

import numpy as np

from lapproof.offline_verify.solver.alpha_beta_crown import Duals, Schedule, dual_bound, optimise_alpha
from lapproof.offline_verify.solver.crown import pre_activation_bounds
from lapproof.offline_verify.solver.deadline import check_deadline, is_past
from lapproof.offline_verify.solver.layout import Layout, PaddedSpec
from lapproof.offline_verify.solver.relaxation import PreActivationBounds
from lapproof.offline_verify.spec.certificate import Lemmas, SparseMatrix
from lapproof.offline_verify.spec.network import Array, Indices

_SCHEDULE = Schedule(steps=20, rate=0.4, last_rate=0.05, stop_above_zero=False)
_BLOCK = 256  # sides that are bounded at once


def no_alpha(layout: Layout) -> Lemmas:
    """The `root_slopes` of a root that CROWN alone has bounded."""
    return Lemmas(np.empty(0, np.intp), SparseMatrix.join(layout.hidden, []))


def crown_root(layout: Layout, lower: Array, upper: Array, deadline: float) -> PreActivationBounds:
    """CROWN's pre-activation bounds over the box."""
    return pre_activation_bounds(layout, (lower[None], upper[None]), deadline)


def alpha_crown_root(
    layout: Layout, lower: Array, upper: Array, deadline: float
) -> tuple[PreActivationBounds, Lemmas]:
    """alpha-CROWN's pre-activation bounds over the box, and their alphas. Past the deadline, CROWN's."""
    optimised: list[Indices] = [np.empty(0, np.intp)]
    tables: list[SparseMatrix] = []

    def tighten(index: int, bounds: PreActivationBounds) -> None:
        span = layout.spans[index]
        unstable = np.flatnonzero(layout.unstable(bounds.lower[0, span], bounds.upper[0, span], span))
        all_sides = (2 * (span.start + unstable[:, None]) + [0, 1]).ravel()
        for start in range(0, len(all_sides), _BLOCK):
            if is_past(deadline):
                return
            sides = all_sides[start : start + _BLOCK]
            duals = optimise_alpha(*_as_outputs(layout, index, bounds, sides), _SCHEDULE, deadline)
            alpha = np.full((len(sides), layout.hidden), np.nan, np.float32)
            alpha[:, : span.start] = duals.alpha
            _tighten_sides(layout, index, bounds, sides, alpha)
            optimised.append(sides)
            tables.append(SparseMatrix.of(alpha))

    bounds = pre_activation_bounds(layout, (lower[None], upper[None]), deadline, tighten=tighten)
    return bounds, Lemmas(np.concatenate(optimised), SparseMatrix.join(layout.hidden, tables))


def stored_root(
    layout: Layout, lower: Array, upper: Array, alpha: Lemmas, deadline: float
) -> PreActivationBounds:
    """The pre-activation bounds that a previous proof's alphas give for this network and box."""

    def tighten(index: int, bounds: PreActivationBounds) -> None:
        span = layout.spans[index]
        in_layer = np.flatnonzero((alpha.sides >= 2 * span.start) & (alpha.sides < 2 * span.stop))
        for start in range(0, len(in_layer), _BLOCK):
            check_deadline(deadline)
            rows = in_layer[start : start + _BLOCK]
            _tighten_sides(layout, index, bounds, alpha.sides[rows], alpha.table.take(rows).dense())

    return pre_activation_bounds(layout, (lower[None], upper[None]), deadline, tighten=tighten)


def _as_outputs(
    layout: Layout, index: int, bounds: PreActivationBounds, sides: Indices
) -> tuple[Layout, PaddedSpec, PreActivationBounds]:
    """The problem of bounding some sides of one layer, as the outputs of the network that ends there."""
    span = layout.spans[index]
    rows = np.zeros((len(sides), layout.layers[index].size))
    rows[np.arange(len(sides)), sides // 2 - span.start] = 1 - 2 * (sides % 2)
    before = PreActivationBounds(
        box_lower=bounds.box_lower,
        box_upper=bounds.box_upper,
        lower=bounds.lower[:, : span.start],
        upper=bounds.upper[:, : span.start],
        rounding_error=bounds.rounding_error[:, : span.start],
        output_rounding_error=bounds.rounding_error[:, span],
    )
    return layout.up_to(index), PaddedSpec.minimise(rows), before


def _tighten_sides(
    layout: Layout, index: int, bounds: PreActivationBounds, sides: Indices, alpha: Array
) -> None:
    """Tighten some sides of one layer in place, each with its row of alpha."""
    alpha = alpha[:, : layout.spans[index].start]
    duals = Duals(np.ones((len(sides), 1)), alpha, np.zeros_like(alpha))
    least = dual_bound(*_as_outputs(layout, index, bounds, sides), duals).value
    is_upper = sides % 2 == 1
    np.maximum.at(bounds.lower[0], sides[~is_upper] // 2, least[~is_upper])
    np.minimum.at(bounds.upper[0], sides[is_upper] // 2, -least[is_upper])
