"""Relaxations and bounds, against the functions themselves at many points."""

import dataclasses
import math

import numpy as np
import pytest
from brute_force import random_network
from hypothesis import given, settings
from hypothesis import strategies as st

from lapproof.offline_verify.audit.bounds import Bounder
from lapproof.offline_verify.solver.crown import back_substitute
from lapproof.offline_verify.solver.layout import Layout
from lapproof.offline_verify.solver.output_bounds import BOUNDS
from lapproof.offline_verify.solver.relaxation import relax
from lapproof.offline_verify.solver.root import crown_root
from lapproof.offline_verify.spec.network import ELU, TANH, Network, dense

seeds = st.integers(0, 2**32)


def lines_of_the_search(curve, lower, upper):
    lines = relax(lower, upper, np.ones(1), np.int8([curve]))
    return lines.lower_slope, lines.lower_offset, lines.upper_slope, lines.upper_offset


def lines_of_the_auditor(curve, lower, upper):
    bounder = Bounder(Network((dense([[1]], [0], curve=curve), dense([[1]], [0], 1.0))), float32=False)
    unbounded = bounder.start(np.zeros(1), np.zeros(1))
    return bounder.lines(0, dataclasses.replace(unbounded, lower=lower, upper=upper))[:4]


def elu(z):
    return np.where(z > 0, z, np.exp(-np.abs(z)) - 1)


def intervals():
    """Points, slivers and wide intervals: at 0, around the bend, on one side, and far out in the tails."""
    sizes = np.array([0, 1e-300, 1e-9, 1e-6, 1e-3, 0.1, 0.5, 0.66, 1, 2, 5, 18, 19.5, 40, 1e3, 1e9, 1e30])
    ends = np.r_[sizes, -sizes]
    pairs = [(a, b) for a in ends for b in ends if a <= b] + [(a, a + size) for a in ends for size in sizes]
    return np.vstack([pairs, np.sort(np.random.default_rng(0).normal(0, 3, (300, 2)))])


@pytest.mark.parametrize("lines_of", [lines_of_the_search, lines_of_the_auditor])
@pytest.mark.parametrize(("curve", "function"), [(TANH, np.tanh), (ELU, elu)])
def test_the_relaxation_of_a_curve_encloses_it_and_touches_it(lines_of, curve, function):
    """The two share a formula, so an audit cannot vouch for it. Here neither has its rounding allowance."""
    lower, upper = np.hsplit(intervals(), 2)
    lower_slope, lower_offset, upper_slope, upper_offset = lines_of(curve, lower, upper)
    evenly = lower + (upper - lower) * np.linspace(0, 1, 1001)
    near_the_bend = np.broadcast_to(np.linspace(-20, 20, 4001), (len(lower), 4001))
    z = np.clip(np.hstack([evenly, near_the_bend]), lower, upper)
    for clearance in (
        function(z) - (lower_slope * z + lower_offset),
        (upper_slope * z + upper_offset) - function(z),
    ):
        clearance /= np.maximum(1, function(upper))  # an ELU has no bound
        assert clearance.min() > -1e-15
        assert clearance.min(axis=1).max() < 1e-4


@given(seeds)
@settings(max_examples=20)
def test_back_substitution_gives_a_linear_function_below_the_real_one(seed):
    random = np.random.default_rng(seed)
    network = random_network(random, [3, 6, 5, 1], leaks=(0.0, 0.0, 0.2, 1.0))
    layout, (first, second, _) = Layout.of(network.layers, False), network.layers
    relaxation = crown_root(layout, -np.ones(3), np.ones(3), math.inf).relaxation(layout, sound=True)
    on_h, on_z, constant = random.normal(size=(8, 5)), random.normal(size=(8, 11)), random.normal(size=8)
    on_x, offset = back_substitute(layout, relaxation, 2, on_h, on_z, constant)
    x = np.clip(random.uniform(-1.3, 1.3, (2000, 3)), -1, 1)
    z1 = x @ first.weight.T + first.bias
    z2 = first.activate(z1) @ second.weight.T + second.bias
    real = second.activate(z2) @ on_h.T + np.hstack([z1, z2]) @ on_z.T + constant
    assert np.all(x @ on_x.T + offset <= real)


@settings(max_examples=40)
@given(seeds, st.booleans())
def test_every_kind_of_bound_encloses_the_outputs(seed, smooth):
    random = np.random.default_rng(seed)
    network = random_network(random, [3, 8, 8, 2], leaks=(0.0, 0.2, 1.0))
    if smooth:
        first = network.layers[0]
        network = Network(
            (dense(3 * first.weight, first.bias, 0, random.integers(0, 3, 8)), *network.layers[1:])
        )
    lower = random.uniform(-1, 0, 3)
    upper = lower + random.uniform(0, 2, 3) * random.choice([0.01, 1])
    y = network(lower + (upper - lower) * np.clip(random.uniform(-0.3, 1.3, (3000, 3)), 0, 1))
    for name, bounds in BOUNDS.items():
        low, high = bounds(network, lower, upper, False)
        assert np.all((low <= y) & (y <= high)), name
