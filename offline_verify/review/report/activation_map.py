"""Class activation maps: where in the image a neuron responded, from the feature maps before pooling.

After Zhou et al., "Learning Deep Features for Discriminative Localization", 2016. A channel is weighted by
how far its neuron was outside its bounds, and not by a class's weight.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
import onnx
from numpy.typing import NDArray

from lapproof.offline_verify.review.report.incidents import NEURON_LAYERS, NeuronExcursion
from lapproof.vehicle.inference.sessions import open_session
from lapproof.vehicle.model.model import Model
from lapproof.vehicle.model.preprocessing import Image, Preprocessing

FloatArray = NDArray[np.float32]
LOOK_BACK = 6  # operators before a monitored layer, among which its feature maps are sought
_WHOLE = (0, 0, 1, 1)  # left, top, right and bottom, as fractions of the frame


class ClassActivationMap:
    """A model's backbone and extractor, run so that they also give the feature maps behind each layer."""

    def __init__(self, model: Model) -> None:
        self._preprocessing, extractor = model.preprocessing, model.extractor
        extracted = [layer for layer in NEURON_LAYERS if extractor and layer in extractor.layers]
        own = [layer for layer in NEURON_LAYERS if layer not in extracted]
        inputs = (step["input"] for step in model.history if isinstance(step.get("input"), dict))
        window = next((entry["window"] for entry in inputs if "window" in entry), _WHOLE)  # an import's crop
        self._graphs = [_FeatureMaps(model.backbone, model.preprocessing, own, window)]
        if extractor and extracted:
            size = Preprocessing(extractor.side_px, extractor.side_px)
            self._graphs.append(_FeatureMaps(extractor.graph, size, extracted))

    def __call__(
        self, image: Image, neurons: Sequence[NeuronExcursion], size: tuple[int, int]
    ) -> FloatArray | None:
        """The map, from 0 to 1, at this (width, height). None if the neurons have no place in the image."""
        image = self._preprocessing.resize(image)  # as on the car, the extractor gets the backbone's frame
        total = np.sum([graph.excess(image, neurons, size) for graph in self._graphs], axis=0)
        peak = float(total.max())
        return np.clip(total / np.float32(peak), 0, 1) if 0 < peak < math.inf else None


class _FeatureMaps:
    """The feature maps behind those of `layers` that one graph has."""

    def __init__(
        self,
        graph: bytes,
        preprocessing: Preprocessing,
        layers: Sequence[str],
        window: Sequence[float] = _WHOLE,
    ) -> None:
        self._preprocessing, self._window = preprocessing, window
        network = onnx.load_from_string(graph)
        source = {name: node.input[0] for node in network.graph.node if node.input for name in node.output}
        offered = [output.name for output in network.graph.output]
        joined = {node.output[0]: node.input for node in network.graph.node if node.op_type == "Concat"}
        self._chains = {  # a layer may be several parts side by side, and each has its chain of tensors
            layer: [_upstream(part, source) for part in joined.get(layer, [layer])]
            for layer in layers
            if layer in offered
        }
        self._names = sorted({name for parts in self._chains.values() for chain in parts for name in chain})
        network.graph.output.extend(onnx.ValueInfoProto(name=n) for n in self._names if n not in offered)
        self._session = open_session(network.SerializeToString())

    def excess(self, image: Image, neurons: Sequence[NeuronExcursion], size: tuple[int, int]) -> FloatArray:
        """The excess of those neurons that are in its layers, spread over a map of this (width, height)."""
        frame = np.ascontiguousarray(self._preprocessing.resize(image))[None]
        tensors = dict(zip(self._names, self._session.run(self._names, {"frame": frame}), strict=True))
        total = np.zeros(size[::-1], np.float32)
        left, top, right, bottom = np.multiply(self._window, size * 2)
        seen = total[int(top) : math.ceil(bottom), int(left) : math.ceil(right)]
        for layer, parts in self._chains.items():
            rest = [neuron for neuron in neurons if neuron.layer == layer and math.isfinite(neuron.excess)]
            for chain in parts:
                values = tensors[chain[0]].ravel()
                in_part = [neuron for neuron in rest if neuron.index < len(values)]
                rest = [replace(n, index=n.index - len(values)) for n in rest if n.index >= len(values)]
                # Furthest upstream first: there the layout is still the convolutions' own.
                for name in reversed(chain) if in_part else ():
                    cells = _locate(tensors[name], values, in_part)
                    if cells is not None:
                        seen += cv2.resize(cells, seen.shape[::-1], interpolation=cv2.INTER_CUBIC)
                        break
        return total


def _upstream(name: str, source: dict[str, str]) -> list[str]:
    """The tensor's name, and those of the few that lead to it, nearest first."""
    chain = [name]
    while len(chain) <= LOOK_BACK and source.get(chain[-1]) in source:
        chain.append(source[chain[-1]])
    return chain


def _locate(tensor: FloatArray, layer: FloatArray, neurons: Sequence[NeuronExcursion]) -> FloatArray | None:
    """Each neuron's excess, spread over the cells that caused it, as (height, width).

    None unless `layer` is `tensor`, pooled or flattened.
    """
    if tensor.ndim != 4 or tensor.dtype != np.float32 or tensor[0, 0].size == 1:
        return None
    planes = tensor[0]  # (channels, height, width)
    excess = np.zeros(planes.shape[1:], np.float32)
    if _same(planes.mean(axis=(1, 2)), layer) or _same(planes.max(axis=(1, 2)), layer):
        for neuron in neurons:
            bound = neuron.value - neuron.amount
            past = np.maximum(np.sign(neuron.amount) * (planes[neuron.index] - bound), 0)
            excess += neuron.excess * past / max(float(past.sum()), 1e-30)
        return excess
    cells = np.broadcast_to(np.arange(excess.size).reshape(excess.shape), planes.shape)
    for order in ((0, 1, 2), (1, 2, 0)):  # flattened with channels first, or last
        if _same(planes.transpose(order).ravel(), layer):
            cell_of = cells.transpose(order).ravel()
            for neuron in neurons:
                excess.flat[cell_of[neuron.index]] += neuron.excess
            return excess
    return None


def _same(made: FloatArray, layer: FloatArray) -> bool:
    return made.shape == layer.shape and np.allclose(made, layer, rtol=1e-3, atol=1e-5)


def with_activation_map(image: Image, activation_map: FloatArray) -> Image:
    """The image in dim grey, glowing where the map is high."""
    grey = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
    glow = cv2.applyColorMap((255 * activation_map).astype(np.uint8), cv2.COLORMAP_INFERNO)
    opacity = (0.3 + 0.5 * activation_map)[..., None]
    return np.asarray((1 - opacity) * grey + opacity * glow, np.uint8)
