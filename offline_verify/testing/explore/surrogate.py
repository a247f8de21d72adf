"""A differentiable surrogate in torch: a network's answer, neurons and monitor as functions of its input."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lapproof.monitor.bounds import Bounds
from lapproof.monitor.box import Activations, neuron_scale
from lapproof.monitor.detectors.boxes import BoxDetector
from lapproof.monitor.detectors.cells import CellDetector
from lapproof.monitor.detectors.detector import LAYERS
from lapproof.monitor.detectors.mahalanobis import MahalanobisDetector
from lapproof.monitor.monitor import Monitor
from lapproof.offline_verify.models.onnx_graph import upstream
from lapproof.offline_verify.testing.explore.models import (
    ModelUnderTest,
    NetworkInput,
    Prediction,
    unsquashed,
)
from lapproof.offline_verify.testing.explore.neurons import NeuronLayer
from lapproof.offline_verify.testing.explore.operators import mean
from lapproof.offline_verify.testing.explore.torch_graph import TorchGraph
from lapproof.vehicle.model.preprocessing import Preprocessing

BOX_ROOM = 0.25  # of the buffer; the search is turned back this far before the monitor's limits
ELLIPSOID_ROOM = 0.1  # of the radius
CELL_ROOM = 0.1  # of a cell's limit
ROOT_FLOOR = 1e-8  # under a square root, whose slope at 0 is infinite


class SurrogateOutput(NamedTuple):
    """What the surrogate gives, with a row for each input of a batch."""

    outputs: Tensor
    scores: Tensor  # the outputs before a last Softmax, Sigmoid or Clip, which would flatten the gradient
    levels: Tensor  # each neuron's scaled mean
    monitor_penalty: Tensor  # 0 well inside the monitor's limits, and rising from a little before them
    watched: dict[str, Tensor]  # those of `LAYERS` that the monitor checks


class Surrogate:
    """The model under test in torch, with the layers whose neurons are to be covered."""

    def __init__(self, subject: ModelUnderTest, layers: Sequence[NeuronLayer], device: torch.device) -> None:
        self._subject, self._layers, self._device = subject, layers, device
        self._monitor = subject.model and Monitor(subject.model.bounds)
        self._penalty = subject.model and _Penalty(subject.model.bounds, device)
        watched = {detector.layer for detector in subject.model.bounds.detectors} if subject.model else set()
        extractor = subject.model.extractor if subject.model else None
        extracted = [layer for layer in extractor.layers if layer in watched] if extractor else []
        self._own = [layer for layer in LAYERS if layer in watched and layer not in extracted]
        self._extractor, self._extractor_size = None, None
        if extractor and extracted:
            self._extractor = TorchGraph(onnx.load_from_string(extractor.graph), extracted, device)
            self._extractor_size = Preprocessing(extractor.side_px, extractor.side_px)
        networks = [onnx.load_from_string(stage.content) for stage in subject.stages]
        self._scores, _ = unsquashed(networks[-1].graph, subject.stages[-1].output)
        wanted = [
            [stage.output, *(layer.tensor for layer in layers if layer.stage == index)]
            for index, stage in enumerate(subject.stages)
        ]
        wanted[0] += self._own
        inside = {
            name for node in upstream(networks[-1].graph.node, [self._scores], ()) for name in node.output
        }
        self._guides = [self._scores, "probe"] if subject.model and "probe" in inside else [self._scores]
        wanted[-1] += self._guides
        self._graphs = [TorchGraph(*pair, device) for pair in zip(networks, wanted, strict=True)]

    def __call__(self, items: Sequence[NetworkInput], leaves: Sequence[Tensor]) -> SurrogateOutput:
        """The response to a batch. `leaves` are the same items as tensors, which the gradients will reach."""
        inputs = list(map(self._subject.prepare, items))
        batches = [torch.stack(list(map(self._with_gradient, inputs, leaves)))]
        if size := self._extractor_size:  # it is given the frame at the backbone's size
            frames = [size.resize(frame[0])[None] for frame in inputs]
            batches.append(torch.stack(list(map(self._with_gradient, frames, batches[0][:, 0]))))
        return SurrogateOutput(*torch.vmap(self._one)(*batches))

    def reading(self, response: SurrogateOutput, row: int) -> Prediction:
        """What the deployed network will say, to within rounding."""
        watched = {layer: batch[row].detach().cpu().numpy() for layer, batch in response.watched.items()}
        alarms = self._monitor.alarms(*map(watched.get, LAYERS)) if self._monitor else None
        return Prediction(response.outputs[row].detach().cpu().numpy().astype(np.float64), alarms)

    def _with_gradient(self, prepared: NetworkInput, leaf: Tensor) -> Tensor:
        """OpenCV's very pixels, with the gradient of a bilinear resize."""
        exact = torch.from_numpy(prepared.astype(np.float32)).to(self._device)
        if leaf.dim() == 3 and leaf.shape != exact.shape[1:]:
            leaf = interpolate(leaf[None].movedim(3, 1), exact.shape[1:3], mode="bilinear").movedim(1, 3)
        return exact + (leaf - leaf.detach()).reshape(exact.shape)

    def _one(
        self, value: Tensor, frame: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Tensor]]:
        tensors = []
        for graph, stage in zip(self._graphs, self._subject.stages, strict=True):
            tensors.append(graph(value))
            value = tensors[-1][stage.output]
        levels = torch.cat(
            [_levels(tensors[layer.stage][layer.tensor], layer.axis) for layer in self._layers]
        )
        found = {layer: tensors[0][layer] for layer in self._own}
        if self._extractor and frame is not None:
            found |= self._extractor(frame)
        watched = {
            layer: part[0] if layer == CellDetector.layer else part.flatten() for layer, part in found.items()
        }
        penalty = self._penalty(watched) if self._penalty else 0 * value.flatten()[0]
        # A fitted head has flat stretches on which the search would stall. Its probe leads across them.
        scores = torch.stack([tensors[-1][name].flatten() for name in self._guides]).mean(0)
        return value.flatten(), scores, levels, penalty, watched


