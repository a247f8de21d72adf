"""The result of solving a problem: its outcome, each method that was tried, and what they cost."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from lapproof.offline_verify.spec.outcome import Outcome, Proved, Unknown, Violated


class Inconclusive(Exception):
    """The method's sufficient condition does not hold. This says nothing about the property."""


@dataclass(frozen=True)
class Attempt:
    """One method's try at a problem. Its fields are the keys of each of `attempts` in `--json`."""

    method: str
    settled: bool  # whether it gave an outcome, or was `Inconclusive`
    seconds: float
    why_not: str = ""


@dataclass
class SolveResult:
    """A problem's outcome so far, with the attempts that led to it."""

    outcome: Outcome = field(default_factory=lambda: Unknown("nothing was tried", "none"))
    attempts: list[Attempt] = field(default_factory=list)
    headroom_s: float = 0.0
    audit_s: float = 0.0
    audited: bool = False  # the outcome's proof has passed the auditor, or its counterexample was run again
    unaudited: Proved | None = None  # a proof whose audit ran out of time, so that the outcome is unknown

    @property
    def evidence(self) -> Proved | Violated | None:
        """The proof or the counterexample that is worth saving, if there is one."""
        return self.unaudited if isinstance(self.outcome, Unknown) else self.outcome

    @property
    def solve_s(self) -> float:
        return sum(attempt.seconds for attempt in self.attempts) + self.headroom_s

    @contextmanager
    def attempt(self, method: str) -> Iterator[None]:
        """Time the block as an attempt by that method. `Inconclusive` ends the block, and is recorded."""
        started = time.perf_counter()
        try:
            with np.errstate(all="ignore"):
                yield
        except Inconclusive as reason:
            self.attempts.append(Attempt(method, False, time.perf_counter() - started, str(reason)))
        else:
            self.attempts.append(Attempt(method, True, time.perf_counter() - started))
