"""What bench/explore.py compares `explore` with. Each peer runs on one core."""

import itertools
import time
from collections import deque

import cv2
import numpy as np
import onnx

from lapproof.monitor.detectors.detector import LAYERS
from lapproof.monitor.monitor import Monitor
from lapproof.offline_verify.testing.explore.constraints import rectangle_size, specks
from lapproof.offline_verify.testing.explore.models import DeployedModel, Prediction, load_models
from lapproof.offline_verify.testing.explore.neurons import CoverageTracker
from lapproof.offline_verify.testing.explore.options import PICTURE_CONSTRAINTS, ExploreOptions
from lapproof.offline_verify.testing.explore.oracle import Oracle
from lapproof.offline_verify.testing.explore.run import MAX_SEEDS, explore_models
from lapproof.vehicle.inference.networks import HeadSession
from lapproof.vehicle.inference.sessions import open_session
from lapproof.vehicle.model.folder import load_model
from lapproof.vehicle.recordings import open_recording
from lapproof.vehicle.recordings.explored import read_exploration

LIMITS = ExploreOptions()
ORACLE = Oracle("waypoint", LIMITS.failure_px)
FGSM_LEVELS = 8
WEIGHTS = {
    "coverage term": {},
    "weight 4": {"coverage_weight": 4},
    "no coverage term": {"coverage_weight": 0},
    "plain gradient": {"coverage_weight": 0, "monitor_weight": 0, "fresh": True},
}


def random_change(seed, name, random):
    """Within the limits of `explore`, and mostly at them."""
    image = seed.copy()
    if name == "lighting":
        offset = np.clip(
            random.integers(-2 * LIMITS.brightness, 2 * LIMITS.brightness + 1),
            -LIMITS.brightness,
            LIMITS.brightness,
        )
        return cv2.add(image, (float(offset),) * 4)
    if name == "dirt":
        side, count = specks(seed, LIMITS.dirt)
        for top, left in random.integers(0, np.array(seed.shape[:2]) - side + 1, (count, 2)).tolist():
            image[top : top + side, left : left + side] = 0
        return image
    height, width = rectangle_size(seed, LIMITS.rectangle, random)
    top, left = random.integers(0, np.array(seed.shape[:2]) - (height - 1, width - 1))
    patch = image[top : top + height, left : left + width]
    fills = (
        random.integers(0, 256, 3),
        255 * random.integers(0, 2, 3),
        255 * random.integers(0, 2, patch.shape),
        np.clip(patch + random.normal(0, random.uniform(10, 60), patch.shape), 0, 255),
    )
    patch[:] = fills[random.integers(len(fills))]
    return image


