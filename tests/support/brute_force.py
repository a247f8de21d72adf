"""Small random problems, and their exact answer by a linear programme for every pattern of ReLUs."""

import dataclasses
import itertools
from itertools import pairwise

import highspy
import numpy as np

from lapproof.offline_verify.spec.network import Network, dense
from lapproof.offline_verify.spec.problem import Disjunct, Problem, Region


def case(outputs, limits, inputs=None, strict=False):
    outputs, limits = np.array(outputs, float, ndmin=2), np.array(limits, float, ndmin=1)
    inputs = None if inputs is None else np.array(inputs, float, ndmin=2)
    return Disjunct(outputs, inputs, limits, np.full(len(limits), strict))


def problem_of(network, lower, upper, *cases, float32=False):
    return Problem(network, (Region(np.array(lower, float), np.array(upper, float), cases),), float32)


def random_network(random, sizes, leaks=(0.0,)):
    layers = [
        dense(
            random.normal(size=(after, before)) / before**0.5,
            random.normal(size=after) * 0.3,
            random.choice(leaks, after),
        )
        for before, after in pairwise(sizes)
    ]
    return Network((*layers[:-1], dense(layers[-1].weight, layers[-1].bias, 1.0)))


def random_problem(random, margin):
    """A problem whose least excess is exactly `margin`: safe if that is positive."""
    hidden = [[6], [3, 3], [2, 2, 2], [4, 2], []][random.integers(5)]
    inputs = int(random.integers(1, 5))
    network = random_network(random, [inputs, *hidden, 2], leaks=(0.0, 0.0, 0.0, 0.1, 1.0))
    lower = random.uniform(-1.5, 0, inputs)
    upper = lower + random.uniform(0, 2.5, inputs) * (random.random(inputs) > 0.1)
    cases = []
    for rows in random.integers(1, 4, random.integers(1, 3)):
        named = random.normal(size=(rows, inputs)) if random.random() < 0.25 else None
        cases.append(case(random.normal(size=(rows, 2)), random.normal(size=rows), named))
    return with_margin(problem_of(network, lower, upper, *cases), margin)


def with_margin(problem, margin):
    (region,), shift = problem.regions, least_excess(problem) - margin
    cases = [dataclasses.replace(each, limits=each.limits + shift) for each in region.cases]
    return problem_of(problem.network, region.lower, region.upper, *cases)


def perturbed(random, network, size):
    return Network(
        tuple(
            dense(
                layer.weight + size * random.normal(size=layer.weight.shape),
                layer.bias + size * random.normal(size=layer.size),
                layer.negative_slope,
            )
            for layer in network.layers
        )
    )


def least_excess(problem):
    """The least, over points and cases, of the largest excess of a row."""
    layers, inputs, best = problem.network.layers, problem.network.inputs, np.inf
    choices = [(1,) if leak == 1 else (1, -1) for layer in layers[:-1] for leak in layer.negative_slope]
    for pattern in itertools.product(*choices):
        h, signs, limits = np.eye(inputs, inputs + 1), iter(pattern), []  # rows are affine in x
        for layer in layers:
            h = layer.weight @ h + np.outer(layer.bias, np.eye(inputs + 1)[-1])
            for neuron in range(layer.size if layer is not layers[-1] else 0):
                sign = next(signs)
                limits += [-sign * h[neuron]] if layer.negative_slope[neuron] < 1 else []
                h[neuron] *= 1 if sign > 0 else layer.negative_slope[neuron]
        for region in problem.regions:
            for each in region.cases:
                rows = each.outputs @ h
                rows[:, -1] -= each.limits
                rows[:, :-1] += 0 if each.inputs is None else each.inputs
                best = min(best, _least_maximum(rows, limits, region))
    return best


def _least_maximum(rows, limits, region):
    solver, count = highspy.Highs(), len(region.lower) + 1
    solver.setOptionValue("output_flag", False)
    solver.setOptionValue("threads", 1)
    solver.setOptionValue("presolve", "off")  # it can call a feasible programme infeasible
    solver.addVars(count, np.r_[region.lower, -1e9], np.r_[region.upper, 1e9])
    solver.changeColCost(count - 1, 1.0)
    for row, on_t in [*((row, -1.0) for row in rows), *((row, 0.0) for row in limits)]:
        solver.addRow(-np.inf, -row[-1], count, np.arange(count, dtype=np.int32), np.r_[row[:-1], on_t])
    solver.run()
    if solver.getModelStatus() == highspy.HighsModelStatus.kInfeasible:
        return np.inf
    assert solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return solver.getInfo().objective_function_value


def is_unsafe(problem, x):
    y = problem.network(x)
    return any(
        np.all((region.lower <= x) & (x <= region.upper))
        and np.all(each.outputs @ y + (0 if each.inputs is None else each.inputs @ x) <= each.limits + 1e-12)
        for region in problem.regions
        for each in region.cases
    )


def figure_2():
    """The network of the continuous verification paper's Figure 2, up to n4."""
    return Network(
        (dense([[1, -2], [-2, 1], [1, -1]], [0, 0, 0]), dense([[2, 2, -1]], [0]), dense([[1]], [0], 1.0))
    )


def hard_problem(seed=0, sizes=(20, 24, 12, 1), share=0.15):
    """Safe by a little more than a long attack suggests, so that it needs a tree."""
    random = np.random.default_rng(seed)
    network, x = random_network(random, sizes), random.uniform(-1, 1, (400, sizes[0]))
    for _ in range(400):
        tried = np.clip(x + random.normal(size=x.shape) * (random.random(x.shape) < 0.2), -1, 1)
        x = np.where(network(tried) > network(x), tried, x)
    top, middle = network(x).max(), network(np.zeros(sizes[0]))[0]
    return problem_of(network, [-1] * sizes[0], [1] * sizes[0], case([-1], -(top + share * (top - middle))))
