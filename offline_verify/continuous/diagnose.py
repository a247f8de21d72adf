"""One turn of the cycle: a model and its logs in, the next model out. And what to do when that is unsafe."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lapproof.monitor.bounds import Bounds
from lapproof.monitor.box import Box
from lapproof.monitor.calibration import WEAK_BELOW
from lapproof.monitor.enlargement.enlarge import EachLog, Enlargement, enlarge, one_by_one
from lapproof.offline_verify.audit.counterexample import confirm_anywhere
from lapproof.offline_verify.continuous.prove_model import Options, Verification, prove_model
from lapproof.offline_verify.spec.network import Array
from lapproof.offline_verify.spec.outcome import Violated
from lapproof.offline_verify.spec.problem import Problem
from lapproof.progress import Progress, silent
from lapproof.vehicle.model.model import Model

SHARE_STEPS = 7  # halvings, so the share is found to within 1%
SHARE_BUDGET_S = 30.0


def enlarge_model(
    model: Model,
    logs: Sequence[Path],
    accept: Collection[str] = (),
    accept_all: bool = False,
    each_log: EachLog = one_by_one,
) -> Enlargement:
    """`enlarge` for a model. An early check that calibration found weak is not trusted to see a crash."""
    reports = [step["monitor"] for step in model.history if isinstance(step.get("monitor"), dict)]
    found = reports[-1].get("rehearsed_flagged") if reports else None
    sees_crashes = not (isinstance(found, int | float) and found < WEAK_BELOW)
    return enlarge(model.bounds, model.backbone_digest, logs, accept, accept_all, each_log, sees_crashes)


def next_model(model: Model, bounds: Bounds, properties: str, **facts: Any) -> Model:
    """The child to be proved. `facts` say what changed, in its history."""
    changed = bounds.flatten.width.sum(dtype=np.float64) / max(
        model.bounds.flatten.width.sum(dtype=np.float64), 1e-30
    )
    step = {
        "step": "verify",
        **facts,
        "domain_growth": float(max(changed - 1, 0)),
        "properties_changed": properties != model.properties,
    }
    return dataclasses.replace(
        model,
        bounds=bounds,
        properties=properties,
        proof=None,
        parent=model.digest,
        history=(*model.history, step),
    )


def part_of(old: Bounds, new: Bounds, share: float) -> Bounds:
    """The domain enlarged a share of the way. The other bounds, which no proof needs, go all the way."""
    if share == 1:
        return new
    boxes = []
    for a, b in zip(old.domain, new.domain, strict=True):
        lower, upper = a.lower + share * (b.lower - a.lower), a.upper + share * (b.upper - a.upper)
        boxes.append(Box(np.maximum(lower, b.lower), np.minimum(upper, b.upper)))
    return new.with_domain(boxes)


def provable_share(
    model: Model, enlarged: Model, options: Options, progress: Progress = silent
) -> float | None:
    """The largest share of the enlargement that could be proved, or None if not even the old domain can."""
    deadline = time.monotonic() + min(SHARE_BUDGET_S, options.timeout_s)
    proved, failed, previous = 0.0, 1.0, model

    def attempt(share: float) -> Verification:
        quick = Options(
            headroom=False, timeout_s=max((deadline - time.monotonic()) / 8, 0.1), workers=options.workers
        )
        return prove_model(
            dataclasses.replace(enlarged, bounds=part_of(model.bounds, enlarged.bounds, share)),
            previous,
            quick,
        )

    for step in range(SHARE_STEPS):
        progress("Finding the share that can be proved", step, SHARE_STEPS)
        share = int(500 * (proved + failed)) / 1000  # short enough to type
        if (result := attempt(share)).verdict == "proved":
            proved, previous = share, result.model
        else:
            failed = share
    return proved if proved or attempt(0.0).verdict == "proved" else None


@dataclass(frozen=True)
class BlamedFrame:
    """A logged frame that moved bounds which the witness needs."""

    log: str
    frame: int
    neurons: list[int]


def blamed_frames(
    problem: Problem, witness: Violated, old: Box, enlargement: Enlargement
) -> list[BlamedFrame]:
    """The frames that opened the witness's corner, most to blame first; none if the old box is unsafe."""
    x = witness.inputs
    inside = np.clip(x, old.lower, old.upper)
    moved: list[int] = np.flatnonzero(x != inside).tolist()
    effect = np.array([abs(problem.network(_with(x, inside, k))[0] - problem.network(x)[0]) for k in moved])
    needed = []
    for neuron in (
        moved[k] for k in np.argsort(effect)
    ):  # take back each neuron that the point can do without
        if confirm_anywhere(problem, _with(x, inside, neuron), ""):
            x = _with(x, inside, neuron)
        else:
            needed.append(neuron)
    by_frame: dict[tuple[str, int], list[int]] = {}
    for neuron in reversed(needed):
        origin = (enlargement.upper_set_by if x[neuron] > inside[neuron] else enlargement.lower_set_by).get(
            neuron
        )
        if origin:
            by_frame.setdefault((origin.log, origin.frame), []).append(neuron)
    return [BlamedFrame(log, frame, neurons) for (log, frame), neurons in by_frame.items()]


def _with(x: Array, other: Array, index: int) -> Array:
    changed = x.copy()
    changed[index] = other[index]
    return changed
