"""The best duals of one subproblem, from its linear programme. HiGHS only suggests; `evaluate` judges."""

from __future__ import annotations

import numpy as np

from lapproof.offline_verify.solver.crown import Duals
from lapproof.offline_verify.solver.layout import Layout, PaddedSpec
from lapproof.offline_verify.solver.relaxation import Ranges, relax
from lapproof.offline_verify.spec.network import Array, Indices, Mask

# Sparse rows: how many entries each has, the entries' columns and values, and the rows' two limits.
_Block = tuple[Indices, Indices, Array, Array, Array]


def solve_lp(
    layout: Layout, goal: PaddedSpec, ranges: Ranges, time_limit_s: float
) -> tuple[Duals, Array] | None:
    """Duals and the worst point of the relaxation, or None if the solver does not reach an optimum.

    Minimises t, by which the case's rows and the neurons' bounds may be missed. That programme is always
    feasible, so contradictory splits show as t > 0, with duals that can be checked.
    """
    import highspy

    blocks = _constraints(layout, goal, ranges)
    counts, columns, values, row_lower, row_upper = map(np.concatenate, zip(*blocks, strict=True))
    free = np.full(2 * layout.hidden + 1, np.inf)
    variables = layout.inputs + len(free)
    solver = highspy.Highs()  # type: ignore[no-untyped-call, unused-ignore]
    options: dict[str, bool | float | str] = {
        "output_flag": False,
        "presolve": "off",
        "threads": 1,
        "time_limit": min(max(time_limit_s, 0.01), 10.0),
    }
    for option, value in options.items():
        solver.setOptionValue(option, value)
    solver.addVars(variables, np.r_[ranges.box_lower[0], -free[:-1], -1e15], np.r_[ranges.box_upper[0], free])
    solver.changeColCost(variables - 1, 1.0)
    starts = (np.cumsum(counts) - counts).astype(np.int32)
    solver.addRows(len(counts), row_lower, row_upper, len(values), starts, columns.astype(np.int32), values)
    if (solver.getNumCol(), solver.getNumRow()) != (variables, len(counts)):
        return None  # HiGHS turns down numbers that are very large
    if solver.run() == highspy.HighsStatus.kError:
        # A thread's first run fixes its number of threads. If that run was our caller's, 0 adopts it.
        solver.setOptionValue("threads", 0)
        solver.run()
    solution = solver.getSolution()
    if solver.getModelStatus() != highspy.HighsModelStatus.kOptimal or not solution.dual_valid:
        return None
    point = np.clip(solution.col_value[: layout.inputs], ranges.box_lower[0], ranges.box_upper[0])
    prices = -np.array(solution.row_dual)
    return _duals(layout, goal, ranges, np.maximum(prices[: goal.rows], 0), -prices[goal.rows :]), point


def _constraints(layout: Layout, goal: PaddedSpec, ranges: Ranges) -> list[_Block]:
    """Columns are x, h, z and t. The case's rows come first, then those that define z."""
    h, z, t = layout.inputs, layout.inputs + layout.hidden, layout.inputs + 2 * layout.hidden
    sources = [slice(0, h), *(slice(h + span.start, h + span.stop) for span in layout.spans)]
    case = np.zeros((goal.rows, t + 1))
    case[:, sources[-1]], case[:, t] = goal.outputs[0] @ layout.layers[-1].weight, -1
    if goal.inputs is not None:
        case[:, :h] += goal.inputs[0]
    blocks = [
        _block(case, np.arange(t + 1), -np.inf, goal.limits[0] - goal.outputs[0] @ layout.layers[-1].bias)
    ]
    for layer, span, source in zip(layout.layers, layout.spans, sources, strict=False):
        columns = np.column_stack([np.tile(np.r_[source], (layer.size, 1)), z + np.r_[span]])
        blocks.append(_block(np.c_[-layer.weight, np.ones(layer.size)], columns, layer.bias, layer.bias))

    def each(which: Mask, *numbers: Array | float) -> _Block:
        """A row for each of some neurons, from its coefficients on h, z and t, and its two limits."""
        table, neurons = np.stack(np.broadcast_arrays(*numbers), axis=1)[which], np.flatnonzero(which)
        columns = np.column_stack([h + neurons, z + neurons, np.full_like(neurons, t)])
        return _block(table[:, :3], columns, table[:, 3], table[:, 4])

    lines = relax(ranges.lower, ranges.upper, layout.leak, layout.smooth)
    bent = layout.bent(ranges.lower, ranges.upper)[0]
    kinked, limited = bent & ~layout.smooth, (layout.leak < 1) | layout.smooth
    slope, top, bottom = lines.upper_slope[0], lines.upper_offset[0], lines.lower_offset[0]
    give = np.minimum(1.0, np.abs(ranges.lower[0]) + np.abs(ranges.upper[0]))
    return [
        *blocks,
        each(np.ones_like(bent), 1, -slope, -give * bent, np.where(bent, -np.inf, 0), top),
        each(bent, 1, -np.where(kinked, 1, slope), 0, bottom, np.inf),
        each(kinked, 1, -layout.leak, 0, 0, np.inf),
        each(limited, 0, 1, give, ranges.lower[0], np.inf),
        each(limited, 0, 1, -give, -np.inf, ranges.upper[0]),
    ]


def _block(values: Array, columns: Indices, lower: Array | float, upper: Array | float) -> _Block:
    used, zero = values != 0, np.zeros(len(values))
    return (
        used.sum(axis=1),
        np.broadcast_to(columns, used.shape)[used],
        values[used],
        zero + lower,
        zero + upper,
    )


def _duals(layout: Layout, goal: PaddedSpec, ranges: Ranges, weights: Array, on_z: Array) -> Duals:
    """Slopes and multipliers under which the coefficients on z are the programme's."""
    lines = relax(ranges.lower, ranges.upper, layout.leak, layout.smooth)
    kinked = layout.bent(ranges.lower, ranges.upper)[0] & ~layout.smooth
    on_z = on_z[: layout.hidden]
    on_h = np.zeros(layout.hidden)
    following = [*(on_z[span] for span in layout.spans[1:]), weights @ goal.outputs[0]]
    for span, layer, rows in zip(layout.spans, layout.layers[1:], following, strict=False):
        on_h[span] = rows @ layer.weight
    free = kinked & (on_h > 0)
    slopes = np.clip(on_z / np.where(free, on_h, 1), layout.leak, 1)
    multipliers = on_z - on_h * np.where(free, slopes, lines.upper_slope[0])
    multipliers[np.abs(multipliers) < 1e-9 * np.abs(on_h)] = 0
    parts = (weights, np.where(free, slopes, np.nan), multipliers)
    return Duals(*(part[None].astype(np.float32) for part in parts))
