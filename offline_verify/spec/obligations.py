"""A model's proof obligations: what each of its properties asks of its head, over its domain."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lapproof.errors import InputError
from lapproof.offline_verify.spec.formats.onnx_file import decode_graph
from lapproof.offline_verify.spec.formats.onnx_reader import final_bins, final_clamp, read_onnx
from lapproof.offline_verify.spec.formats.reading import reading
from lapproof.offline_verify.spec.network import Array, Mask, Network
from lapproof.offline_verify.spec.problem import Disjunct, Problem, Region
from lapproof.offline_verify.spec.proof_file import DamagedProof, ProofRecord, read_records
from lapproof.offline_verify.spec.properties import (
    Limits,
    Property,
    PropertyFile,
    Robustness,
    parse_properties,
)
from lapproof.offline_verify.spec.robustness import Question, SameClass, SmallChange, log_odds_against
from lapproof.offline_verify.spec.turn_head import TurnHead, fit_turn_head, turn_of
from lapproof.settings import parse_settings
from lapproof.vehicle.inference.sessions import Session, open_head
from lapproof.vehicle.model.model import WAYPOINT_WIDTH_PX, Model
from lapproof.vehicle.model.proof_envelope import TURN_HEAD

HEAD, PROPERTIES = "head.onnx", "properties.toml"
VACUOUS_BELOW = 0.02  # of the held-out frames

_Row = tuple[int, float, float, bool]  # output, sign, value, strict: `sign * y[output] <= sign * value`


class ParsedHead:
    """The head as the verifier sees it: v, before any clamp, and then the probe if it has one.

    If v is that of the likeliest of some `bins`, the network gives their scores in its place.
    """

    def __init__(self, content: bytes) -> None:
        with reading(HEAD):
            graph = decode_graph(content, None)
            bins = final_bins(graph, "v")
        self.bins = bins if bins and bins.scores in graph.outputs else None  # `run` has to fetch them
        self.has_probe = "probe" in graph.outputs
        self.content, self.clamp = content, final_clamp(content, "v", HEAD)
        self.clipped = self.clamp is not None and self.clamp.is_clip
        v = self.clamp.tensor if self.clamp and self.clipped else "v"
        self.tensors = [self.bins.scores if self.bins else v] + ["probe"] * self.has_probe
        self.network: Network = read_onnx(content, HEAD, self.tensors)
        self.range = (self.clamp.low, self.clamp.high) if self.clamp else (-math.inf, math.inf)

    def run(self, x: Array) -> Array:
        """The outputs of the file that drives. A clamped v meets a limit just when its input does."""
        names = self.tensors if self.bins else ["v", *self.tensors[1:]]
        results = self._session.run(names, {"features": x.astype(np.float32)[None]})
        return np.concatenate([np.ravel(result) for result in results]).astype(np.float64)

    def v_and_probe(self, outputs: Array) -> Array:
        """v and any probe, for each row of the network's outputs."""
        if self.bins is None:
            return np.column_stack([np.clip(outputs[:, 0], *self.range), outputs[:, 1:]])
        scores, probe = np.split(outputs, [len(self.bins.values)], axis=1)
        return np.column_stack([self.bins.values[scores.argmax(axis=1)], probe])

    def has_clamp_of(self, other: ParsedHead) -> bool:
        """Whether the clamps are equal. Then a bound on the heads' difference before them holds after."""
        return not (self.bins or other.bins) and (self.range, self.clipped) == (other.range, other.clipped)

    @cached_property
    def _session(self) -> Session:
        return open_head(self.content)


def try_head(content: bytes) -> ParsedHead | str:
    """The head, or why the verifier cannot read it. Such a head can still drive and be monitored."""
    try:
        return ParsedHead(content)
    except InputError as error:
        cause = str(error).removeprefix(f"{HEAD}: ").partition(". ")[0].rstrip(".")
        return f"the verifier cannot read this head ({cause})"


@dataclass(frozen=True)
class Coverage:
    """How much of the held-out driving a property speaks about."""

    frames: int  # held-out frames that are in the domain and meet the property's condition
    share: float
    labels_agree: float | None  # the share of those whose label agrees with the property

    @staticmethod
    def of(covered: Mask, labels_agree: float | None) -> Coverage:
        frames = int(covered.sum())
        return Coverage(frames, frames / max(len(covered), 1), labels_agree)

    @property
    def vacuous(self) -> bool:
        return self.share < VACUOUS_BELOW


