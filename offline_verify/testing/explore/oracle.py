"""Telling a failure from the answers on a seed and on what was made of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from lapproof.errors import InputError
from lapproof.offline_verify.testing.explore.models import Deployed, ModelUnderTest, Reading, unsquashed
from lapproof.offline_verify.testing.explore.settings import Search
from lapproof.vehicle.model.model import WAYPOINT_WIDTH_PX


@dataclass(frozen=True)
class Judgement:
    failed: bool = False
    silent: bool = False  # a model that moved too far raised no alarm
    harmless: bool = False
    moved: float = 0.0  # the largest change of an answer: in pixels, in output units, or 1 for another class


@dataclass(frozen=True)
class Oracle:
    """A failure moves some answer by more than `limit`, and leaves several networks that far apart."""

    kind: str  # waypoint, regression or classifier
    limit: float
    harmless_px: float = 0.0
    index: int = 0  # the output of a regression
    boundary: float = 0.0  # between the two classes of a classifier with one output

    def answer(self, reading: Reading) -> float:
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

    def agree(self, readings: Sequence[Reading]) -> bool:
        answers = [self.answer(each) for each in readings]
        return all(map(math.isfinite, answers)) and self.distance(min(answers), max(answers)) <= self.limit

    def judge(self, before: Sequence[Reading], after: Sequence[Reading]) -> Judgement:
        pairs = [(self.answer(old), self.answer(new)) for old, new in zip(before, after, strict=True)]
        if not np.isfinite(pairs).all():
            return Judgement()
        moves = [self.distance(*pair) for pair in pairs]
        failed = max(moves) > self.limit and not (len(after) > 1 and self.agree(after))
        quiet = any(move > self.limit and new.alarms == () for move, new in zip(moves, after, strict=True))
        shift_px = WAYPOINT_WIDTH_PX * max(abs(old - new) for old, new in pairs)
        harmless = self.kind == "waypoint" and shift_px <= self.harmless_px and max(moves) <= self.limit
        return Judgement(failed, failed and quiet, harmless, max(moves))


def choose_oracle(subjects: Sequence[ModelUnderTest], search: Search) -> Oracle:
    first = subjects[0]
    if first.model:
        if search.task or search.output_index is not None or search.tolerance != Search.tolerance:
            raise InputError(
                f"{first.path}: --task, --output-index and --tolerance are for plain ONNX files. "
                "Remove them; a model's limit is --failure-px."
            )
        return Oracle("waypoint", search.failure_px, search.harmless_px)
    if (search.failure_px, search.harmless_px) != (Search.failure_px, Search.harmless_px):
        raise InputError(
            f"{first.path}: --failure-px and --harmless-px are for models' folders. "
            "Remove them; a plain regression's limit is --tolerance."
        )
    sizes = [len(Deployed(each)(each.blank).outputs) for each in subjects]
    squashes = [
        unsquashed(onnx.load_from_string(s.stages[0].content).graph, s.stages[0].output)[1] for s in subjects
    ]
    if search.task == "regression" or (
        not search.task and (sizes[0] == 1 or search.output_index is not None)
    ):
        index = search.output_index or 0
        if index >= min(sizes):
            short = subjects[sizes.index(min(sizes))]
            raise InputError(f"{short.path}: has {min(sizes)} outputs, counted from 0. Lower --output-index.")
        return Oracle("regression", search.tolerance, index=index)
    if search.output_index is not None:
        raise InputError("A classifier is judged by all its outputs. Remove --output-index.")
    if search.tolerance != Search.tolerance:
        raise InputError(
            f"{first.path}: is taken for a classifier, which has no --tolerance. "
            "Remove that, or name a regression's output with --output-index."
        )
    for each, size, squash in zip(subjects, sizes, squashes, strict=True):
        if size != sizes[0] or (size == 1 and squash != squashes[0]):
            raise InputError(
                f"{each.path}: its outputs are not like {first.path}'s. Give classifiers of one task."
            )
    return Oracle("classifier", 0, boundary=0.5 if squashes[0] == "Sigmoid" else 0.0)
