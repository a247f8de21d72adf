"""Global robustness: what is asked of every pair of nearby inputs, and a problem whose safety implies it.

The confidence-based property is that of CAISAR's manual. See docs/robust.md.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from lapproof.errors import InputError
from lapproof.offline_verify.spec.network import Array, Network
from lapproof.offline_verify.spec.outcome import Violated
from lapproof.offline_verify.spec.problem import Disjunct, Problem, Region
from lapproof.offline_verify.spec.transforms import difference_problem, side_by_side

MAX_CLASSES = 32  # a case for each ordered pair of them
MAX_WEIGHTS = 2_000_000  # the pair's network has up to twelve times as many
_CLEARLY = 1e-11  # of the outputs' size: far more than float64 loses in running a network


def log_odds_against(logits: Array) -> Array:
    """`log(1 / confidence - 1)` of each row, which keeps its precision as the confidence nears 1."""
    ordered = np.sort(logits, axis=-1)
    return np.asarray(np.logaddexp.reduce(ordered[..., :-1], axis=-1) - ordered[..., -1])


@dataclass(frozen=True)
class SameClass:
    """The requirement that, if the softmax confidence at x exceeds `confidence`, x' gets the same class."""

    confidence: float

    def __post_init__(self) -> None:
        if not 0 < self.confidence < 1:
            raise InputError(f"the confidence is {self.confidence:g}. Give a number above 0 and below 1.")

    @property
    def log_odds(self) -> float:
        return math.log(1 - self.confidence) - math.log(self.confidence)

    def is_confident(self, y: Array) -> bool:
        return bool(log_odds_against(y) < self.log_odds - _CLEARLY * (1 + np.abs(y).max()))

    def is_broken(self, y: Array, other: Array) -> bool:
        return self.is_confident(y) and bool(other.max() - other[y.argmax()] > _CLEARLY * np.abs(other).max())


@dataclass(frozen=True)
class SmallChange:
    """The requirement that the first output, once clipped, differs by at most `limit` between x and x'."""

    limit: float
    clip: tuple[float, float] = (-math.inf, math.inf)

    @property
    def by_construction(self) -> bool:
        return self.clip[1] - self.clip[0] <= self.limit

    def is_broken(self, y: Array, other: Array) -> bool:
        first, second = np.clip([y[0], other[0]], *self.clip)
        return bool(abs(second - first) > self.limit + _CLEARLY * (abs(first) + abs(second)))


@dataclass(frozen=True, eq=False)
class Question:
    """Whether `wanted` holds for all x and x' in the box that differ by at most `radius` in each input."""

    network: Network
    lower: Array
    upper: Array
    radius: Array  # 0 where an input may not differ; may be infinite
    wanted: SameClass | SmallChange
    float32: bool = False  # also cover the rounding of running the network in float32
    rerun: Callable[[Array], Array] | None = None  # runs the original file on one flat input
    _problems: WeakValueDictionary[Relaxation, Problem] = field(
        default_factory=WeakValueDictionary, init=False, repr=False
    )

    def __post_init__(self) -> None:
        inputs, outputs = self.network.inputs, self.network.outputs
        if not self.lower.shape == self.upper.shape == self.radius.shape == (inputs,):
            raise InputError(f"the network has {inputs} inputs. Give a lower and an upper bound for each.")
        ordered = (self.lower > -1e30) & (self.lower <= self.upper) & (self.upper < 1e30) & (self.radius >= 0)
        for index in np.flatnonzero(~ordered):
            raise InputError(f"input {index} needs -1e30 < lower <= upper < 1e30, and an eps of 0 or more.")
        if isinstance(self.wanted, SameClass) and not 2 <= outputs <= MAX_CLASSES:
            raise InputError(f"the network has {outputs} outputs. Give one with 2 to {MAX_CLASSES} logits.")
        if sum(layer.weight.size for layer in self.network.layers) > MAX_WEIGHTS:
            raise InputError(f"the network has over {MAX_WEIGHTS:,} weights. Verify a smaller part of it.")

    def relaxed(self, relaxation: Relaxation) -> Problem:
        """Its `pair_problem`. That is built once while it is in use, so search and audit share it."""
        problem = self._problems.get(relaxation)
        if problem is None:
            problem = self._problems[relaxation] = pair_problem(self, relaxation)
        return problem

    def problem_for(self, notes: Mapping[str, Any]) -> Problem | None:
        """What a certificate with these notes has to prove, or None if they fit no such problem."""
        relaxation = Relaxation.from_notes(notes, self)
        return None if relaxation is None else self.relaxed(relaxation)

    def confirm(self, candidate: Array, method: str) -> Violated | None:
        """The nearest allowed pair, if it breaks the property when run. Each array holds x and then x'."""
        if len(candidate) != 2 * self.network.inputs:
            return None
        x, other = np.split(candidate, 2)
        for kind in (np.float32,) if self.float32 else (np.float32, np.float64):
            first = _within(x, self.lower, self.upper, kind)
            low = np.maximum(self.lower, first - self.radius)
            high = np.minimum(self.upper, first + self.radius)
            second = _within(other, low, high, kind)
            if not self._allows(first, second):  # the subtraction rounded outwards
                second = np.nextafter(second.astype(kind), first.astype(kind)).astype(np.float64)
            outputs = [(run(first), run(second)) for run in self.runs]
            broken = all(np.isfinite(pair).all() and self.wanted.is_broken(*pair) for pair in outputs)
            if broken and self._allows(first, second):
                return Violated(np.r_[first, second], np.concatenate(outputs[-1]), method)
        return None

    @property
    def runs(self) -> list[Callable[[Array], Array]]:
        """What a counterexample must hold on: the file and, unless float32 is meant, real numbers too."""
        if self.rerun is None:
            return [self.network]
        return [self.rerun] if self.float32 else [self.network, self.rerun]

    def _allows(self, x: Array, other: Array) -> bool:
        inside = all(np.all((self.lower <= point) & (point <= self.upper)) for point in (x, other))
        return inside and all(
            abs(Fraction(a) - Fraction(b)) <= most
            for a, b, most in zip(x.tolist(), other.tolist(), self.radius.tolist(), strict=True)
        )


