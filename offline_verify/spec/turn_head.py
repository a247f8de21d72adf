"""A left, straight or right softmax head on a model's Flatten features. It does not drive the car.

A proof is about the head that is stored with it, so no verdict rests on how well that head was fitted.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lapproof.errors import InputError
from lapproof.monitor.box import Activations, neuron_scale
from lapproof.offline_verify.spec.network import Array, Indices, Network, dense
from lapproof.vehicle.model.model import Examples

TURNS = ("left", "straight", "right")
_PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003)
_CHECK_SHARE = 0.2  # the last frames choose the penalty, since neighbouring ones are alike
_STEPS = 200


@dataclass(frozen=True, eq=False)
class TurnHead:
    """A linear classifier of the turn ahead."""

    weight: Activations  # (3, Flatten neurons)
    bias: Activations
    edges: Activations  # a label below the first is "left", and one above the second "right"

    @property
    def network(self) -> Network:
        return Network((dense(self.weight, self.bias, negative_slope=1.0),))

    def __call__(self, x: Array) -> Array:
        """The logits, in float32."""
        return np.asarray(x.astype(np.float32) @ self.weight.T + self.bias, np.float64)

    def as_bytes(self) -> bytes:
        return np.concatenate([self.edges, self.bias, self.weight.ravel()]).astype("<f4").tobytes()

    @staticmethod
    def from_bytes(content: object, inputs: int) -> TurnHead | None:
        if not isinstance(content, bytes) or len(content) != 4 * (5 + 3 * inputs):
            return None
        edges, bias, weight = np.split(np.frombuffer(content, "<f4"), [2, 5])
        finite = all(np.isfinite(part).all() for part in (edges, bias, weight))
        return TurnHead(weight.reshape(3, inputs), bias, edges) if finite else None


def turn_of(labels: Activations, edges: Activations) -> Indices:
    """Each label's place in `TURNS`."""
    return np.asarray(1 + (labels > edges[1]).astype(np.intp) - (labels < edges[0]))


def fit_turn_head(examples: Examples) -> TurnHead:
    """A head fitted by multinomial logistic regression. Left and right are the labels' outer thirds."""
    edges = np.quantile(examples.labels, [1 / 3, 2 / 3]).astype(np.float32)
    turns = turn_of(examples.labels, edges)
    if len(np.unique(turns)) < 2 or len(turns) < 10:
        raise InputError("the model's training frames hold too few turns to tell apart. Train on more.")
    mean = examples.features.mean(axis=0, dtype=np.float64)
    spread = neuron_scale(examples.features.std(axis=0))
    scaled = np.column_stack([(examples.features - mean) / spread, np.ones(len(turns))])
    split = round(len(turns) * (1 - _CHECK_SHARE))
    tried = [_fit(scaled[:split], turns[:split], penalty) for penalty in _PENALTIES]
    losses = [_loss(weights.ravel(), scaled[split:], turns[split:], 0.0)[0] for weights in tried]
    fitted = _fit(scaled, turns, _PENALTIES[int(np.argmin(losses))])
    weight = fitted[:, :-1] / spread
    return TurnHead(weight.astype(np.float32), (fitted[:, -1] - weight @ mean).astype(np.float32), edges)


def _fit(scaled: Array, turns: Indices, penalty: float) -> Array:
    from scipy.optimize import minimize
    from threadpoolctl import threadpool_limits

    start = np.zeros(len(TURNS) * scaled.shape[1])
    with threadpool_limits(1):  # the matrices are too small to share
        found = minimize(
            _loss, start, (scaled, turns, penalty), "L-BFGS-B", True, options={"maxiter": _STEPS}
        )
    return np.asarray(found.x.reshape(len(TURNS), -1))


def _loss(flat: Array, scaled: Array, turns: Indices, penalty: float) -> tuple[float, Array]:
    weights = flat.reshape(len(TURNS), -1)
    logits, truth = weights @ scaled.T, np.eye(len(TURNS))[:, turns]
    log_shares = logits - np.logaddexp.reduce(logits, axis=0)
    pulled = penalty * weights
    pulled[:, -1] = 0  # the bias is free
    loss = -(truth * log_shares).sum() / len(turns) + (pulled * weights).sum() / 2
    return float(loss), ((np.exp(log_shares) - truth) @ scaled / len(turns) + pulled).ravel()
