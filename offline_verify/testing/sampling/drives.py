"""How often the car is inside the proof's domain, from its logs.

Neighbouring frames are alike, so they are no independent samples, and no bound holds for them. Here a whole
drive is one sample: the share of its frames that were inside.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lapproof.errors import InputError
from lapproof.monitor.box import Box
from lapproof.monitor.enlargement.enlarge import EachLog, one_by_one
from lapproof.monitor.log.reader import Log, Loss
from lapproof.monitor.log.records import FrameRecord
from lapproof.offline_verify.testing.sampling.guarantee import Assessment, Target, Verdict
from lapproof.vehicle.model.model import Model


@dataclass(frozen=True)
class Drive:
    log: str
    frames: int
    share_inside: float
    complete: bool


def read_drives(
    folders: Sequence[Path], model: Model | None = None, each_log: EachLog = one_by_one
) -> list[Drive]:
    """Against the domain of `model` or, with none, that of the model which drove."""
    seen: dict[str, Path] = {}
    for folder in folders:
        log = Log(folder)
        if model:
            log.require_backbone(model.backbone_digest, "Replay the drive with this model.")
        if log.id and log.id in seen:
            raise InputError(f"{folder}: the same drive as {seen[log.id]}, which counts once. Leave it out.")
        seen[log.id] = folder
    found = dict(each_log(_count, folders, model.bounds.domain if model else None))
    return [Drive(str(folder), *found[number]) for number, folder in enumerate(folders)]


def _count(log: Log, domain: Sequence[Box] | None) -> tuple[int, float, bool]:
    frames, inside, complete = 0, 0, True
    for item in log.read():
        if isinstance(item, FrameRecord) and len(item.features):
            frames += 1
            inside += (
                any(box.contains(item.features) for box in domain) if domain else not item.outside_domain
            )
        complete &= not isinstance(item, Loss)
    if not frames:
        raise InputError(f"{log.folder}: it holds no frame that a model has seen. Replay it with one.")
    return frames, inside / frames, complete


def assess_drives(shares: Sequence[float], target: Target) -> Assessment:
    """Bounds on the expected share for a drive like these, if they are independent and alike.

    Hoeffding's bound in its relative-entropy form holds for any variable from 0 to 1, and so for any
    dependence within a drive. With every frame inside, it needs as many drives as `exact` needs samples.
    """
    mean, budget = math.fsum(shares) / len(shares), -math.log(target.beta) / len(shares)
    probability = 1 - _upper_bound(1 - mean, budget), _upper_bound(mean, budget)
    verdict: Verdict = "inconclusive"
    reason: str | None = (
        "frames of one drive depend on each other, so no guarantee holds for their share. Each drive counts "
        f"as one sample, and it takes at least {target.samples_needed:,} to accept"
    )
    if probability[0] >= 1 - target.delta:
        verdict, reason = "satisfied", None
    elif probability[1] < 1 - target.delta:
        verdict, reason = "not_satisfied", None
    return Assessment(verdict, len(shares), None, mean, probability, None, reason)


def _upper_bound(mean: float, budget: float) -> float:
    from scipy.special import rel_entr

    low, high = mean, 1.0
    for _ in range(60):
        middle = (low + high) / 2
        beyond = rel_entr(mean, middle) + rel_entr(1 - mean, 1 - middle) > budget
        low, high = (low, middle) if beyond else (middle, high)
    return high
