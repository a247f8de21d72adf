"""ResNet-18 (He et al., 2016) as a backbone, from weights with torchvision's parameter names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lapproof.errors import InputError
from lapproof.offline_verify.models.onnx_graph import GraphBuilder, start_backbone
from lapproof.offline_verify.models.training.head import Dense
from lapproof.vehicle.model.preprocessing import Preprocessing

Weights = Mapping[str, NDArray[np.float32]]
Stages = Mapping[str, Sequence[str]]  # the blocks of each stage that is run

PRETRAINED = "timm/resnet18.a1_in1k"
CHANNELS = {"layer1": 64, "layer2": 128, "layer3": 256, "layer4": 512}
STRIDES = {"layer1": 4, "layer2": 8, "layer3": 16, "layer4": 32}
BATCH_NORM_EPSILON = 1e-5
GRID = 7  # cells along each side of the picture, for the position neuron


@dataclass(frozen=True)
class ResNetLayout:
    """How much of the network is used, and which of its stages are monitored."""

    flatten: str
    early: str | None  # the early layer has every stage up to this one
    blocks: int = 2  # of each stage
    side_px: int = 224

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.side_px, self.side_px)

    @property
    def stages(self) -> Stages:
        used = [stage for stage in CHANNELS if stage <= self.flatten]
        return {stage: [f"{stage}.{block}" for block in range(self.blocks)] for stage in used}

    @property
    def cell(self) -> int:
        """The side of one cell of the grid, on the last map."""
        return self.side_px // STRIDES[self.flatten] // GRID


def load_weights(path: Path | None) -> Weights:
    """The ResNet-18 weights in a safetensors file, or else ImageNet's from Hugging Face."""
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    path = path or _download()
    try:
        weights = {name: value.astype(np.float32) for name, value in load_file(path).items()}
        add_stages(GraphBuilder("image", 1, ()), weights, "image", ResNetLayout("layer4", None).stages)
    except (SafetensorError, KeyError, ValueError, TypeError, OSError) as error:
        raise InputError(
            f"{path}: cannot be read as ResNet-18 weights ({error}). "
            f"Give the model.safetensors of {PRETRAINED}."
        ) from error
    return weights


def _download() -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(PRETRAINED, "model.safetensors"))
    except Exception as error:  # the class depends on the hub's version and on its HTTP library
        raise InputError(
            f"{PRETRAINED}: could not be fetched from Hugging Face ({type(error).__name__}). "
            "Connect to the internet once, or give its model.safetensors with --weights."
        ) from error


def export_backbone(weights: Weights, layout: ResNetLayout, position: Dense | None = None) -> bytes:
    """The backbone as ONNX. Its monitored layers are channel means.

    `position`, a function of `export_grid`'s features, adds a last neuron to Flatten.
    """
    graph, value = start_backbone(layout.preprocessing)
    maps = add_stages(graph, weights, value, layout.stages)
    value, channels = maps[layout.flatten], CHANNELS[layout.flatten]
    if position:
        # As one more channel whose mean is the neuron, so that a heat map can show where it looked.
        by_cell = np.kron(position.weight.reshape(channels, GRID, GRID), np.ones((layout.cell, layout.cell)))
        weighted = graph.add("Mul", value, graph.constant(by_cell * GRID**2))
        summed = graph.convolve(weighted, np.ones((1, channels, 1, 1)), position.bias, stride=1)
        value, channels = graph.add("Concat", value, summed, axis=1), channels + 1
    outputs = {graph.channel_means(value, "features"): (1, channels)}
    if layout.early:
        # Light and colour show best in the first stage, and dirt and shapes in the later ones.
        watched = [stage for stage in CHANNELS if stage <= layout.early]
        means = [graph.channel_means(maps[stage], f"{stage}_means") for stage in watched]
        outputs[graph.add("Concat", *means, name="early", axis=1)] = (1, sum(CHANNELS[s] for s in watched))
    return graph.serialise(outputs)


def export_grid(weights: Weights, layout: ResNetLayout) -> bytes:
    """A backbone whose features are each channel's mean over each cell of the grid."""
    graph, value = start_backbone(layout.preprocessing)
    value = add_stages(graph, weights, value, layout.stages)[layout.flatten]
    cell = [layout.cell] * 2
    graph.add("Flatten", graph.add("AveragePool", value, kernel_shape=cell, strides=cell), name="features")
    return graph.serialise({"features": (1, CHANNELS[layout.flatten] * GRID**2)})


def stages_of(weights: Weights) -> Stages:
    """Every block that the weights have."""
    return {
        stage: list(takewhile(lambda b: f"{b}.conv1.weight" in weights, (f"{stage}.{n}" for n in count())))
        for stage in CHANNELS
    }


def stride_of(block: str) -> int:
    return 2 if block.endswith(".0") and block != "layer1.0" else 1


def add_stages(graph: GraphBuilder, weights: Weights, value: str, stages: Stages) -> dict[str, str]:
    """Add the stem and the stages. Returns the name of each stage's map."""
    value = graph.add("Relu", _convolve(graph, weights, value, "conv1", "bn1", stride=2))
    value = graph.add("MaxPool", value, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    maps = {}
    for stage, blocks in stages.items():
        for block in blocks:
            value = _block(graph, weights, value, block)
        value = maps[stage] = graph.add("Identity", value, name=stage)
    return maps


def _block(graph: GraphBuilder, weights: Weights, value: str, name: str) -> str:
    stride = stride_of(name)
    branch = graph.add("Relu", _convolve(graph, weights, value, f"{name}.conv1", f"{name}.bn1", stride))
    branch = _convolve(graph, weights, branch, f"{name}.conv2", f"{name}.bn2", stride=1)
    if stride > 1:
        value = _convolve(graph, weights, value, f"{name}.downsample.0", f"{name}.downsample.1", stride)
    return graph.add("Relu", graph.add("Add", branch, value))


def _convolve(
    graph: GraphBuilder, weights: Weights, value: str, convolution: str, norm: str, stride: int
) -> str:
    """A convolution with the batch normalisation after it folded in."""
    scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + BATCH_NORM_EPSILON)
    bias = weights[f"{norm}.bias"] - scale * weights[f"{norm}.running_mean"]
    return graph.convolve(value, weights[f"{convolution}.weight"] * scale[:, None, None, None], bias, stride)