class Forward:
    """The backbone in onnxruntime on batches. Its failures are not confirmed again, which favours it."""

    def __init__(self, folder, batch):
        self.model, self.batch = load_model(folder), batch
        network = onnx.load_from_string(self.model.backbone)
        for end in (*network.graph.input, *network.graph.output):
            end.type.tensor_type.shape.dim[0].dim_param = "batch"
        self._session = open_session(network.SerializeToString())
        self._head, self._monitor = HeadSession(self.model.head), Monitor(self.model.bounds)

    def taps(self, images):
        frames = np.array([self.model.preprocessing.resize(image) for image in images])
        return self._session.run(list(LAYERS), {"frame": frames})

    def pair(self, seed, changed):
        return self.taps([seed, changed])[0]

    def __call__(self, images):
        rows = zip(*self.taps(images), strict=True)
        return [Prediction(np.array([self._head(row[0])]), self._monitor.alarms(*row)) for row in rows]

    def seconds_per_frame(self, image):
        self([image] * self.batch)
        started = time.perf_counter()
        for _ in range(8 // self.batch):
            self([image] * self.batch)
        return (time.perf_counter() - started) / 8


def random_search(folder, seeds, names, seconds, silent, number, most_tries=0):
    """When each seed was turned. Each gets `most_tries` in a row, and then those that are left take turns."""
    forward = min(
        (Forward(folder, batch) for batch in (1, 8)), key=lambda each: each.seconds_per_frame(seeds[0])
    )
    random, waiting, tries = np.random.default_rng(number), deque(range(len(seeds))), [0] * len(seeds)
    before, turned_s, started = {}, [], time.monotonic()
    while waiting and time.monotonic() - started < seconds:
        rows = [waiting.popleft() for _ in range(min(forward.batch, len(waiting)))]
        images = [
            random_change(seeds[r], random.choice(names), random) if r in before else seeds[r] for r in rows
        ]
        for row, reading in zip(rows, forward(images), strict=True):
            judged = ORACLE.judge([before.setdefault(row, reading)], [reading])
            tries[row] += 1
            if judged.silent if silent else judged.failed:
                turned_s.append(time.monotonic() - started)
            elif tries[row] <= most_tries:
                waiting.appendleft(row)
            else:
                waiting.append(row)
    return np.array(turned_s)


def covering_peer(method, model, folder, drive, seconds, scratch):
    """The coverage of the seeds and of what a method makes of them, in `seconds` or else in one round."""
    import torch  # noqa: F401  # before the clock starts

    (tested,) = load_models([model])
    tracker, deployed, seeds = (
        CoverageTracker(tested),
        DeployedModel(tested),
        [frame.image for frame in open_recording(folder)],
    )
    random = np.random.default_rng(0)
    if method in WEIGHTS:
        made, seconds = _explored(model, folder, scratch / method, seconds, WEIGHTS[method])
    else:
        made = _timed(method, tested, tracker, deployed, seeds, drive, seconds, random)
    on = np.array(
        [tracker.levels(image) > LIMITS.threshold for image in [*seeds, *(image for _, image in made)]]
    )
    sample = [
        made[row] for row in random.permutation(len(made))[: 3 * len(seeds)] if made[row][0] is not None
    ]
    failed = [(old, new) for old, new in sample if ORACLE.judge([deployed(old)], [deployed(new)]).failed]
    return {
        "method": method,
        "s": seconds,
        "frames": len(made),
        "neurons": tracker.size,
        "by_seeds": on[: len(seeds)].any(axis=0).sum(),
        "covered": on.any(axis=0).sum(),
        "covered_alike": on[: 3 * len(seeds)].any(axis=0).sum(),  # explore keeps about two frames a seed
        "l1": np.mean([np.abs(new.astype(int) - old).sum() for old, new in failed] or [0]),
    }


def _explored(model, folder, out, seconds, weights):
    made, started = [], time.monotonic()
    for turn in itertools.count():
        options, place = ExploreOptions(seed=turn, **weights), out / str(turn)
        explore_models(
            model, folder, place, options=options, seconds=seconds or None, count=MAX_SEEDS, started_s=started
        )
        made += [
            (cv2.imread(str(place / seed.file)), cv2.imread(str(place / part.file)))
            for seed in read_exploration(place).seeds
            for part in seed.generated
        ]
        if not seconds or time.monotonic() - started >= seconds:
            return made, time.monotonic() - started


def _timed(method, tested, tracker, deployed, seeds, drive, seconds, random):
    """Each frame costs one run of the deployed model, which is what testing on it takes."""
    import torch

    from lapproof.offline_verify.testing.explore.surrogate import Surrogate

    torch.set_num_threads(1)
    surrogate, frames = (
        Surrogate(tested, tracker.layers, torch.device("cpu")),
        [f.image for f in open_recording(drive)],
    )
    made, started = [], time.monotonic()
    for turn, seed in enumerate(itertools.cycle(seeds)):
        if time.monotonic() - started > seconds:
            return made
        if method == "FGSM":
            leaf = torch.tensor(seed, dtype=torch.float32, requires_grad=True)
            slope = torch.autograd.grad(surrogate([seed], [leaf]).scores.sum(), leaf)[0].sign().numpy()
            size = random.choice([-1, 1]) * random.integers(1, FGSM_LEVELS + 1)
            made.append((seed, np.clip(seed + size * slope, 0, 255).astype(np.uint8)))
        elif method == "random changes":
            made.append(
                (seed, random_change(seed, PICTURE_CONSTRAINTS[(turn + turn // len(seeds)) % 3], random))
            )
        else:
            made.append((None, frames[random.integers(len(frames))]))
        deployed(made[-1][1])
