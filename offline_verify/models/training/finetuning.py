"""Training the convolutions on the user's frames, with augmentation, on a GPU if there is one."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lapproof.errors import InputError
from lapproof.offline_verify.models.config import TrainingConfig
from lapproof.offline_verify.models.dataset import TrainingImages
from lapproof.offline_verify.models.training.head import Dense
from lapproof.offline_verify.models.training.resnet import (
    BATCH_NORM_EPSILON,
    GRID,
    ResNetLayout,
    Stages,
    Weights,
    stride_of,
)
from lapproof.progress import Progress
from lapproof.vehicle.model.preprocessing import Preprocessing


def last_map(
    weights: Mapping[str, Tensor], pictures: Tensor, stages: Stages, learn_norms: bool = False
) -> Tensor:
    """`pictures` are (batch, 3, height, width), from 0 to 1. `learn_norms` uses the batch's statistics."""

    def layer(x: Tensor, convolution: str, norm: str, stride: int = 1) -> Tensor:
        kernel = weights[f"{convolution}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        mean, variance, scale, shift = (
            weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
        )
        return functional.batch_norm(x, mean, variance, scale, shift, learn_norms, eps=BATCH_NORM_EPSILON)

    mean, std = (pictures.new_tensor(each)[:, None, None] for each in (Preprocessing.mean, Preprocessing.std))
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
    """On a CPU that has the instructions it is several times faster, and on any other much slower."""
    return device.type == "cpu" and bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


BATCH = 16
HUBER_WIDTH = 0.03  # in v
COLOUR_JITTER = 0.2  # of brightness, saturation and contrast
MAX_SHIFT = 1 / 14  # of the picture's side
READOUT_RATE = 0.02  # of the size of the readout's weights


def choose_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def finetune(
    start: Weights,
    layout: ResNetLayout,
    readout: Dense,
    stills: TrainingImages,
    recipe: TrainingConfig,
    seed: int,
    progress: Progress,
) -> tuple[Weights, Dense]:
    """Train the stages after the early tap, together with a readout of the grid or of the channel means.

    The stages before it stay ImageNet's, so the early check goes on seeing the scene and not the task.
    Batch normalisation keeps its statistics, which frames of one track would spoil.
    """
    device, random = choose_device(), np.random.default_rng(seed)
    weights = {name: torch.tensor(value, device=device) for name, value in start.items()}
    trained = [weights[name].requires_grad_() for name in weights if _is_trained(name, layout)]
    last, bias = (
        torch.tensor(each, dtype=torch.float32, device=device) for each in (readout.weight, readout.bias)
    )
    cells = GRID if last.shape[1] % GRID**2 == 0 else 1
    rates = [recipe.finetune_rate, READOUT_RATE * float(last.std())]
    optimiser = torch.optim.Adam([{"params": trained}, {"params": [last.requires_grad_()]}])
    batches = [
        rows
        for _ in range(recipe.finetune_epochs)
        for rows in np.array_split(
            random.permutation(len(stills.labels)), math.ceil(len(stills.labels) / BATCH)
        )
    ]
    for step, rows in enumerate(batches):
        share = (step + 0.5) / len(batches)
        for group, rate in zip(optimiser.param_groups, rates, strict=True):
            group["lr"] = rate * min(5 * share, 1.25 * (1 - share))
        pictures = torch.from_numpy(stills.images[rows]).to(device).permute(0, 3, 1, 2).flip(1) / 255
        labels = torch.from_numpy(stills.labels[rows]).to(device)
        pictures, labels = augment(
            pictures, labels, stills.label_kind == "waypoint", recipe.finetune_mirror, random
        )
        grid = functional.adaptive_avg_pool2d(last_map(weights, pictures, layout.stages), cells)
        v = functional.linear(grid.flatten(1), last, bias)[:, 0]
        optimiser.zero_grad()
        torch.autograd.backward(functional.smooth_l1_loss(v, labels, beta=HUBER_WIDTH))
        optimiser.step()
        progress(f"Fine-tuning on the {'GPU' if device.type == 'cuda' else 'CPU'}", step + 1, len(batches))
    if not all(each.isfinite().all() for each in (*trained, last)):
        raise InputError("Fine-tuning diverged. Lower finetune_rate.")
    tuned = {name: value.detach().cpu().numpy() for name, value in weights.items()}
    return tuned, Dense(last.detach().cpu().double().numpy(), readout.bias)


def augment(
    pictures: Tensor, labels: Tensor, shift: bool, mirror: bool, random: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """A waypoint moves with the picture. Steering does not, so only waypoints may be shifted."""
    count, _, _, width = pictures.shape
    brightness, saturation, contrast = pictures.new_tensor(
        random.uniform(1 - COLOUR_JITTER, 1 + COLOUR_JITTER, (3, count, 1, 1, 1))
    )
    pictures = torch.lerp(pictures.mean(1, keepdim=True), pictures, saturation)
    pictures = (brightness * torch.lerp(pictures.mean((1, 2, 3), keepdim=True), pictures, contrast)).clamp(
        0, 1
    )
    if mirror:
        flipped = pictures.new_tensor(random.integers(2, size=count)).bool()
        pictures = torch.where(flipped[:, None, None, None], pictures.flip(3), pictures)
        labels = torch.where(flipped, 1 - labels, labels)
    if shift:
        most = round(MAX_SHIFT * width)
        moves = random.integers(-most, most + 1, count)
        padded = functional.pad(pictures, (most, most, 0, 0), "replicate")
        pictures = torch.stack(
            [each[..., most - by :][..., :width] for each, by in zip(padded, moves, strict=True)]
        )
        labels = labels + labels.new_tensor(moves / width)
    return pictures, labels


def _is_trained(name: str, layout: ResNetLayout) -> bool:
    stage = name.partition(".")[0]
    after_early = layout.early is None or (stage in layout.stages and stage > layout.early)
    return after_early and stage != "fc" and name.endswith((".weight", ".bias"))
