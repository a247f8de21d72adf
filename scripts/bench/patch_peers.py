"""PaDiM and PatchCore as their papers describe them, on ResNet-18 maps of 14 by 14 cells.

Defard et al., "PaDiM: a Patch Distribution Modeling Framework for Anomaly Detection and Localization", 2020.
Roth et al., "Towards Total Recall in Industrial Anomaly Detection", 2022. Each gives a map of scores.
"""

import numpy as np
from scipy.ndimage import uniform_filter

from lapproof.offline_verify.models.onnx_graph import start_backbone
from lapproof.offline_verify.models.training.resnet import STRIDES, ResNetLayout, add_stages, load_weights
from lapproof.vehicle.inference.sessions import open_session, usable_cores

SIDE = 14
LAYOUT = ResNetLayout("layer3", None)


class Maps:
    """From an image to `layer1`, `layer2` and `layer3`, as (14, 14, 448)."""

    def __init__(self):
        graph, value = start_backbone(LAYOUT.preprocessing)
        pooled = []
        for stage, name in add_stages(graph, load_weights(None), value, LAYOUT.stages).items():
            cell = [LAYOUT.side_px // STRIDES[stage] // SIDE] * 2
            pooled.append(graph.add("AveragePool", name, kernel_shape=cell, strides=cell))
        graph.add("Transpose", graph.add("Concat", *pooled, axis=1), perm=[0, 2, 3, 1], name="maps")
        self._session = open_session(graph.serialise({"maps": (1, SIDE, SIDE, 448)}), usable_cores())

    def __call__(self, image):
        return self._session.run(None, {"frame": LAYOUT.preprocessing.resize(image)[None]})[0][0]


class Padim:
    """A Gaussian for each cell, on 100 channels drawn at random."""

    def __init__(self, maps):
        self._channels = np.random.default_rng(0).choice(maps.shape[-1], 100, replace=False)
        points = maps[..., self._channels].transpose(1, 2, 0, 3)
        self._means = points.mean(axis=2)
        offsets = points - self._means[:, :, None]
        covariances = offsets.swapaxes(2, 3) @ offsets / (len(maps) - 1) + 0.01 * np.eye(100)
        self._whitening = np.linalg.inv(np.linalg.cholesky(covariances)).astype(np.float32)

    def __call__(self, one):
        return np.linalg.norm(
            self._whitening @ (one[..., self._channels] - self._means)[..., None], axis=(2, 3)
        )


class PatchCore:
    """The distance to the nearest of a greedy coreset, of 1%, of locally averaged `layer2` and `layer3`."""

    def __init__(self, maps):
        patches = np.concatenate([self._patches(one) for one in maps])
        projected = patches @ np.random.default_rng(0).standard_normal((patches.shape[1], 128), np.float32)
        squares, gaps, chosen = np.square(projected).sum(axis=1), np.inf, [0]
        while len(chosen) < len(patches) // 100:
            gaps = np.minimum(gaps, squares - 2 * (projected @ projected[chosen[-1]]) + squares[chosen[-1]])
            chosen.append(int(gaps.argmax()))
        self._bank = patches[chosen]
        self._squares = np.square(self._bank).sum(axis=1)

    @staticmethod
    def _patches(one):
        return uniform_filter(one[..., 64:], (3, 3, 1)).reshape(SIDE * SIDE, -1)

    def __call__(self, one):
        patches = self._patches(one)
        squared = (self._squares - 2 * patches @ self._bank.T).min(axis=1) + np.square(patches).sum(axis=1)
        return np.sqrt(np.abs(squared)).reshape(SIDE, SIDE)
