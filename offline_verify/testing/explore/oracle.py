"""The test oracle, which tells a failure from the answers on a seed and on what was made of it.

With one network it is a metamorphic relation: a small change must not move the answer. With several it is
also differential testing, as in DeepXplore (Pei et al., 2017).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx

from lapproof.errors import InputError
from lapproof.offline_verify.testing.explore.models import (
    DeployedModel,
    ModelUnderTest,
    Prediction,
    unsquashed,
)
from lapproof.offline_verify.testing.explore.options import ExploreOptions
from lapproof.vehicle.model.model import WAYPOINT_WIDTH_PX


@dataclass(frozen=True)
class OracleVerdict:
    """What a change did to the networks' answers."""

    failed: bool = False
    silent: bool = False  # a model that moved too far raised no alarm
    harmless: bool = False
    moved: float = 0.0  # the largest change of an answer: in pixels, in output units, or 1 for another class


@dataclass(frozen=True)
class Oracle:
    """A failure moves some answer by more than `limit`, and leaves several networks that far apart."""

    kind: Literal["waypoint", "regression", "classifier"]
    limit: float
    harmless_px: float = 0.0
    index: int = 0  # the output of a regression
    boundary: float = 0.0  # between the two classes of a classifier with one output

    def answer(self, reading: Prediction) -> float:
        """v, the output or the class; NaN if the network gave no finite numbers."""
        outputs = reading.outputs
        if not np.isfinite(outputs).all():
            return math.nan
        if self.kind == "classifier":
            return float(outputs.argmax() if len(outputs) > 1 else outputs[0] > self.boundary)
        value = float(outputs[self.index])
        return min(max(value, 0.0), 1.0) if self.kind == "waypoint" else value

    def distance(self, one: float, other: float) -> float:
        if self.kind == "waypoint":  # in whole pixels, as the waypoint is
            return abs(int(WAYPOINT_WIDTH_PX * one) - int(WAYPOINT_WIDTH_PX * other))
        return float(one != other) if self.kind == "classifier" else abs(one - other)

    def agree(self, readings: Sequence[Prediction]) -> bool:
        """Whether the networks' answers are finite, and within the limit of each other."""
        answers = [self.answer(reading) for reading in readings]
        return all(map(math.isfinite, answers)) and self.distance(min(answers), max(answers)) <= self.limit

    def judge(self, before: Sequence[Prediction], after: Sequence[Prediction]) -> OracleVerdict:
        pairs = [(self.answer(old), self.answer(new)) for old, new in zip(before, after, strict=True)]
        if not np.isfinite(pairs).all():
            return OracleVerdict()
        moves = [self.distance(*pair) for pair in pairs]
        failed = max(moves) > self.limit and not (len(after) > 1 and self.agree(after))
        quiet = any(move > self.limit and new.alarms == () for move, new in zip(moves, after, strict=True))
        shift_px = WAYPOINT_WIDTH_PX * max(abs(old - new) for old, new in pairs)
        harmless = self.kind == "waypoint" and shift_px <= self.harmless_px and max(moves) <= self.limit
        return OracleVerdict(failed, failed and quiet, harmless, max(moves))


def choose_oracle(models: Sequence[ModelUnderTest], options: ExploreOptions) -> Oracle:
    """The oracle for these networks. An option that is about another kind of network is refused."""
    first, default = models[0], ExploreOptions()
    has_tolerance, has_index = options.tolerance != default.tolerance, options.output_index is not None
    if first.model:
        if options.task or has_index or has_tolerance:
            raise InputError(
                f"{first.path}: a task, an output index and a tolerance are for plain ONNX files. "
                "Remove them; a model's limit is in pixels (--failure-px)."
            )
        return Oracle("waypoint", options.failure_px, options.harmless_px)
    if (options.failure_px, options.harmless_px) != (default.failure_px, default.harmless_px):
        raise InputError(
            f"{first.path}: limits in pixels (--failure-px, --harmless-px) are for models' folders. "
            "Remove them; a plain regression's limit is its tolerance (--tolerance)."
        )
    sizes = [len(DeployedModel(tested)(tested.blank).outputs) for tested in models]
    if options.task == "regression" or (not options.task and (sizes[0] == 1 or has_index)):
        index = options.output_index or 0
        if index >= min(sizes):
            short = models[sizes.index(min(sizes))]
            raise InputError(
                f"{short.path}: has {min(sizes)} outputs, counted from 0. Lower the index (--output-index)."
            )
        return Oracle("regression", options.tolerance, index=index)
    if has_index:
        raise InputError("A classifier is judged by all its outputs. Remove the index (--output-index).")
    if has_tolerance:
        raise InputError(
            f"{first.path}: is taken for a classifier, which has no tolerance. "
            "Remove that, or give the index of a regression's output (--output-index)."
        )
    squashes = [_last_squash(tested) for tested in models]
    for tested, size, squash in zip(models, sizes, squashes, strict=True):
        if size != sizes[0] or (size == 1 and squash != squashes[0]):
            raise InputError(
                f"{tested.path}: its outputs are not like {first.path}'s. Give classifiers of one task."
            )
    return Oracle("classifier", 0, boundary=0.5 if squashes[0] == "Sigmoid" else 0.0)


def _last_squash(tested: ModelUnderTest) -> str | None:
    """The operator, such as Sigmoid, that squashes a plain network's output, if there is one."""
    (stage,) = tested.stages
    _, operator = unsquashed(onnx.load_from_string(stage.content).graph, stage.output)
    return operator