class _Penalty:
    """The monitor as a penalty with a gradient. A detector that has no form here is only checked."""

    def __init__(self, bounds: Bounds, device: torch.device) -> None:
        self._terms: list[tuple[str, Callable[..., Tensor], list[Tensor]]] = []
        term: Callable[..., Tensor]
        arrays: Sequence[Activations]
        for detector in bounds.checked:
            if isinstance(detector, BoxDetector):
                term, arrays = _outside_boxes, _inner_boxes(detector)
            elif isinstance(detector, MahalanobisDetector):
                term = _roots_outside_ellipsoids if detector.graded else _outside_ellipsoids
                arrays = detector.shape, detector.centres, detector.radii
            elif isinstance(detector, CellDetector):
                term = partial(_outside_cells, detector.mean_limit)
                arrays = detector.means, detector.whitening, *detector.centre_table, detector.limits
            else:
                continue
            self._terms.append(
                (detector.layer, term, [torch.tensor(array, device=device) for array in arrays])
            )

    def __call__(self, layers: Mapping[str, Tensor]) -> Tensor:
        return reduce(torch.add, (term(layers[layer], *tensors) for layer, term, tensors in self._terms))


def _inner_boxes(detector: BoxDetector) -> tuple[Activations, Activations, Activations]:
    """The lower and upper bounds, (boxes, neurons), less some of the buffer, and the neurons' widths."""
    lower = np.array([box.lower for box in detector.boxes])
    upper = np.array([box.upper for box in detector.boxes])
    kept = 0 if detector.buffer is None else np.minimum(BOX_ROOM * detector.buffer, (upper - lower) / 2)
    return lower + kept, upper - kept, neuron_scale(detector.hull.width)


def _outside_ellipsoids(point: Tensor, shape: Tensor, centres: Tensor, radii: Tensor) -> Tensor:
    """How far the point is from the Mahalanobis detector's nearest region, in radii."""
    whitened = (point - centres) @ shape.T
    length = whitened[:, : len(point)].square().sum(1, keepdim=True).add(1e-12).sqrt()
    distances = torch.cat([length, whitened[:, len(point) :]], 1).amax(1)
    return ((distances / radii).amin() - 1 + ELLIPSOID_ROOM).relu()


def _roots_outside_ellipsoids(point: Tensor, *arrays: Tensor) -> Tensor:
    """The same for a graded detector, which takes the square root of each activation."""
    return _outside_ellipsoids(point / (point.abs() + ROOT_FLOOR).sqrt(), *arrays)


def _outside_cells(
    mean_limit: float,
    grid: Tensor,
    means: Tensor,
    whitening: Tensor,
    doubled: Tensor,
    squares: Tensor,
    limits: Tensor,
) -> Tensor:
    """How far the cells and their mean are past their limits, as a length, so that each has a gradient."""
    whitened = (grid[-len(means) :] - means) @ whitening
    squared = whitened.square().sum(-1) + (whitened @ doubled + squares).amin(-1)
    ratios = (squared.clamp(min=ROOT_FLOOR).sqrt() / limits).flatten()
    overall = ratios.clamp(max=1).mean()[None] / mean_limit
    excess = (torch.cat([ratios, overall]) - 1 + CELL_ROOM).relu()
    length: Tensor = torch.linalg.vector_norm(excess)
    return length


def _outside_boxes(point: Tensor, lower: Tensor, upper: Tensor, unit: Tensor) -> Tensor:
    """How far the point is from the nearest box, in widths."""
    return (torch.maximum(lower - point, point - upper).relu() / unit).sum(1).amin()


def _levels(values: Tensor, axis: int) -> Tensor:
    """Each channel's mean, scaled so that the layer's values run from 0 to 1."""
    others = [other for other in range(values.dim()) if other != axis % values.dim()]
    low = values.detach().amin()
    high = values.amax()  # with its gradient: lowering the peak is the easiest way to raise them all
    return ((mean(values, others) if others else values) - low) / (high - low).clamp(min=1e-30)
