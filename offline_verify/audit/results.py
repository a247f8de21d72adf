"""`Result`, from which every result with a verdict derives, and the results about one network's file.

A model's are in `verdict`. Each use case adds what it alone knows, beside its function.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NoReturn, TypedDict

from lapproof.offline_verify.spec.outcome import Outcome, Proved, Unknown, Verdict, Violated
from lapproof.serialise import Serialisable

Arithmetic = Literal["real", "float32"]
Margin = tuple[float | None, float | None]  # as proved so far, and at the worst point found; safe above 0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(Serialisable):
    """A verdict. It has no truth value, since `unknown` must not pass for either answer: test `proved`."""

    verdict: Verdict
    reason: str | None  # why the verdict is unknown, where one reason covers it

    @property
    def proved(self) -> bool:
        return self.verdict == "proved"

    def __bool__(self) -> NoReturn:
        raise TypeError(f"A result is neither true nor false; this one is '{self.verdict}'. Test `.proved`.")

    def __repr__(self) -> str:
        reason = f": {self.reason}" if self.reason else ""
        return "<" + "\n  ".join([f"{type(self).__name__}: {self.verdict}{reason}", *self._details()]) + ">"

    def _details(self) -> Iterator[str]:
        yield from ()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OutcomeResult(Result):
    """The verdict on one property, with a summary of its evidence."""

    method: str
    leaves: int | None  # if proved: of the proof's branch-and-bound trees
    witness: list[float] | None  # if violated: the counterexample, a flat input
    witness_outputs: list[float] | None  # what the file gave when it was run there
    margin: Margin | None  # if unknown
    audit_s: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NetworkResult(OutcomeResult):
    """The verdict on a property of a network's file."""

    arithmetic: Arithmetic

    def _details(self) -> Iterator[str]:
        yield f"by {self.method}, in {self.arithmetic} arithmetic"


class OutcomeFields(TypedDict):
    """The fields of an `OutcomeResult` that its outcome decides."""

    verdict: Verdict
    reason: str | None
    method: str
    leaves: int | None
    witness: list[float] | None
    witness_outputs: list[float] | None
    margin: Margin | None


def fields_of(outcome: Outcome) -> OutcomeFields:
    """The outcome as a result's fields, which are the same whatever the verdict."""
    return OutcomeFields(
        verdict=outcome.verdict,
        reason=outcome.reason if isinstance(outcome, Unknown) else None,
        method=outcome.method,
        leaves=outcome.certificate.leaves if isinstance(outcome, Proved) else None,
        witness=outcome.inputs.tolist() if isinstance(outcome, Violated) else None,
        witness_outputs=outcome.outputs.tolist() if isinstance(outcome, Violated) else None,
        margin=(outcome.margin_at_least, outcome.margin_at_most) if isinstance(outcome, Unknown) else None,
    )


def arithmetic_of(float32: bool) -> Arithmetic:
    return "float32" if float32 else "real"
