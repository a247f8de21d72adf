"""From a model's folder and its logs to a verdict and the next model, for the command and for programs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lapproof.errors import InputError
from lapproof.files import PathName, as_path
from lapproof.monitor.enlargement.enlarge import Enlargement, still_flagged
from lapproof.monitor.enlargement.quarantine import TriagedIncident
from lapproof.offline_verify.continuous import prove_model as verification
from lapproof.offline_verify.continuous.diagnose import (
    blamed_frames,
    enlarge_model,
    next_model,
    part_of,
    provable_share,
)
from lapproof.offline_verify.continuous.prove_model import Options, Verification
from lapproof.offline_verify.methods import REUSE_METHODS, require_sensible
from lapproof.offline_verify.results import ModelResult
from lapproof.offline_verify.spec.outcome import Violated
from lapproof.offline_verify.spec.properties import misleading_contracts, parse_properties
from lapproof.offline_verify.workers import Workers
from lapproof.offline_verify.workers.logs import LogReading
from lapproof.progress import Progress, silent
from lapproof.settings import read_text
from lapproof.staging import require_new
from lapproof.vehicle.model.folder import PROPERTIES, load_model, save_model
from lapproof.vehicle.model.model import Model


@dataclass(frozen=True, eq=False, repr=False)
class VerifyResult(ModelResult):
    held_back: list[TriagedIncident]  # incidents that were not taken in; pass an `id` to `accept`
    out: Path | None  # the new model, if it was written
    verification: Verification

    def _details(self) -> Iterator[str]:
        yield from super()._details()
        if self.facts["logs"]:
            yield (
                f"frames taken in: {self.facts['frames_taken_in']}, neurons widened: "
                f"{self.facts['widened_neurons']}, incidents held back: {len(self.held_back)}"
            )
        for each in self.facts["no_longer_flagged"]:
            yield f"held back, but no longer flagged: {each['id']}, frames {each['first']}-{each['last']}"
        yield from self.facts["warnings"]
        yield from (f"part of {log} could not be read" for log in self.facts["damaged_logs"])
        yield f"wrote {self.out}" if self.out else "nothing was written"


def verify_model(
    model: PathName,
    logs: PathName | Iterable[PathName] = (),
    *,
    out: PathName | None = None,
    accept: str | Iterable[str] = (),
    accept_all: bool = False,
    share: float = 1.0,
    properties: PathName | None = None,
    previous: PathName | None = None,
    from_scratch: bool = False,
    method: str | None = None,
    headroom: bool = True,
    timeout_s: float = 120.0,
    workers: int | Workers | None = 1,
    cluster: str | None = None,
    progress: Progress = silent,
) -> VerifyResult:
    """Enlarge a model's domain from logs and prove its properties again, as `lapproof verify` does."""
    folders = [as_path(log) for log in ([logs] if isinstance(logs, str | os.PathLike) else logs)]
    accepted = [accept] if isinstance(accept, str) else list(accept)
    require_sensible(method, REUSE_METHODS, timeout_s)
    if not 0 <= share <= 1:
        raise InputError(f"share is {share}. Give a number from 0 to 1.")
    if not folders and (accepted or accept_all or share != 1):
        raise InputError("--accept, --accept-all and --share are about logs. Name them with --logs.")
    if target := None if out is None else as_path(out):
        require_new(target)
    parent, earlier, text = _load(as_path(model), previous, properties)
    with Workers.given(workers, cluster, fresh=True) as pool:
        options, reading = (
            Options(method, from_scratch, headroom, timeout_s, pool),
            LogReading(pool, progress),
        )
        taken = enlarge_model(parent, folders, accepted, accept_all, reading)
        step = _history_step(folders, taken, share)
        child = next_model(parent, part_of(parent.bounds, taken.bounds, share), text, **step)
        found = verification.prove_model(child, earlier, options, progress)
        # A model that never was proved loses nothing by a wider monitor, and its child is marked like it.
        never_proved = folders and parent.proof and parent.proof.verdict != "proved"
        if written := target if found.verdict == "proved" or never_proved else None:
            save_model(found.model, written)
        facts = found.as_json() | step | _diagnosis(parent, found, taken, options, share, progress)
        counts = [each.flagged for each in taken.held_back]
        if taken.frames_taken_in:
            counts = still_flagged(taken.held_back, child.bounds, reading)
    held = [
        asdict(each) | {"still_flagged": count} for each, count in zip(taken.held_back, counts, strict=True)
    ]
    facts |= {
        "held_back": held,
        "no_longer_flagged": [each for each in held if each["flagged"] and not each["still_flagged"]],
        "taken_in": [asdict(each) for each in (*taken.accepted, *taken.ordinary)],
        "warnings": misleading_contracts(text),
        "model": written and str(written),
        "widening_frames": taken.widening_frames,
        "domain_growth": child.history[-1]["domain_growth"],
        "damaged_logs": {log: [loss.cause for loss in lost] for log, lost in taken.losses.items()},
    }
    return VerifyResult(facts, taken.held_back, written, found)


def _load(folder: Path, previous: PathName | None, properties: PathName | None) -> tuple[Model, Model, str]:
    model = load_model(folder)
    earlier = model if previous is None else load_model(as_path(previous))
    if earlier.backbone_digest != model.backbone_digest:
        raise InputError(
            f"{previous}: it has another backbone than {folder}, so its proof is "
            "about other neurons. Give the model that this one was tuned from."
        )
    source = folder / PROPERTIES if properties is None else as_path(properties)
    text = read_text(source)
    parse_properties(text, str(source))
    return model, earlier, text


def _history_step(logs: list[Path], taken: Enlargement, share: float) -> dict[str, Any]:
    return {
        "logs": [log.absolute().name for log in logs],
        "widened_neurons": taken.widened_neurons if share else 0,
        "widened_early_neurons": taken.widened_early_neurons,
        "frames_taken_in": taken.frames_taken_in,
        "share": float(share),
        "accepted": [asdict(incident) for incident in taken.accepted],
    }


def _diagnosis(
    model: Model, found: Verification, taken: Enlargement, options: Options, share: float, progress: Progress
) -> dict[str, Any]:
    """If an enlargement is not proved: the frames that opened an unsafe corner, and how much is safe."""
    if not taken.widened_neurons or all(each.verdict == "proved" for each in found.properties):
        return {"opened_by": [], "provable_share": None}
    opened = [
        {"property": each.obligation.property.name, **asdict(opening)}
        for each in found.properties
        if each.obligation.problem and each.settled and isinstance(each.settled.outcome, Violated)
        for opening in blamed_frames(
            each.obligation.problem, each.settled.outcome, model.bounds.flatten, taken
        )
    ]
    hopeless = model.proof is not None and model.proof.verdict != "proved"
    part = None if hopeless else provable_share(model, found.model, options, progress)
    return {"opened_by": opened, "provable_share": part and int(1000 * part * share) / 1000}
