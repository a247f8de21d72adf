"""Robustness questions about the classifier in an ONNX or .nnet file."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pydantic

from lapproof.errors import InputError
from lapproof.offline_verify.spec.formats.load import load_network
from lapproof.offline_verify.spec.formats.nnet import Nnet
from lapproof.offline_verify.spec.formats.reading import reading
from lapproof.offline_verify.spec.formats.rerun import compare_with_original
from lapproof.offline_verify.spec.network import Array, Network
from lapproof.offline_verify.spec.problem import Region
from lapproof.offline_verify.spec.robustness import Question, SameClass


@dataclass(frozen=True, eq=False)
class Classifier:
    """A network that gives logits, over a box."""

    network: Network
    lower: Array
    upper: Array
    float32: bool = False
    rerun: Callable[[Array], Array] | None = None

    def question(self, eps: float, confidence: float, sensitive: Sequence[int] | None = None) -> Question:
        """Global robustness or, if only the `sensitive` inputs may differ, fairness. `eps` may be inf."""
        inputs = range(self.network.inputs)
        for index in set(sensitive or ()) - set(inputs):
            raise InputError(f"there is no input {index} among {len(inputs)}. Inputs count from 0.")
        radius = np.where(np.isin(inputs, inputs if sensitive is None else sensitive), eps, 0.0)
        wanted = SameClass(confidence)
        return Question(self.network, self.lower, self.upper, radius, wanted, self.float32, self.rerun)


def load_classifier(
    path: Path, lower: Sequence[float], upper: Sequence[float], normalise: bool = True, float32: bool = False
) -> Classifier:
    """The file's classifier over the box. A bound of one number stands for that number on every input."""
    network, rerun = load_network(path, normalise)
    if {len(lower), len(upper)} - {1, network.inputs}:
        raise InputError(
            f"{path}: it has {network.inputs} inputs. Give that many bounds on each side, or one."
        )
    region = Region(np.resize(lower, network.inputs) + 0.0, np.resize(upper, network.inputs) + 0.0, ())
    if isinstance(rerun, Nnet):
        with reading(path):
            network = rerun.network([region])  # without the clips that the box never reaches
    compare_with_original(network, rerun, str(path), [region])
    return Classifier(network, region.lower, region.upper, float32, rerun)


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=pydantic.ConfigDict(allow_inf_nan=False))
class FileQuestion:
    """All that was asked of a network's file. A saved proof holds these fields, and is audited for them."""

    version: Literal[1] = 1
    lower: Annotated[list[float], pydantic.Field(min_length=1)]
    upper: Annotated[list[float], pydantic.Field(min_length=1)]
    eps: Annotated[float, pydantic.Field(gt=0)] | None  # None for any amount
    confidence: Annotated[float, pydantic.Field(gt=0, lt=1)]
    sensitive: list[int] | None
    float32: bool
    normalise: bool

    @staticmethod
    def from_stored(stored: object, source: Path) -> FileQuestion:
        try:
            return pydantic.TypeAdapter(FileQuestion).validate_python(stored)
        except pydantic.ValidationError:
            raise InputError(
                f"{source}: its question is damaged, or of a newer format. "
                "Upgrade lapproof, or prove it again."
            ) from None

    def about(self, classifier: Classifier) -> Question:
        """The question itself, given the classifier that was loaded for these bounds."""
        return classifier.question(self.eps or math.inf, self.confidence, self.sensitive or None)

    def statement(self) -> str:
        changed = "each input"
        if self.sensitive:
            noun = "inputs" if len(self.sensitive) > 1 else "input"
            changed = f"{noun} {', '.join(map(str, self.sensitive))} alone"
        by = f"by up to {self.eps:g}" if self.eps else "by any amount"
        return f"changing {changed} {by} keeps any class that had a confidence above {self.confidence}"