@dataclass(frozen=True, eq=False)
class Obligation:
    """One property of a model, of either kind, and what has to be shown for it."""

    table: Property | Robustness  # as the user wrote it
    statement: Problem | Question
    by_construction: bool  # it holds whatever the weights are, so there is nothing to show
    coverage: Coverage
    turn_head: TurnHead | None = None  # what it is about, if not the head that drives

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def drives(self) -> bool:
        """Whether it is about the head that drives the car."""
        return self.turn_head is None


def obligations(model: Model, head: ParsedHead, records: Mapping[str, ProofRecord]) -> list[Obligation]:
    """An obligation for each `[[property]]`, and then for each `[[robust]]` table.

    The turn head is fitted once, and then passed on from proof to proof in `records`.
    """
    tables = parse_settings(model.properties, PropertyFile, PROPERTIES)
    found = _safety_obligations(model, head, tables.property)
    turn_head = stored_turn_head(model, records)
    for table in tables.robust:
        try:
            if table.confidence is not None and turn_head is None:
                turn_head = fit_turn_head(model.trained_on)
            found.append(robustness_obligation(model, head, table, turn_head))
        except InputError as error:
            raise InputError(f"{PROPERTIES}: '{table.name}': {error}") from None
    return found


def safety_problems(model: Model, head: ParsedHead) -> dict[str, Problem]:
    """The problem of each `[[property]]` that is not true by construction, by name."""
    return {
        obligation.name: obligation.statement
        for obligation in _safety_obligations(model, head, parse_properties(model.properties, PROPERTIES))
        if isinstance(obligation.statement, Problem) and not obligation.by_construction
    }


def domain_of(model: Model) -> tuple[Array, Array]:
    """One box that holds the whole domain."""
    return model.bounds.flatten.lower.astype(np.float64), model.bounds.flatten.upper.astype(np.float64)


def stored_records(model: Model) -> dict[str, ProofRecord]:
    """The evidence that a model carries, by property; none if its proof file is missing or damaged."""
    try:
        return read_records(model.proof.certificates, "proof.bin") if model.proof else {}
    except DamagedProof:
        return {}


def stored_turn_head(model: Model, records: Mapping[str, ProofRecord]) -> TurnHead | None:
    """The first turn head in the records that fits the model."""
    inputs = model.bounds.flatten.size
    heads = (TurnHead.from_bytes(record.notes.get(TURN_HEAD), inputs) for record in records.values())
    return next(filter(None, heads), None)


def robustness_question(
    model: Model, head: ParsedHead, table: Robustness, turn_head: TurnHead | None
) -> Question:
    """What a `[[robust]]` table asks over the Flatten box. A confidence is about `turn_head`."""
    lower, upper = domain_of(model)
    radius = table.eps * (upper - lower)
    if table.pixels is not None:
        if head.bins:
            raise InputError(
                "this head steers by its likeliest bin, so v jumps, and no change of it in pixels can be "
                "proved. Ask for a confidence, or import the network again with --fit-head."
            )
        wanted = SmallChange(table.pixels / WAYPOINT_WIDTH_PX, head.range)
        return Question(head.network, lower, upper, radius, wanted, True, head.run)
    assert table.confidence is not None
    assert turn_head is not None
    return Question(turn_head.network, lower, upper, radius, SameClass(table.confidence), True, turn_head)


def robustness_obligation(
    model: Model, head: ParsedHead, table: Robustness, turn_head: TurnHead | None
) -> Obligation:
    """The obligation of a `[[robust]]` table. It covers the frames that reach its confidence, if any."""
    question = robustness_question(model, head, table, turn_head)
    features, labels = model.held_out.features, model.held_out.labels
    covered = model.bounds.flatten.holds(features)
    if isinstance(question.wanted, SmallChange):
        return Obligation(table, question, question.wanted.by_construction, Coverage.of(covered, None))
    assert turn_head is not None
    logits = turn_head(features.astype(np.float64))
    covered &= log_odds_against(logits) < question.wanted.log_odds
    right = (logits.argmax(axis=1) == turn_of(labels, turn_head.edges))[covered]
    coverage = Coverage.of(covered, float(right.mean()) if len(right) else None)
    return Obligation(table, question, False, coverage, turn_head)


