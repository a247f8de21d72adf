"""Build the model that `lapproof demo` ships, from simulator frames alone.

    python scripts/build_demo_model.py NEW_FOLDER    # then move it to offline_verify/continuous/demo_model

A small network first learns lanes on other tracks and in many lights, which stands in for pretraining.
Its convolutions are then frozen, and it gets a monitor and a head as in `lapproof train`, from laps of
the demo's track in plain light.
"""

import argparse
from dataclasses import replace
from itertools import pairwise, permutations
from pathlib import Path

import numpy as np
import torch
from torch import nn

from lapproof.cli.terminal import progress_bars
from lapproof.offline_verify.continuous.demo import TRACK
from lapproof.offline_verify.models.config import TrainingConfig
from lapproof.offline_verify.models.dataset import extract
from lapproof.offline_verify.models.onnx_graph import start_backbone
from lapproof.offline_verify.models.training.resnet import CELL_FLOOR
from lapproof.offline_verify.models.training.train import train_on
from lapproof.staging import require_new
from lapproof.vehicle.inference.networks import Backbone
from lapproof.vehicle.model.folder import save_model
from lapproof.vehicle.model.known_frames import KnownFrames
from lapproof.vehicle.model.preprocessing import Preprocessing
from lapproof.vehicle.recordings import Frame, Recording
from lapproof.vehicle.replay import SIMULATOR_THROTTLE
from lapproof.vehicle.simulator import Conditions, Simulation

PREPROCESSING = Preprocessing(112, 112, "bgr", mean=(0.4, 0.4, 0.4), std=(0.25, 0.25, 0.25))
CHANNELS = (3, 8, 16, 32, 48, 64)
EARLY_LAYERS = 3
GRID = 7
KNOWN_EVERY = 5  # of the frames that calibration keeps pictures of, so that the model stays small
STEPS = 1500
# The weaving driver strays much further than the model does, so a tight monitor leaves clean laps alone.
# The camera is low and tilted down, so the second row of cells already shows the lane.
CONFIG = TrainingConfig(false_incidents_per_minute=3, first_cell_row=1)


class WeavingDrive(Recording):
    """A driver who knows the exact waypoint but has an unsteady hand, so the frames show recoveries."""

    def __init__(self, track, frames, unsteadiness, schedule=None):
        super().__init__(Path(f"simulator-track-{track}"), "simulator", "waypoint")
        self.track, self.frames, self.unsteadiness, self.schedule = track, frames, unsteadiness, schedule

    def __len__(self):
        return self.frames

    def _read(self):
        simulation = Simulation(self.track, seed=100, schedule=self.schedule)
        random, tremor = np.random.default_rng(self.track), 0.0
        for number in range(self.frames):
            yield Frame(number, simulation.frame(), simulation.time_s, simulation.label)
            for _ in range(3):
                tremor = 0.9 * tremor + random.normal(0, self.unsteadiness)
                simulation.step(0.75 * (2 * simulation.label - 1) + tremor, SIMULATOR_THROTTLE)


def pretrain(progress):
    random = np.random.default_rng(0)
    images, labels = [], []
    for track in range(TRACK + 1, TRACK + 13):
        lights = {start: Conditions(*random.uniform((0.45, -0.6), (1.3, 0.6))) for start in range(45)}
        for frame in WeavingDrive(track, 300, 0.08, lights):
            images.append(PREPROCESSING.resize(frame.image))
            labels.append(frame.label)
    images, labels = torch.from_numpy(np.array(images)).permute(0, 3, 1, 2), torch.tensor(labels)
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(before, after, 3, stride=2, padding=1), nn.BatchNorm2d(after), nn.ReLU())
        for before, after in pairwise(CHANNELS)
    ]
    network = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(CHANNELS[-1], 1))
    optimiser = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=STEPS)
    for step in range(STEPS):
        batch = torch.randint(len(labels), (32,))
        v = 0.5 + 0.2 * network((images[batch] / 255 - PREPROCESSING.mean[0]) / PREPROCESSING.std[0])[:, 0]
        optimiser.zero_grad()
        (v - labels[batch]).abs().mean().backward()
        optimiser.step()
        schedule.step()
        progress("Pretraining", step + 1, STEPS)
    network.eval()
    return [nn.utils.fuse_conv_bn_eval(convolution, norm) for convolution, norm, _ in blocks]


def export(convolutions):
    graph, value = start_backbone(PREPROCESSING)
    # The layers have learnt to ignore colour, so the cells also get each channel's excess over each other.
    opponents = np.array([one - other for one, other in permutations(np.eye(3), 2)])[..., None, None]
    colours = graph.add("Relu", graph.convolve(value, opponents, np.zeros(len(opponents)), stride=2))
    means, cells = [], [pooled(graph, colours, stride=2)]
    for index, layer in enumerate(convolutions):
        weight, bias = layer.weight.detach().numpy(), layer.bias.detach().numpy()
        value = graph.add("Relu", graph.convolve(value, weight, bias, stride=2))
        if index < EARLY_LAYERS:
            means.append(graph.channel_means(value, f"means{index}"))
            cells.append(pooled(graph, value, stride=2 ** (index + 1)))
    graph.add("Concat", *means, name="early", axis=1)
    graph.channel_means(value, "features")
    grid = graph.add("Transpose", graph.add("Concat", *cells, axis=1), perm=[0, 2, 3, 1])
    graph.add("Sqrt", graph.add("Add", grid, graph.constant(CELL_FLOOR)), name="cells")
    early = sum(CHANNELS[1 : EARLY_LAYERS + 1])
    return graph.serialise(
        {"features": (1, CHANNELS[-1]), "early": (1, early), "cells": (1, GRID, GRID, early + len(opponents))}
    )


def pooled(graph, value, stride):
    side = [PREPROCESSING.width // stride // GRID] * 2
    return graph.add("AveragePool", value, kernel_shape=side, strides=side)


def thinned(known):
    jpegs = np.split(known.jpegs, known.ends[:-1])[::KNOWN_EVERY]
    ends = np.cumsum([len(jpeg) for jpeg in jpegs])
    return KnownFrames(
        known.early[::KNOWN_EVERY], known.qualities[::KNOWN_EVERY], np.concatenate(jpegs), ends
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    require_new(out)
    with progress_bars() as progress:
        backbone = export(pretrain(progress))
        drives = [WeavingDrive(TRACK, 1200, 0.025)]
        data = extract(drives, Backbone(backbone, PREPROCESSING), CONFIG.held_out_share, progress=progress)
        model, report = train_on(backbone, PREPROCESSING, data, "probe", CONFIG, progress=progress)
    save_model(replace(model, known_frames=thinned(model.known_frames)), out)
    print({key: round(value, 2) for key, value in vars(report.errors).items()})


if __name__ == "__main__":
    main()
