"""Training the convolutions on the user's frames, with augmentation, on a GPU if there is one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lapproof.errors import InputError
from lapproof.monitor.box import Activations
from lapproof.offline_verify.models.config import TrainingConfig
from lapproof.offline_verify.models.training.head import Dense
from lapproof.offline_verify.models.training.resnet import (
    BATCH_NORM_EPSILON,
    CHANNELS,
    ResNetLayout,
    Stages,
    Weights,
    stride_of,
)
from lapproof.progress import Progress
from lapproof.vehicle.model.model import LabelKind
from lapproof.vehicle.model.preprocessing import Image, Preprocessing

BATCH = 16
HUBER_WIDTH = 0.03  # in v
COLOUR_JITTER = 0.2  # of brightness, saturation and contrast
MAX_SHIFT = 1 / 14  # of the picture's side
READOUT_RATE = 0.02  # of the size of the readout's weights


@dataclass(frozen=True, eq=False)
class TrainingImages:
    """Training frames at the network's size, in time order."""

    images: Image  # (frames, height, width, 3)
    labels: Activations
    label_kind: LabelKind


def finetune(
    start: Weights,
    layout: ResNetLayout,
    readout: Dense,
    frames: TrainingImages,
    config: TrainingConfig,
    seed: int,
    progress: Progress,
) -> tuple[Weights, Dense]:
    """The weights and a linear readout (of the grid, or of the channel means), trained together.

    The stages up to the early layer stay ImageNet's, so its check goes on seeing the scene and not the task.
    Batch normalisation keeps its statistics, which frames of one track would spoil.
    """
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    random = np.random.default_rng(seed)
    weights = {name: torch.tensor(value, device=device) for name, value in start.items()}
    trained = [weights[name].requires_grad_() for name in weights if _is_trained(name, layout)]
    readout_weight = torch.tensor(readout.weight, dtype=torch.float32, device=device)
    readout_bias = torch.tensor(readout.bias, dtype=torch.float32, device=device)
    cells = 1 if readout_weight.shape[1] == CHANNELS[layout.flatten] else layout.grid
    rates = [config.finetune_rate, READOUT_RATE * float(readout_weight.std())]
    optimiser = torch.optim.Adam([{"params": trained}, {"params": [readout_weight.requires_grad_()]}])
    epochs = [random.permutation(len(frames.labels)) for _ in range(config.finetune_epochs)]
    batches = [rows for order in epochs for rows in np.array_split(order, math.ceil(len(order) / BATCH))]
    for step, rows in enumerate(batches):
        share = (step + 0.5) / len(batches)
        for group, rate in zip(optimiser.param_groups, rates, strict=True):
            group["lr"] = rate * min(5 * share, 1.25 * (1 - share))  # a linear warm-up, then a linear decay
        pictures = torch.from_numpy(frames.images[rows]).to(device).permute(0, 3, 1, 2).flip(1) / 255
        labels = torch.from_numpy(frames.labels[rows]).to(device)
        pictures, labels = augment(
            pictures, labels, frames.label_kind == "waypoint", config.finetune_mirror, random
        )
        grid = functional.adaptive_avg_pool2d(last_map(weights, pictures, layout.stages), cells)
        v = functional.linear(grid.flatten(1), readout_weight, readout_bias)[:, 0]
        optimiser.zero_grad()
        torch.autograd.backward(functional.smooth_l1_loss(v, labels, beta=HUBER_WIDTH))
        optimiser.step()
        progress(f"Fine-tuning on the {'GPU' if device.type == 'cuda' else 'CPU'}", step + 1, len(batches))
    if not all(tensor.isfinite().all() for tensor in (*trained, readout_weight)):
        raise InputError("Fine-tuning diverged. Lower finetune_rate.")
    tuned = {name: value.detach().cpu().numpy() for name, value in weights.items()}
    return tuned, Dense(readout_weight.detach().cpu().double().numpy(), readout.bias)


def last_map(
    weights: Mapping[str, Tensor], pictures: Tensor, stages: Stages, learn_norms: bool = False
) -> Tensor:
    """The last stage's feature map: `resnet.add_stages` in torch.

    `pictures` are (batch, 3, height, width), from 0 to 1. `learn_norms` uses the batch's statistics.
    """

    def layer(x: Tensor, convolution: str, norm: str, stride: int = 1) -> Tensor:
        kernel = weights[f"{convolution}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        mean, variance, scale, shift = (
            weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
        )
        return functional.batch_norm(x, mean, variance, scale, shift, learn_norms, eps=BATCH_NORM_EPSILON)

    mean = pictures.new_tensor(Preprocessing.mean)[:, None, None]
    std = pictures.new_tensor(Preprocessing.std)[:, None, None]
    x = ((pictures - mean) / std).contiguous(memory_format=torch.channels_last)
    with torch.autocast(x.device.type, torch.bfloat16, enabled=_has_bfloat16(x.device)):
        x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
        for block in (block for blocks in stages.values() for block in blocks):
            stride = stride_of(block)
            skip = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride) if stride > 1 else x
            x = layer(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
            x = (layer(x, f"{block}.conv2", f"{block}.bn2") + skip).relu()
    return x.float()


def _has_bfloat16(device: torch.device) -> bool:
    """Whether this is a CPU with bfloat16 instructions. On any other, bfloat16 is much slower."""
    return device.type == "cpu" and bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def augment(
    pictures: Tensor, labels: Tensor, shift: bool, mirror: bool, random: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """The batch with colour jitter, and if asked mirrored and shifted sideways at random.

    A waypoint moves with the picture. Steering does not, so only waypoints may be shifted.
    """
    count, _, _, width = pictures.shape
    brightness, saturation, contrast = pictures.new_tensor(
        random.uniform(1 - COLOUR_JITTER, 1 + COLOUR_JITTER, (3, count, 1, 1, 1))
    )
    pictures = torch.lerp(pictures.mean(1, keepdim=True), pictures, saturation)
    pictures = torch.lerp(pictures.mean((1, 2, 3), keepdim=True), pictures, contrast)
    pictures = (brightness * pictures).clamp(0, 1)
    if mirror:
        flipped = pictures.new_tensor(random.integers(2, size=count)).bool()
        pictures = torch.where(flipped[:, None, None, None], pictures.flip(3), pictures)
        labels = torch.where(flipped, 1 - labels, labels)
    if shift:
        most = round(MAX_SHIFT * width)
        moves = random.integers(-most, most + 1, count)
        padded = functional.pad(pictures, (most, most, 0, 0), "replicate")
        pictures = torch.stack(
            [picture[..., most - by :][..., :width] for picture, by in zip(padded, moves, strict=True)]
        )
        labels = labels + labels.new_tensor(moves / width)
    return pictures, labels


def _is_trained(name: str, layout: ResNetLayout) -> bool:
    stage = name.partition(".")[0]
    after_early = layout.early is None or (stage in layout.stages and stage > layout.early)
    return after_early and stage != "fc" and name.endswith((".weight", ".bias"))