def _safety_obligations(model: Model, head: ParsedHead, tables: list[Property]) -> list[Obligation]:
    if head.network.inputs != model.bounds.flatten.size:
        raise InputError(
            f"{HEAD}: it has {head.network.inputs} inputs, and the domain {model.bounds.flatten.size}. "
            "Train it again."
        )
    boxes = [(box.lower.astype(np.float64), box.upper.astype(np.float64)) for box in model.bounds.domain]
    features, labels = model.held_out.features, model.held_out.labels
    inside = np.any([box.holds(features) for box in model.bounds.domain], axis=0)
    outputs = head.v_and_probe(head.network(features.astype(np.float64)))
    found = []
    for table in tables:
        cases = _unsafe_cases(table, head)
        problem = Problem(head.network, tuple(Region(*box, cases) for box in boxes), True, head.run)
        covered = inside & _meets(table.when, outputs)
        comparable = covered.any() and table.when and table.require.output == "v"
        agree = float(_meets(table.require, labels[covered, None]).mean()) if comparable else None
        found.append(Obligation(table, problem, not cases, Coverage.of(covered, agree)))
    return found


def _unsafe_cases(table: Property, head: ParsedHead) -> tuple[Disjunct, ...]:
    """A case for each limit of `require` that could be broken while `when` holds."""
    if not head.has_probe and "probe" in (table.require.output, table.when and table.when.output):
        raise InputError(
            f"{PROPERTIES}: '{table.name}' names the probe, and this head has none. Remove the property."
        )
    breaches = [(output, -sign, value, not strict) for output, sign, value, strict in _rows(table.require)]
    unsafe = [[*_rows(table.when), breach] for breach in breaches]
    if head.bins:
        return tuple(case for rows in unsafe for case in _bin_cases(rows, head.bins.values, head))
    return tuple(filter(None, (_case(rows, head) for rows in unsafe)))


def _rows(limits: Limits | None) -> list[_Row]:
    return [(int(limits.output == "probe"), *side) for side in limits.sides()] if limits else []


def _case(rows: list[_Row], head: ParsedHead) -> Disjunct | None:
    """The case in which all the rows hold, or None if no network with this clamp could meet it."""
    ends = [(0, -1.0, head.range[0], False), (0, 1.0, head.range[1], False)]
    for output, sign, value, strict in rows:
        for other, other_sign, other_value, other_strict in rows + ends:
            apart = sign * value < sign * other_value or (value == other_value and (strict or other_strict))
            if other == output and other_sign != sign and apart:
                return None
    # The clamp makes some rows always hold. Each of the others holds of v exactly when it does of its input.
    kept = [row for row in rows if row[0] or not _always(row, head.range)]
    outputs = np.zeros((len(kept), len(head.tensors)))
    for index, (output, sign, _, _) in enumerate(kept):
        outputs[index, output] = sign
    limits = np.array([sign * value for _, sign, value, _ in kept])
    return Disjunct(outputs, None, limits, np.array([strict for *_, strict in kept], np.bool_))


def _bin_cases(rows: list[_Row], values: Array, head: ParsedHead) -> Iterator[Disjunct]:
    """A case for each bin whose v meets the rows: it beats every bin whose v does not.

    The winner meets the rows exactly when one of these holds. Of equal scores, the first wins.
    """
    meeting = _meet_rows([row for row in rows if not row[0]], values[:, None])
    of_probe = _case([row for row in rows if row[0]], head)
    if of_probe is None:
        return
    unit, rivals = np.eye(head.network.outputs), np.flatnonzero(~meeting)
    on_probe = of_probe.outputs[:, -1:] * unit[-1]
    for winner in np.flatnonzero(meeting) if len(rivals) else [0]:
        yield Disjunct(
            np.r_[on_probe, unit[rivals] - unit[winner]],
            None,
            np.r_[of_probe.limits, np.zeros(len(rivals))],
            np.r_[of_probe.strict, rivals < winner],
        )


def _always(row: _Row, reach: tuple[float, float]) -> bool:
    _, sign, value, strict = row
    most = max(sign * end for end in reach)
    return most < sign * value or (most == sign * value and not strict)


def _meets(limits: Limits | None, outputs: NDArray[np.floating]) -> Mask:
    return _meet_rows(_rows(limits), outputs)


def _meet_rows(rows: list[_Row], outputs: NDArray[np.floating]) -> Mask:
    met = np.ones(len(outputs), np.bool_)
    for output, sign, value, strict in rows:
        met &= (np.less if strict else np.less_equal)(sign * outputs[:, output], sign * value)
    return met