def _within(x: Array, lower: Array, upper: Array, kind: type[np.floating]) -> Array:
    """The point, clipped to the box and rounded inwards to `kind`."""
    rounded = np.clip(x, lower, upper).astype(kind)
    rounded = np.where(rounded < lower, np.nextafter(rounded, kind(np.inf)), rounded)
    return np.where(rounded > upper, np.nextafter(rounded, kind(-np.inf)), rounded).astype(np.float64)


# "change" bounds how far each neuron can move. It is loose, but it does not grow with the box.
# "both" runs the network on x and on x'. It loses nothing, but its search has twice the neurons.
FORMS = ("change", "both")
MAX_CUTS = 300
_WHOLE = 2**24  # a cut's weights are whole numbers of this sum, so that its row holds no rounding
_OUTWARDS = 1e-12  # more than the error of the logarithms, and of the decimal that was typed


@dataclass(frozen=True)
class Cut:
    """A tangent plane of log-sum-exp, which bounds a class's confident logits from outside."""

    winner: int
    weights: tuple[int, ...]  # for each of the other classes

    @staticmethod
    def at(y: Array, winner: int) -> Cut:
        """The cut that is tight at these logits."""
        others = np.delete(y, winner)
        shares = np.exp(others - others.max())
        weights = np.floor(_WHOLE * shares / shares.sum()).astype(int)
        weights[weights.argmax()] += _WHOLE - weights.sum()
        return Cut(winner, tuple(weights.tolist()))

    def row(self, wanted: SameClass) -> tuple[Array, float]:
        """A row and a limit such that `row @ y <= limit` wherever the winner is confident enough."""
        shares = np.array(self.weights) / _WHOLE
        entropy = -math.fsum(share * math.log(share) for share in shares if share)
        typed = 2.0**-52 / (1 - wanted.confidence)
        return np.insert(shares, self.winner, -1.0), wanted.log_odds - entropy + _OUTWARDS + typed


@dataclass(frozen=True)
class Relaxation:
    """A way to make a question a safety problem. Any is sound, so it may come from a stored proof."""

    form: str = FORMS[0]
    cuts: tuple[Cut, ...] = ()

    def as_notes(self) -> dict[str, Any]:
        return {"form": self.form, "cuts": [[cut.winner, *cut.weights] for cut in self.cuts]}

    @staticmethod
    def from_notes(notes: Mapping[str, Any], question: Question) -> Relaxation | None:
        """The relaxation in a record's notes, or None unless they describe a sound one of this question."""
        cuts, classes = notes.get("cuts"), question.network.outputs
        if notes.get("form") not in FORMS or not isinstance(cuts, list) or len(cuts) > MAX_CUTS:
            return None
        for cut in cuts:
            whole = isinstance(cut, list) and all(type(number) is int and number >= 0 for number in cut)
            if not (whole and len(cut) == classes and cut[0] < classes and sum(cut[1:]) == _WHOLE):
                return None
        return Relaxation(notes["form"], tuple(Cut(cut[0], tuple(cut[1:])) for cut in cuts))


