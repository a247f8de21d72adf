"""Straight lines below and above each activation, between the neuron's bounds."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lapproof.offline_verify.spec.network import Array, Indices, Mask


@dataclass(frozen=True, eq=False)
class Ranges:
    """What is known of a batch of subproblems. An array with one row holds for all of them."""

    box_lower: Array
    box_upper: Array
    lower: Array  # of each hidden neuron, before its activation
    upper: Array
    slack: Array  # `Layout.slack` of each hidden neuron
    output_slack: Array

    def take(self, rows: Indices) -> Ranges:
        return Ranges(*(array if len(array) == 1 else array[rows] for array in vars(self).values()))


@dataclass(frozen=True, eq=False)
class Lines:
    lower_slope: Array
    upper_slope: Array
    lower_offset: Array
    upper_offset: Array


def relax(lower: Array, upper: Array, leak: Array, smooth: Mask, slack: Array | float = 0.0) -> Lines:
    below, share = np.minimum(lower, 0), np.maximum(upper, 0)
    width = share - below
    share /= np.maximum(width, np.finfo(width.dtype).tiny, out=width)
    # The slope with the least area jumps from 0 to 1 at a share of one half. A steep ramp does as well, and
    # lets the auditor, whose bounds differ in the last digits, arrive at the same lines.
    ramp = np.clip(16 * share - 7.5, 0, 1)
    below *= share
    if leak.any():
        ramp, share, below = leak + (1 - leak) * ramp, leak + (1 - leak) * share, (1 - leak) * below
    lines = Lines(
        ramp, share, np.negative(np.broadcast_to(slack, share.shape), dtype=share.dtype), slack - below
    )
    if smooth.any():
        slope, least, most = _tanh_band(lower[:, smooth], upper[:, smooth])
        lines.lower_slope[:, smooth] = lines.upper_slope[:, smooth] = slope
        lines.lower_offset[:, smooth] += least
        lines.upper_offset[:, smooth] += most
    return lines


def _tanh_band(lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """A slope, and the range of `tanh(z) - slope * z`, whose extremes are at the ends or where it is flat."""
    slope = np.clip((np.tanh(upper + 1e-6) - np.tanh(lower - 1e-6)) / (np.abs(upper - lower) + 2e-6), 0, 1)
    flat = np.arctanh(np.minimum(np.sqrt(1 - slope), 1 - 2.0**-53))
    points = np.stack([lower, upper, np.clip(flat, lower, upper), np.clip(-flat, lower, upper)])
    rest = np.tanh(points) - slope * points
    return slope, rest.min(axis=0), rest.max(axis=0)


def dot(left: Array, right: Array) -> Array:
    """Row by row, where `right` may have one row for all."""
    return np.asarray(left @ right[0] if len(right) == 1 else np.einsum("...pn,pn->...p", left, right))


def least(rows: Array, lower: Array, upper: Array) -> Array:
    """The minimum of each linear function over its box."""
    return dot(rows, (lower + upper) / 2) - dot(np.abs(rows), (upper - lower) / 2)
