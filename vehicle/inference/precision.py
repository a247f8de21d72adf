"""Whether a backbone in fp16 still gives the activations that the boxes were calibrated on."""

from __future__ import annotations

from itertools import islice

import numpy as np

from lapproof.errors import InputError
from lapproof.monitor.box import neuron_scale
from lapproof.monitor.calibration import MIN_BUFFER
from lapproof.vehicle.inference.networks import Backbone
from lapproof.vehicle.model.model import Model
from lapproof.vehicle.recordings import Recording

MIN_FRAMES = 20
FRAMES = 100
TOLERANCE = MIN_BUFFER  # of a neuron's width: no more than the least buffer that a box has


def require_agreement(backbone: Backbone, model: Model, recording: Recording) -> float:
    """Compare with float32 on the CPU, as in calibration. Returns the largest difference, in widths."""
    reference = Backbone(model.backbone, model.preprocessing)
    differences = []
    for frame in islice(recording, 0, None, max(1, len(recording) // FRAMES)):
        ours, theirs = backbone(frame.image), reference(frame.image)
        gaps = [np.abs(ours.features - theirs.features) / neuron_scale(model.bounds.flatten.width)]
        if model.bounds.early and ours.early is not None and theirs.early is not None:
            gaps.append(np.abs(ours.early - theirs.early) / neuron_scale(model.bounds.early.width))
        differences.append(np.concatenate(gaps).max())
    if len(differences) < MIN_FRAMES:
        raise InputError(f"{recording.path}: too short to compare fp16 on. Give {MIN_FRAMES} frames or more.")
    worst = float(np.max(differences))
    if not worst <= TOLERANCE:  # NaN fails too
        raise InputError(
            f"{recording.path}: in fp16 an activation is {worst:.3g} of its width away from its fp32 value, "
            f"and the limit is {TOLERANCE}. Set precision to 'fp32'."
        )
    return worst