def pair_problem(question: Question, relaxation: Relaxation) -> Problem:
    """A problem whose safety implies the question. `pair_of` turns its inputs a, s and t into x and x'."""
    network, wanted = question.network, question.wanted
    radius = np.minimum(question.radius, np.nextafter(question.upper - question.lower, np.inf))
    radius = np.where(question.lower < question.upper, radius, 0)
    top = np.where(radius > 0, np.nextafter(question.upper - radius, np.inf), question.upper)
    lower = np.r_[question.lower, 0 * radius, 0 * radius]
    upper = np.r_[np.maximum(top, question.lower), radius, radius]
    first, second = _fed(network, (1, 1, 0)), _fed(network, (1, 0, 1))
    unit = np.eye(network.outputs)
    if relaxation.form == "both":
        paired = side_by_side(first, second)
        y, rise = np.hstack([unit, 0 * unit]), np.hstack([-unit, unit])
        fall = -rise
    else:
        paired = side_by_side(first, difference_problem(first, second, lower, upper, "change", 0.0).network)
        y, rise, fall = np.split(np.eye(3 * network.outputs), 3)
    # Rows of `y` pick f(x), of `rise` at least f(x') - f(x), and of `fall` at least f(x) - f(x').
    if isinstance(wanted, SmallChange):
        cases = [_moves_case(wanted, y[0], rise[0])]
    else:
        cases = []
        for winner, rival in itertools.permutations(range(network.outputs), 2):
            rows, limits = _confident_rows(wanted, relaxation.cuts, winner, network.outputs)
            overtaken = y[winner] - fall[winner] - y[rival] - rise[rival]
            cases.append(_case(np.vstack([rows @ y, overtaken]), np.r_[limits, 0.0]))
    return Problem(paired, (Region(lower, upper, tuple(cases)),), question.float32)


def pair_of(point: Array) -> tuple[Array, Array]:
    """The x and x' that an input of a `pair_problem` stands for."""
    shared, first, second = np.split(point, 3)
    return shared + first, shared + second


def confidence_problem(question: Question, wanted: SameClass, cuts: tuple[Cut, ...]) -> Problem:
    """The problem that no input reaches the confidence, which makes the question vacuous."""
    classes = question.network.outputs
    cases = tuple(_case(*_confident_rows(wanted, cuts, winner, classes)) for winner in range(classes))
    return Problem(question.network, (Region(question.lower, question.upper, cases),), question.float32)


def _fed(network: Network, parts: tuple[int, int, int]) -> Network:
    """The network on the sum of the chosen parts of (a, s, t)."""
    first = network.layers[0]
    wide = dataclasses.replace(
        first, weight=np.kron(parts, first.weight), weight_magnitude=np.kron(parts, first.weight_magnitude)
    )
    return Network((wide, *network.layers[1:]))


def _confident_rows(
    wanted: SameClass, cuts: tuple[Cut, ...], winner: int, classes: int
) -> tuple[Array, Array]:
    """Rows and limits that a confident winner meets: its lead on each other class, and then the cuts."""
    alone = [Cut(winner, tuple(weights)) for weights in (_WHOLE * np.eye(classes - 1, dtype=int)).tolist()]
    even = [Cut.at(np.zeros(classes), winner)] if classes > 2 else []
    rows = [cut.row(wanted) for cut in (*alone, *even, *(cut for cut in cuts if cut.winner == winner))]
    limits = np.array([limit for _, limit in rows])
    limits[: len(alone)] = np.minimum(limits[: len(alone)], 0)
    return np.array([row for row, _ in rows]), limits


def _moves_case(wanted: SmallChange, y: Array, rise: Array) -> Disjunct:
    """The case that the output rises by the limit, and stays in reach of the clip.

    A fall is a rise of the swapped pair.
    """
    limit, (low, high) = wanted.limit * (1 - _OUTWARDS), wanted.clip
    rows = np.array([-rise, y, -y - rise])
    limits = np.array([-limit, np.nextafter(high - limit, np.inf), np.nextafter(-low - limit, np.inf)])
    return _case(rows[np.isfinite(limits)], limits[np.isfinite(limits)])


def _case(rows: Array, limits: Array) -> Disjunct:
    return Disjunct(rows, None, limits, np.zeros(len(limits), np.bool_))
