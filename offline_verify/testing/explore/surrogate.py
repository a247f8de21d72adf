"""A network's twin in torch: its answer, its neurons and its monitor as functions of the input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lapproof.monitor.bounds import Bounds
from lapproof.monitor.box import Activations, Box, neuron_scale
from lapproof.monitor.monitor import Monitor
from lapproof.offline_verify.models.importing.trace import upstream
from lapproof.offline_verify.testing.explore.models import Item, ModelUnderTest, Reading, unsquashed
from lapproof.offline_verify.testing.explore.neurons import Layer
from lapproof.offline_verify.testing.explore.operators import mean
from lapproof.offline_verify.testing.explore.torch_graph import TorchGraph

BOX_ROOM = 0.25  # of the buffer; the search is turned back this far before the monitor's limits
ENVELOPE_ROOM = 0.1  # of the radius


class Response(NamedTuple):
    """A row for each input of a batch."""

    outputs: Tensor
    scores: Tensor  # the outputs before a last Softmax, Sigmoid or Clip, which would flatten the gradient
    levels: Tensor  # each neuron's scaled mean
    strangeness: Tensor  # 0 well inside the monitor's limits, and rising from a little before them
    features: Tensor
    early: Tensor


class Surrogate:
    def __init__(self, subject: ModelUnderTest, layers: Sequence[Layer], device: torch.device) -> None:
        self._subject, self._layers, self._device = subject, layers, device
        self._monitor = subject.model and Monitor(subject.model.bounds)
        self._limits = subject.model and _Limits(subject.model.bounds, device)
        self._early = ["early"] if subject.model and subject.model.bounds.early else []
        networks = [onnx.load_from_string(stage.content) for stage in subject.stages]
        self._scores, _ = unsquashed(networks[-1].graph, subject.stages[-1].output)
        wanted = [
            [stage.output, *(layer.tensor for layer in layers if layer.stage == index)]
            for index, stage in enumerate(subject.stages)
        ]
        wanted[0] += self._early
        inside = {
            name for node in upstream(networks[-1].graph.node, [self._scores], ()) for name in node.output
        }
        self._guides = [self._scores, *["probe"] * bool(subject.model and "probe" in inside)]
        wanted[-1] += self._guides
        self._graphs = [TorchGraph(*pair, device) for pair in zip(networks, wanted, strict=True)]

    def __call__(self, items: Sequence[Item], leaves: Sequence[Tensor]) -> Response:
        """`leaves` are the same items as tensors, which the gradients will reach."""
        return Response(*torch.vmap(self._one)(torch.stack(list(map(self._prepared, items, leaves)))))

    def reading(self, response: Response, row: int) -> Reading:
        """What the deployed network will say, to within rounding."""
        outputs, features, early = (
            each[row].detach().cpu().numpy() for each in (response.outputs, response.features, response.early)
        )
        alarms = self._monitor.alarms(features, early if self._early else None) if self._monitor else None
        return Reading(outputs.astype(np.float64), alarms)

    def _prepared(self, item: Item, leaf: Tensor) -> Tensor:
        """OpenCV's very pixels, with the gradient of a bilinear resize."""
        exact = torch.from_numpy(self._subject.prepare(item).astype(np.float32)).to(self._device)
        if leaf.dim() == 3 and leaf.shape != exact.shape[1:]:
            leaf = interpolate(leaf[None].movedim(3, 1), exact.shape[1:3], mode="bilinear").movedim(1, 3)
        return exact + (leaf - leaf.detach()).reshape(exact.shape)

    def _one(self, value: Tensor) -> tuple[Tensor, ...]:
        tensors = []
        for graph, stage in zip(self._graphs, self._subject.stages, strict=True):
            tensors.append(graph(value))
            value = tensors[-1][stage.output]
        levels = torch.cat([_levels(tensors[each.stage][each.tensor], each.axis) for each in self._layers])
        features = tensors[0][self._subject.stages[0].output].flatten()
        early = tensors[0]["early"].flatten() if self._early else features[:1]
        strangeness = self._limits(features, early) if self._limits else 0 * features[0]
        # A fitted head has flat stretches on which the search would stall. Its probe leads across them.
        scores = torch.stack([tensors[-1][name].flatten() for name in self._guides]).mean(0)
        return value.flatten(), scores, levels, strangeness, features, early


class _Limits:
    """The monitor's boxes and early check. Its patterns have no gradient, and are only checked."""

    def __init__(self, bounds: Bounds, device: torch.device) -> None:
        def tensors(*arrays: Activations) -> list[Tensor]:
            return [torch.tensor(array, device=device) for array in arrays]

        def inner(boxes: Sequence[Box], unit: Activations, room: Activations) -> list[Tensor]:
            lower, upper = np.array([box.lower for box in boxes]), np.array([box.upper for box in boxes])
            kept = np.minimum(BOX_ROOM * room, (upper - lower) / 2)
            return tensors(lower + kept, upper - kept, unit)

        widths = neuron_scale(bounds.flatten.width)
        self._flatten = inner(bounds.domain, widths, 0 * widths if bounds.buffer is None else bounds.buffer)
        self._envelope, self._early = [], []
        if envelope := bounds.envelope:
            self._envelope = tensors(envelope.shape, envelope.centres, envelope.radii)
        elif bounds.early:
            self._early = inner([bounds.early], neuron_scale(bounds.early.width), 0 * bounds.early.width)

    def __call__(self, features: Tensor, early: Tensor) -> Tensor:
        total = _outside(features, *self._flatten)
        if self._envelope:
            shape, centres, radii = self._envelope
            placed = (early - centres) @ shape.T
            length = placed[:, : len(early)].square().sum(1, keepdim=True).add(1e-12).sqrt()
            distances = torch.cat([length, placed[:, len(early) :]], 1).amax(1)
            return total + ((distances / radii).amin() - 1 + ENVELOPE_ROOM).relu()
        return total + _outside(early, *self._early) if self._early else total


def _outside(point: Tensor, lower: Tensor, upper: Tensor, unit: Tensor) -> Tensor:
    """How far the point is from the nearest box, in widths."""
    return (torch.maximum(lower - point, point - upper).relu() / unit).sum(1).amin()


def _levels(values: Tensor, axis: int) -> Tensor:
    others = [each for each in range(values.dim()) if each != axis % values.dim()]
    low, high = (
        values.detach().amin(),
        values.amax(),
    )  # lowering the peak is the easiest way to raise them all
    return ((mean(values, others) if others else values) - low) / (high - low).clamp(min=1e-30)
