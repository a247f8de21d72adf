"""The saved `--json` output of `sample` and `robust`, for the report's sections on them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Literal

import pydantic

from lapproof.errors import InputError
from lapproof.files import read_file

MAX_BYTES = 16 << 20

Probability = Annotated[float, pydantic.Field(ge=0, le=1)]


class _Saved(pydantic.BaseModel):
    """What the page shows of every saved result."""

    file: str
    question: str
    findings: list[str]


class SavedSampling(_Saved):
    """A saved result of `sample`."""

    command: Literal["sample"]
    verdict: Literal["satisfied", "not_satisfied", "inconclusive"]
    delta: float = pydantic.Field(gt=0, lt=1)
    probability: tuple[Probability, Probability]  # its lower and upper confidence bounds

    @property
    def status(self) -> tuple[str, str]:
        """The verdict in words, and its CSS class. Even when satisfied it must not look like a proof."""
        tones = {"satisfied": "sampled", "not_satisfied": "violated", "inconclusive": "unknown"}
        return self.verdict.replace("_", " "), tones[self.verdict]


class SavedRobustness(_Saved):
    """A saved result of `robust`."""

    command: Literal["robust"]
    verdict: Literal["proved", "violated", "unknown"]
    vacuous: bool | None
    by_construction: bool = False

    @property
    def status(self) -> tuple[str, str]:
        """The verdict in words, and its CSS class."""
        if self.by_construction:
            return "by construction", "unchecked"
        if self.verdict == "proved" and self.vacuous is not False:
            return f"proved, {'vacuous' if self.vacuous else 'perhaps vacuous'}", "unknown"
        return self.verdict, self.verdict


SavedResult = Annotated[SavedSampling | SavedRobustness, pydantic.Field(discriminator="command")]


def read_result(path: Path) -> SavedResult:
    remedy = "Save the output of 'lapproof sample --json' or 'lapproof robust --json'."
    content = read_file(path, MAX_BYTES, remedy)
    try:
        fields = {**json.loads(content), "file": path.name}
        result: SavedResult = pydantic.TypeAdapter(SavedResult).validate_python(fields)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path}: not the JSON of a result. {remedy}") from error
    return result
