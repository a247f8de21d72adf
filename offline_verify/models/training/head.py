"""A head's weights, its ONNX form and its error on labelled frames."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

from lapproof.errors import InputError
from lapproof.monitor.box import Activations
from lapproof.offline_verify.models.onnx_graph import GraphBuilder
from lapproof.offline_verify.spec.network import Array
from lapproof.vehicle.model.model import WAYPOINT_WIDTH_PX, Examples


@dataclass(frozen=True, eq=False)
class Dense:
    weight: Array  # (outputs, inputs)
    bias: Array

    def __call__(self, rows: Array | Activations) -> Array:
        return np.asarray(rows @ self.weight.T + self.bias)


@dataclass(frozen=True, eq=False)
class HeadWeights:
    """`v = clip(probe(x) + branch(x), 0, 1)`, or `v = branch(x)` where there is no probe."""

    branch: tuple[Dense, ...]  # a ReLU follows each but the last
    probe: Dense | None

    def __call__(self, features: Activations) -> Array:
        """v for each row, in float64."""
        rows = features.astype(np.float64)
        for layer in self.branch[:-1]:
            rows = np.maximum(layer(rows), 0)
        branch = self.branch[-1](rows)[:, 0]
        return np.clip(self.probe(features)[:, 0] + branch, 0, 1) if self.probe else branch


def add_dense(graph: GraphBuilder, value: str, layer: Dense, name: str, output: str) -> str:
    weight, bias = graph.constant(layer.weight, f"{name}.weight"), graph.constant(layer.bias, f"{name}.bias")
    return graph.add("Gemm", value, weight, bias, name=output, transB=1)


def export_head(head: HeadWeights) -> bytes:
    graph = GraphBuilder("features", onnx.TensorProto.FLOAT, ("batch", head.branch[0].weight.shape[1]))

    value = "features"
    for index, layer in enumerate(head.branch[:-1]):
        value = graph.add("Relu", add_dense(graph, value, layer, f"branch{index}", f"hidden{index}"))
    value = add_dense(
        graph, value, head.branch[-1], f"branch{len(head.branch) - 1}", "residual" if head.probe else "v"
    )
    if not head.probe:
        return graph.serialise({"v": ("batch", 1)})
    unclamped = graph.add(
        "Add", add_dense(graph, "features", head.probe, "probe", "probe"), value, name="unclamped"
    )
    graph.add("Clip", unclamped, graph.constant(0), graph.constant(1), name="v")
    return graph.serialise({"v": ("batch", 1), "probe": ("batch", 1)})


def read_head(content: bytes) -> HeadWeights:
    """The inverse of `export_head`."""
    stored = {each.name: each for each in onnx.load_from_string(content).graph.initializer}

    def layer(name: str) -> Dense:
        return Dense(
            *(
                numpy_helper.to_array(stored[f"{name}.{part}"]).astype(np.float64)
                for part in ("weight", "bias")
            )
        )

    depth = sum(name.startswith("branch") and name.endswith(".weight") for name in stored)
    if not depth:
        raise InputError(
            "head.onnx: not a head that lapproof fitted, so it cannot be tuned. "
            "Train one, or import the network again with --fit-head."
        )
    branch = tuple(layer(f"branch{index}") for index in range(depth))
    return HeadWeights(branch, layer("probe") if "probe.weight" in stored else None)


def measure(head: HeadWeights, examples: Examples, centre: float) -> dict[str, float | None]:
    """Mean absolute errors of the head, its probe alone and the constant `centre`.

    Each is given for all frames, and for the sharpest fifth: those whose labels are furthest from the centre.
    """
    probe = head.probe(examples.features)[:, 0] if head.probe else None
    return errors_px(head(examples.features), probe, examples.labels.astype(np.float64), centre)


def errors_px(head: Array, probe: Array | None, labels: Array, centre: float) -> dict[str, float | None]:
    """The same, from each frame's outputs."""
    sharpest = np.argsort(-np.abs(labels - centre), kind="stable")[: math.ceil(len(labels) / 5)]
    probe = None if probe is None else np.clip(probe, 0, 1)
    figures: dict[str, float | None] = {}
    for name, v in (("held_out", head), ("probe", probe), ("constant", centre)):
        errors = None if v is None else WAYPOINT_WIDTH_PX * np.abs(v - labels)
        figures[f"{name}_mae_px"] = None if errors is None else float(errors.mean())
        figures[f"{name}_sharpest_mae_px"] = None if errors is None else float(errors[sharpest].mean())
    return figures
