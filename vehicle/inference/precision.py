"""Whether a backbone in fp16 still gives the activations that the boxes were calibrated on."""

from __future__ import annotations

from itertools import islice

import numpy as np

from lapproof.errors import InputError
from lapproof.monitor.box import neuron_scale
from lapproof.monitor.detectors.boxes import MIN_BUFFER, BoxDetector
from lapproof.vehicle.inference.networks import Backbone
from lapproof.vehicle.model.model import Model
from lapproof.vehicle.recordings import Recording

MIN_FRAMES = 20
FRAMES = 100
TOLERANCE = MIN_BUFFER  # of a neuron's width: no more than the least buffer that a box has


def require_agreement(backbone: Backbone, model: Model, recording: Recording) -> float:
    """The largest difference from float32 on the CPU, in widths. Refuses one above the tolerance."""
    reference = Backbone.of(model)
    boxes = [detector for detector in model.bounds.detectors if isinstance(detector, BoxDetector)]
    differences = []
    for frame in islice(recording, 0, None, max(1, len(recording) // FRAMES)):
        ours, theirs = backbone(frame.image), reference(frame.image)
        gaps = [
            np.abs(getattr(ours, box.layer) - getattr(theirs, box.layer)) / neuron_scale(box.hull.width)
            for box in boxes
            if getattr(ours, box.layer) is not None
        ]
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
