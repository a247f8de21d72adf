"""What verifying, checking and auditing return to a program."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from lapproof.offline_verify.spec.outcome import Outcome, outcome_facts

Verdict = Literal["proved", "violated", "unknown"]


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    facts: dict[str, Any]  # what the command prints with --json

    @property
    def verdict(self) -> Verdict:
        verdict: Verdict = self.facts["verdict"]
        return verdict

    @property
    def proved(self) -> bool:
        return self.verdict == "proved"

    @property
    def reason(self) -> str | None:
        """Why the verdict is unknown, where one reason covers it."""
        reason: str | None = self.facts["reason"]
        return reason

    def __bool__(self) -> NoReturn:
        raise TypeError(f"A result is neither true nor false; this one is '{self.verdict}'. Test `.proved`.")

    def __repr__(self) -> str:
        first = f"{type(self).__name__}: {self.verdict}" + (f": {self.reason}" if self.reason else "")
        return "<" + "\n  ".join([first, *self._details()]) + ">"

    def _details(self) -> Iterator[str]:
        yield from ()


@dataclass(frozen=True, eq=False, repr=False)
class PropertyVerdict(Result):
    """One property of a model."""

    @property
    def name(self) -> str:
        return str(self.facts["name"])

    @property
    def proved(self) -> bool:
        """Not if it holds whatever the weights are, or covers next to no frame."""
        return super().proved and not (self.facts["by_construction"] or self.facts["vacuous"])

    def __str__(self) -> str:
        state = "true by construction" if self.facts["by_construction"] else self.verdict
        reason = f" ({self.reason})" if self.reason else ""
        return f"{self.name}: {state}{reason}{', but vacuous' * self.facts['vacuous']}"

    def __repr__(self) -> str:
        return f"<{self}>"


@dataclass(frozen=True, eq=False, repr=False)
class ModelResult(Result):
    @property
    def properties(self) -> list[PropertyVerdict]:
        return [PropertyVerdict(each) for each in self.facts["properties"]]

    def _details(self) -> Iterator[str]:
        yield from map(str, self.properties)


@dataclass(frozen=True, eq=False, repr=False)
class NetworkResult(Result):
    outcome: Outcome

    @classmethod
    def of(cls, outcome: Outcome, float32: bool, **costs: Any) -> NetworkResult:
        return cls(outcome_facts(outcome) | {"arithmetic": "float32" if float32 else "real"} | costs, outcome)

    @property
    def witness(self) -> list[float] | None:
        """If violated, the flat input at which the network was run and found unsafe."""
        witness: list[float] | None = self.facts["witness"]
        return witness

    def _details(self) -> Iterator[str]:
        yield f"by {self.facts['method']}, in {self.facts['arithmetic']} arithmetic"
        if self.proved and self.facts.get("audited") is False:
            yield "NOT AUDITED"
