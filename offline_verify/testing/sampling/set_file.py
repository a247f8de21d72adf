"""A set, as it is described in a TOML file."""

from __future__ import annotations

from typing import Literal

import pydantic

from lapproof.errors import InputError
from lapproof.files import PathName, as_path
from lapproof.offline_verify.testing.sampling.sets import Ball, Combination, Polytope, SafeSet
from lapproof.settings import Settings, load_settings


class _Ball(Settings):
    centre: list[float] | float
    radius: float
    norm: float = pydantic.Field(default=2, allow_inf_nan=True)


class _Polytope(Settings):
    rows: list[list[float]]
    limits: list[float]

    @pydantic.model_validator(mode="after")
    def _rectangular(self) -> _Polytope:
        if len({len(row) for row in self.rows}) != 1:
            raise ValueError("give one or more rows, all of one length")
        return self


class _Set(Settings):
    ball: _Ball | None = None
    polytope: _Polytope | None = None
    union: list[_Set] | None = None
    intersection: list[_Set] | None = None
    difference: list[_Set] | None = None

    @pydantic.model_validator(mode="after")
    def _only_one(self) -> _Set:
        if len(self.model_fields_set - {"version"}) != 1:
            raise ValueError("give exactly one of ball, polytope, union, intersection and difference")
        return self

    def build(self) -> SafeSet:
        if self.ball:
            return Ball(self.ball.centre, self.ball.radius, self.ball.norm)
        if self.polytope:
            return Polytope(self.polytope.rows, self.polytope.limits)
        (operation,) = self.model_fields_set - {"version"}
        return Combination(operation, [part.build() for part in getattr(self, operation)])  # type: ignore[arg-type]


class _SetFile(_Set):
    version: Literal[1] = 1


def read_set(path: PathName) -> SafeSet:
    """The ball, polytope or combination that a TOML file describes, in the form of docs/sample.md.

    Example:
        >>> sample_outputs("runs.csv", read_set("lane.toml"))
    """
    described = load_settings(as_path(path), _SetFile)
    try:
        return described.build()
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
