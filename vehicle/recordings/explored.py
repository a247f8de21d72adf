"""What `explore` stores, and its failures as a recording. See docs/formats/exploration.md."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from lapproof.errors import InputError
from lapproof.files import read_file
from lapproof.vehicle.model.model import LabelKind
from lapproof.vehicle.recordings.image_files import Entry, ImageFiles

FORMAT = "lapproof-exploration"
VERSION = 1
MANIFEST = "explore.json"
MAX_BYTES = 512 << 20

Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
# No path can lead out of the folder.
ImagePath = Annotated[str, pydantic.Field(pattern=r"^(seeds|failures|harmless)/[0-9a-z-]+\.png$")]


class _Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)


class AnswerRecord(_Record):
    """What one network gave for one input."""

    value: float | None  # v, the output or the class; None if it is not finite
    alarms: tuple[str, ...] | None  # None for a network with no monitor


class GeneratedRecord(_Record):
    """An input that was generated from a seed."""

    file: ImagePath | None  # None for a row of features
    added: tuple[int, ...] = ()  # the features that went from 0 to 1
    constraint: str
    moved: float
    silent: bool
    answers: tuple[AnswerRecord, ...]  # one for each network


class SeedRecord(_Record):
    """A seed, and the inputs that were generated from it."""

    number: int  # of the frame in its recording, or of the row
    file: ImagePath | None
    place: Fraction  # how far along the recording it is
    label: Fraction | None
    label_source: Literal["seed", "vote"] | None
    answers: tuple[AnswerRecord, ...]
    constraints: tuple[str, ...]  # those that were tried; none if the networks disagreed already
    steps: int
    failures: tuple[GeneratedRecord, ...]  # at most one for each constraint
    harmless: GeneratedRecord | None

    @property
    def generated(self) -> tuple[GeneratedRecord, ...]:
        return (*self.failures, self.harmless) if self.harmless else self.failures


class ModelRecord(_Record):
    """A model under test, and its neuron coverage."""

    path: str
    digest: str
    neurons: int
    coverage_before: Fraction
    coverage_after: Fraction


class Exploration(_Record):
    """The whole of explore.json."""

    format: str = FORMAT
    version: int = VERSION
    kind: Literal["waypoint", "regression", "classifier"]
    limit: float  # on the move of an answer
    label_kind: LabelKind | None
    source: str
    settings: dict[str, Any]
    models: tuple[ModelRecord, ...] = pydantic.Field(min_length=1)
    coverage_before: Fraction
    coverage_after: Fraction
    seeds: tuple[SeedRecord, ...]

    @pydantic.model_validator(mode="after")
    def _each_network_answers(self) -> Exploration:
        answers = [seed.answers for seed in self.seeds] + [m.answers for s in self.seeds for m in s.generated]
        if any(len(given) != len(self.models) for given in answers):
            raise ValueError("a frame needs one answer from each network")
        return self

    @property
    def failures(self) -> list[tuple[SeedRecord, GeneratedRecord]]:
        return [(seed, made) for seed in self.seeds for made in seed.failures]

    def counts(self, constraint: str | None = None) -> dict[str, int]:
        """The seeds searched and the failures found and silent: in all, or for this constraint."""
        found = [made for _, made in self.failures if constraint in (None, made.constraint)]
        return {
            "searched": sum(bool(s.constraints) and constraint in (None, *s.constraints) for s in self.seeds),
            "found": len(found),
            "silent": sum(made.silent for made in found),
        }

    @property
    def silent_rate(self) -> float:
        """The fraction of the searched seeds that have a silent failure; one may have several."""
        silent = sum(any(made.silent for made in seed.failures) for seed in self.seeds)
        return silent / max(self.counts()["searched"], 1)

    @property
    def by_constraint(self) -> dict[str, dict[str, int]]:
        names = sorted({name for seed in self.seeds for name in seed.constraints})
        return {name: self.counts(name) for name in names}


def is_exploration(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def read_exploration(folder: Path) -> Exploration:
    path, remedy = folder / MANIFEST, "Copy the folder again, or run 'lapproof explore' again."
    try:
        fields = json.loads(read_file(path, MAX_BYTES, remedy))
        if (fields["format"], fields["version"]) != (FORMAT, VERSION):
            raise InputError(
                f"{path}: its format is {fields['format']} version {fields['version']}, and this lapproof "
                f"reads {FORMAT} version {VERSION}. Upgrade lapproof."
            )
        return Exploration.model_validate(fields)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: damaged. {remedy}") from error


def open_failures(folder: Path) -> ImageFiles:
    stored = read_exploration(folder)
    entries = [
        Entry(number, folder / made.file, label=seed.label)
        for number, (seed, made) in enumerate(stored.failures)
        if made.file
    ]
    if not entries:
        raise InputError(f"{folder}: 'explore' found no failing picture there. Explore for longer.")
    return ImageFiles(folder, "failures of explore", stored.label_kind, entries)
