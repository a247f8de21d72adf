"""Fitting and tuning a head on features. No images are involved."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from threadpoolctl import threadpool_limits

from lapproof.errors import InputError
from lapproof.monitor.box import Box
from lapproof.offline_verify.models.config import HeadKind, TrainingConfig
from lapproof.offline_verify.models.training.findings import Pairs
from lapproof.offline_verify.models.training.head import Dense, HeadWeights
from lapproof.offline_verify.models.training.ibp_training import train_branch, unit_direction
from lapproof.offline_verify.models.training.output_range import OutputRange, enforce, required_range
from lapproof.offline_verify.models.training.probe import Turns, choose_turns, fit_probe, standardisation
from lapproof.offline_verify.spec.properties import output_range, parse_properties, turn_contracts
from lapproof.progress import Progress, silent
from lapproof.vehicle.model.model import WAYPOINT_WIDTH_PX, Examples


@dataclass(frozen=True, eq=False)
class FittedHead:
    weights: HeadWeights
    properties: str  # the TOML that it was trained to satisfy
    turns: Turns | None


def fit_head(
    examples: Examples,
    domain: Box,
    kind: HeadKind,
    recipe: TrainingConfig,
    seed: int = 0,
    progress: Progress = silent,
) -> FittedHead:
    """A probe and residual with the turn contracts, or a plain head with v in [0, 1]."""
    if np.ptp(examples.labels) < 1 / WAYPOINT_WIDTH_PX:
        raise InputError(
            f"Every training label is {examples.labels[0]:.2f}, so there is nothing to learn. "
            "Add a drive with turns both ways."
        )
    if not np.ptp(examples.features, axis=0).any():
        raise InputError(
            "Every training frame looks the same to the network. Check the camera and record again."
        )
    random = np.random.default_rng(seed)
    guide = fit_probe(examples)
    turns = choose_turns(guide, examples) if kind == "probe" else None
    properties = turn_contracts(turns.left, turns.centre, turns.right) if turns else output_range()
    goal = required_range(parse_properties(properties, "properties"), bool(turns), domain, recipe.bound_width)
    rest = 0.0 if turns else float(np.median(examples.labels))
    start = HeadWeights(_first_guess(guide, examples, goal, recipe, rest, random), guide if turns else None)
    return FittedHead(_train(start, guide, [examples], goal, recipe, random, progress), properties, turns)


def tune_head(
    head: HeadWeights,
    properties: str,
    old: Examples,
    new: Examples,
    domain: Box,
    recipe: TrainingConfig,
    learning_rate: float = 1e-3,
    seed: int = 0,
    progress: Progress = silent,
    pairs: Pairs | None = None,
) -> HeadWeights:
    """Go on training the branch, with half of each batch from the old examples. The probe stays.

    With `pairs`, v on a failure is also drawn to its label, and to v on its seed. `new` may then be empty.
    """
    parsed = parse_properties(properties, "properties.toml")
    goal = required_range(parsed, bool(head.probe), domain, recipe.bound_width)
    recipe = recipe.model_copy(update={"steps": recipe.tuning_steps, "learning_rate": learning_rate})
    guide = head.probe or fit_probe(old)
    sets = [old, new] if len(new.labels) else [old]
    return _train(head, guide, sets, goal, recipe, np.random.default_rng(seed), progress, pairs)


def _train(
    head: HeadWeights,
    guide: Dense,
    sets: Sequence[Examples],
    goal: OutputRange,
    recipe: TrainingConfig,
    random: np.random.Generator,
    progress: Progress,
    pairs: Pairs | None = None,
) -> HeadWeights:
    # The matrices are too small to share, and results stay the same on any core count.
    with threadpool_limits(1):
        branch = train_branch(head, guide, sets, goal, recipe, random, progress, pairs)
    if not all(np.isfinite(layer.weight).all() and np.isfinite(layer.bias).all() for layer in branch):
        raise InputError("Training diverged. Lower the learning rate.")
    if recipe.enforce_bound:
        branch = enforce(branch, goal, 0.0 if head.probe else float(np.median(sets[0].labels)))
    return dataclasses.replace(head, branch=branch)


def _first_guess(
    guide: Dense,
    examples: Examples,
    goal: OutputRange,
    recipe: TrainingConfig,
    rest: float,
    random: np.random.Generator,
) -> tuple[Dense, ...]:
    """Random layers whose output is near `rest`, and whose bounds start within reach of the goal."""
    mean, spread = standardisation(examples.features)
    sizes = [len(mean), *recipe.hidden, 1]
    weights = [random.uniform(-1, 1, (after, before)) / before**0.5 for before, after in pairwise(sizes)]
    biases = [np.zeros(size) for size in sizes[1:]]
    along = random.normal(0, 0.5, (sizes[1], 1))
    weights[0] = along * unit_direction(guide, examples) + recipe.feature_rate * weights[0] / spread
    biases[0] = along[:, 0] * random.normal(0, 0.7, sizes[1]) - weights[0] @ mean
    if recipe.bound_weight and len(recipe.hidden) > 1:
        reach = 1 + np.abs(weights[0]) @ goal.radius
        weights[1], biases[1] = np.where(weights[1] > 0, weights[1] / reach, weights[1]), np.ones(sizes[2])
    weights[-1] *= 0.1 * float(examples.labels.std())
    biases[-1] += rest
    return tuple(map(Dense, weights, biases))
