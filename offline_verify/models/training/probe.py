"""The linear probe, and the thresholds at which it says "left curve" and "right curve"."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lapproof.monitor.box import Activations, neuron_scale
from lapproof.offline_verify.models.training.head import Dense
from lapproof.offline_verify.spec.network import Array
from lapproof.offline_verify.spec.properties import STRAIGHT_AHEAD
from lapproof.vehicle.model.model import WAYPOINT_WIDTH_PX, Examples

PENALTIES = np.logspace(-3, 2, 16)
FOLDS = 5
MAX_UNKNOWNS = 1500  # frames or neurons, whichever are fewer; the fit's time grows with the cube of this
MIN_GAP = 2 / WAYPOINT_WIDTH_PX
MIN_GAP_SPREADS = 0.25
NO_CURVES_BELOW = 0.01  # of the frames


@dataclass(frozen=True)
class Turns:
    left: float
    centre: float
    right: float
    moved: tuple[str, ...]  # the sides whose fifth came too near the centre to be called a curve
    missing: tuple[str, ...]  # the sides to which the data has no curves


def standardisation(features: Activations) -> tuple[Array, Array]:
    """Each neuron's mean and spread. Neurons that hardly move get a floor, or they would be magnified."""
    return features.mean(axis=0, dtype=np.float64), neuron_scale(features.std(axis=0)).astype(np.float64)


def fit_probe(examples: Examples) -> Dense:
    """Ridge regression. Neighbouring frames are alike, so the penalty is chosen on blocks of time."""
    features, labels = examples.features, examples.labels
    if features.shape[1] > MAX_UNKNOWNS:
        stride = math.ceil(len(labels) / MAX_UNKNOWNS)
        features, labels = features[::stride], labels[::stride]
    errors = np.zeros(len(PENALTIES) + 1)
    for block in np.array_split(np.arange(len(labels)), FOLDS):
        probes = _ridge(np.delete(features, block, axis=0), np.delete(labels, block))
        errors += np.square(np.clip(probes(features[block]), 0, 1) - labels[block, None]).sum(axis=0)
    probes, best = _ridge(features, labels), [int(errors.argmin())]
    return Dense(probes.weight[best], probes.bias[best])


def choose_turns(probe: Dense, examples: Examples) -> Turns:
    """The ends of the probe's lowest and highest fifths, each on its own side of straight ahead.

    A threshold on or across the centre would give a contract that even the probe alone breaks. It is
    moved outwards, and its contract then covers less than a fifth of the frames.
    """
    says = probe(examples.features)[:, 0]
    low, high = map(float, np.quantile(says, [0.2, 0.8]))
    gap = max(MIN_GAP, MIN_GAP_SPREADS * float(says.std()))
    left, right = round(min(low, STRAIGHT_AHEAD - gap), 4), round(max(high, STRAIGHT_AHEAD + gap), 4)
    moved = {"left": low > STRAIGHT_AHEAD - gap, "right": high < STRAIGHT_AHEAD + gap}
    curves = {
        "left": (says <= left) & (examples.labels < STRAIGHT_AHEAD),
        "right": (says >= right) & (examples.labels > STRAIGHT_AHEAD),
    }
    missing = tuple(side for side, frames in curves.items() if frames.mean() < NO_CURVES_BELOW)
    return Turns(left, STRAIGHT_AHEAD, right, tuple(side for side in moved if moved[side]), missing)


def _ridge(features: Activations, labels: Activations) -> Dense:
    """One output for each of the penalties, and one from the best neuron alone.

    A neuron that is itself an estimate of the label would be drowned by a penalty that suits the others.
    """
    mean, spread = standardisation(features)
    scaled, centred, count = (features - mean) / spread, labels - labels.mean(), len(labels)
    pull, power = scaled.T @ centred / count, np.maximum(np.square(scaled).mean(axis=0), PENALTIES[0])
    if count >= len(mean):
        variances, axes = np.linalg.eigh(scaled.T @ scaled / count)
        weight = (pull @ axes / (variances + PENALTIES[:, None])) @ axes.T
    else:
        variances, axes = np.linalg.eigh(scaled @ scaled.T / count)
        weight = (centred @ axes / (variances + PENALTIES[:, None])) @ axes.T @ scaled / count
    alone = np.where(np.arange(len(mean)) == np.argmax(pull**2 / power), pull / power, 0)
    weight = np.vstack([weight, alone]) / spread
    return Dense(weight, labels.mean() - weight @ mean)
