"""Samples of the whole camera network on recorded frames, under random light and noise."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lapproof.errors import InputError
from lapproof.offline_verify.spec.network import Array
from lapproof.offline_verify.workers import Shared, Workers
from lapproof.progress import Progress, silent
from lapproof.vehicle.inference.providers import InferenceSettings
from lapproof.vehicle.model.model import WAYPOINT_WIDTH_PX
from lapproof.vehicle.model.preprocessing import Image
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.recordings import Recording
from lapproof.vehicle.simulator.camera import Conditions, through_lens

ONE_CORE = InferenceSettings(threads=1)
_BATCH = 32  # samples in a task
_Batch = tuple[tuple[int, int], list[tuple[Image, int]]]  # a seed, and frames with how often each was drawn


@dataclass(frozen=True)
class Disturbance:
    brightness: tuple[float, float] = (1.0, 1.0)  # a factor on every channel, uniform between these
    warmth: float = 0.0  # a blue or orange tint, uniform up to this either way
    noise: float = 0.0  # the standard deviation, in grey levels, on each pixel that the network sees

    def __post_init__(self) -> None:
        low, high = self.brightness
        if not (0 <= low <= high <= 4 and 0 <= self.warmth <= 1 and 0 <= self.noise <= 255):
            raise InputError("brightness runs from 0 to 4, low end first, warmth to 1 and noise to 255.")

    def __str__(self) -> str:
        low, high = self.brightness
        if self == Disturbance():
            return "no disturbance"
        return f"brightness {low:g} to {high:g}, warmth up to {self.warmth:g} and noise {self.noise:g}"

    def light(self, random: np.random.Generator) -> Conditions:
        return Conditions(random.uniform(*self.brightness), random.uniform(-self.warmth, self.warmth))

    def with_noise(self, image: Image, random: np.random.Generator) -> Image:
        if not self.noise:
            return image
        noisy = image + np.float32(self.noise) * random.standard_normal(image.shape, np.float32)
        return np.asarray(np.clip(np.rint(noisy), 0, 255), np.uint8)


EVERYDAY = Disturbance((0.8, 1.2), 0.1, 4.0)


@dataclass(frozen=True, eq=False)
class Shifts:
    pixels: Array  # how far each disturbance moved the waypoint to the right; NaN if the network gave NaN
    flagged_share: float  # of the disturbed frames


def sample_frames(
    pilot: Pilot,
    recording: Recording,
    disturbance: Disturbance,
    count: int,
    random: np.random.Generator,
    progress: Progress = silent,
    workers: Workers | None = None,
) -> Shifts:
    """Each sample is a frame drawn at random, with replacement, under a disturbance of its own.

    That makes the samples independent although neighbouring frames are alike. What they show is about
    this recording, and not about drives to come.
    """
    frames = 0
    for frames, _ in enumerate(recording, 1):
        progress("Reading", frames + recording.damaged, len(recording) or None)
    draws = np.bincount(random.integers(frames, size=count), minlength=frames)
    workers, seed = workers or Workers(1), int(random.integers(2**63))
    pixels, flagged = list[float](), 0
    batches = _batches(pilot, recording, draws.tolist(), seed)
    for moved, alarms in workers.map(_disturb, batches, pilot_for(workers, pilot), disturbance):
        pixels += moved
        flagged += alarms
        progress("Sampling", len(pixels), count)
    if len(pixels) != count:
        raise InputError(f"{recording.path}: it changed while it was read. Run this again.")
    return Shifts(np.array(pixels), flagged / count)


def pilot_for(workers: Workers, pilot: Pilot) -> Shared[Pilot]:
    """The pilot itself or, in each worker, a copy that keeps to one core."""
    if not workers.parallel:
        return workers.share(pilot)
    return workers.prepare(Pilot, pilot.model, pilot.steering_settings, ONE_CORE)


def _batches(pilot: Pilot, recording: Recording, draws: list[int], seed: int) -> Iterator[_Batch]:
    """Cut the same way for any number of workers, and each with a seed of its own."""
    images, room, number = [], _BATCH, 0
    for frame, left in zip(recording, draws, strict=False):
        while left:
            times = min(left, room)
            images.append((np.array(pilot.model.preprocessing.resize(frame.image)), times))
            left, room = left - times, room - times
            if not room:
                yield (seed, number), images
                images, room, number = [], _BATCH, number + 1
    if images:
        yield (seed, number), images


def _disturb(batch: _Batch, pilot: Pilot, disturbance: Disturbance) -> tuple[list[float], int]:
    """The shifts, and how many were flagged. No time passes, so a frame drawn twice is no frozen camera."""
    random, pixels, flagged = np.random.default_rng(batch[0]), [], 0
    for image, times in batch[1]:
        clean = pilot.step(image, 0.0, colours="bgr")
        for _ in range(times):
            lit = through_lens(image.copy(), disturbance.light(random))
            step = pilot.step(disturbance.with_noise(lit, random), 0.0, colours="bgr")
            pixels.append(
                WAYPOINT_WIDTH_PX * (step.v - clean.v) if step.finite and clean.finite else math.nan
            )
            flagged += step.flagged
    return pixels, flagged
