"""From a model's head, domain and properties to the problems that are solved and audited."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lapproof.errors import InputError
from lapproof.offline_verify.spec.formats.onnx_file import decode_graph
from lapproof.offline_verify.spec.formats.onnx_reader import final_clamp, read_onnx
from lapproof.offline_verify.spec.formats.reading import reading
from lapproof.offline_verify.spec.network import Array, Mask, Network
from lapproof.offline_verify.spec.problem import Disjunct, Problem, Region
from lapproof.offline_verify.spec.properties import Limits, Property, parse_properties
from lapproof.vehicle.inference.sessions import Session, open_head
from lapproof.vehicle.model.model import Model

HEAD = "head.onnx"
VACUOUS_BELOW = 0.02  # of the held-out frames

_Row = tuple[int, float, float, bool]  # output, sign, value, strict: `sign * y[output] <= sign * value`


class ParsedHead:
    """The head as the verifier sees it: v, before any clamp, and then the probe if it has one."""

    def __init__(self, content: bytes) -> None:
        with reading(HEAD):
            has_probe = "probe" in decode_graph(content, None).outputs
        self.content, self.clamp = content, final_clamp(content, "v", HEAD)
        self.clipped = self.clamp is not None and self.clamp.is_clip
        self.tensors = [self.clamp.tensor if self.clamp and self.clipped else "v", *["probe"] * has_probe]
        self.network: Network = read_onnx(content, HEAD, self.tensors)
        self.range = (self.clamp.low, self.clamp.high) if self.clamp else (-math.inf, math.inf)

    def run(self, x: Array) -> Array:
        """The outputs of the file that drives. A clamped v meets a limit just when its input does."""
        names = ["v", *self.tensors[1:]]
        results = self._session.run(names, {"features": x.astype(np.float32)[None]})
        return np.concatenate([np.ravel(result) for result in results]).astype(np.float64)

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


@dataclass(frozen=True, eq=False)
class Obligation:
    property: Property
    problem: Problem | None  # None where the property holds whatever the weights are


def domain_of(model: Model) -> tuple[Array, Array]:
    """One box that holds the whole domain."""
    return model.bounds.flatten.lower.astype(np.float64), model.bounds.flatten.upper.astype(np.float64)


def obligations(model: Model, head: ParsedHead, source: str = "properties.toml") -> list[Obligation]:
    lower, _ = domain_of(model)
    boxes = [(box.lower.astype(np.float64), box.upper.astype(np.float64)) for box in model.bounds.domain]
    if head.network.inputs != len(lower):
        raise InputError(
            f"{HEAD}: it has {head.network.inputs} inputs, and the domain {len(lower)}. Train it again."
        )
    found = []
    for each in parse_properties(model.properties, source):
        if len(head.tensors) == 1 and "probe" in (each.require.output, each.when and each.when.output):
            raise InputError(
                f"{source}: '{each.name}' names the probe, and this head has none. Remove the property."
            )
        breaches = [(output, -sign, value, not strict) for output, sign, value, strict in _rows(each.require)]
        cases = tuple(filter(None, (_case([*_rows(each.when), breach], head) for breach in breaches)))
        found.append(
            Obligation(
                each,
                Problem(head.network, tuple(Region(*box, cases) for box in boxes), True, head.run)
                if cases
                else None,
            )
        )
    return found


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


def _always(row: _Row, reach: tuple[float, float]) -> bool:
    _, sign, value, strict = row
    most = max(sign * end for end in reach)
    return most < sign * value or (most == sign * value and not strict)


@dataclass(frozen=True)
class Coverage:
    frames: int  # held-out frames that are in the domain and meet the property's condition
    share: float
    labels_agree: float | None  # the share of those whose label meets what the property requires of v

    @property
    def vacuous(self) -> bool:
        return self.share < VACUOUS_BELOW


def coverages(model: Model, head: ParsedHead, properties: list[Property]) -> list[Coverage]:
    features, labels = model.held_out.features, model.held_out.labels
    outputs = head.network(features.astype(np.float64))
    outputs[:, 0] = np.clip(outputs[:, 0], *head.range)
    inside = np.any([box.holds(features) for box in model.bounds.domain], axis=0)
    found = []
    for each in properties:
        covered = inside & _meets(each.when, outputs)
        count = int(covered.sum())
        comparable = count and each.when and each.require.output == "v"
        agree = float(_meets(each.require, labels[covered, None]).mean()) if comparable else None
        found.append(Coverage(count, count / max(len(labels), 1), agree))
    return found


def _meets(limits: Limits | None, outputs: NDArray[np.floating]) -> Mask:
    met = np.ones(len(outputs), np.bool_)
    for output, sign, value, strict in _rows(limits):
        met &= (np.less if strict else np.less_equal)(sign * outputs[:, output], sign * value)
    return met
