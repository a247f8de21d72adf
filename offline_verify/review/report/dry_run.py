"""What `verify` would say of a model and its logs, worked out without writing anything."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lapproof.monitor.enlargement.enlarge import Enlargement
from lapproof.monitor.enlargement.quarantine import TriagedIncident
from lapproof.offline_verify.continuous.diagnose import enlarge_model, next_model
from lapproof.offline_verify.continuous.prove_model import Options, prove_model
from lapproof.offline_verify.spec.properties import Limits, parse_properties
from lapproof.vehicle.model.folder import PROPERTIES
from lapproof.vehicle.model.model import Model


@dataclass(frozen=True, eq=False)
class Scenario:
    taken: Enlargement
    growth: float  # of the sum of the Flatten neurons' widths, as a share
    proof: dict[str, Any]  # as `verify --json` prints it

    @property
    def verdict(self) -> str:
        return str(self.proof["verdict"])


@dataclass(frozen=True, eq=False)
class DryRun:
    model: Model
    folder: Path
    standing: Scenario  # the model as it is
    default: Scenario  # with the ordinary frames taken in; `standing` itself if there are none
    everything: Scenario | None  # with every incident accepted; None if none is held back
    held_back: dict[str, str]  # each incident's id, and why
    statements: dict[str, str]  # each property's name, and what it says

    def acceptable(self, incident: str) -> bool:
        """Whether accepting this held-back incident would take in any frame."""
        return bool(self.everything and any(each.id == incident for each in self.everything.taken.accepted))

    def kept_out(self, incident: str) -> list[TriagedIncident]:
        """The parts of it that stay out even then."""
        return (
            [each for each in self.everything.taken.held_back if each.id == incident]
            if self.everything
            else []
        )


def dry_run(model: Model, folder: Path, logs: Sequence[Path], timeout_s: float) -> DryRun:
    def scenario(taken: Enlargement) -> Scenario:
        child = next_model(model, taken.bounds, model.properties)
        proof = prove_model(child, model, Options(timeout_s=timeout_s)).as_json()
        return Scenario(taken, child.history[-1]["domain_growth"], proof)

    statements = {
        each.name: (f"where {_words(each.when)}, " if each.when else "") + _words(each.require)
        for each in parse_properties(model.properties, str(folder / PROPERTIES))
    }
    taken = enlarge_model(model, logs)
    standing = scenario(enlarge_model(model, []))
    default = scenario(taken) if taken.frames_taken_in else standing
    held_back = {incident.id: incident.reason for incident in taken.held_back}
    everything = None
    if held_back:
        everything = scenario(enlarge_model(model, logs, accept_all=True))
    return DryRun(model, folder, standing, default, everything, held_back, statements)


def _words(limits: Limits) -> str:
    signs = {(-1, False): "≥", (-1, True): ">", (1, False): "≤", (1, True): "<"}
    sides = (
        f"{limits.output} {signs[int(sign), strict]} {value:g}" for sign, value, strict in limits.sides()
    )
    return " and ".join(sides)
