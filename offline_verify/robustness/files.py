"""The classifier in an ONNX or .nnet file, over a box."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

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
    network: Network  # its outputs are logits
    lower: Array
    upper: Array
    float32: bool = False
    rerun: Callable[[Array], Array] | None = None

    def question(self, eps: float, confidence: float, sensitive: Sequence[int] | None = None) -> Question:
        """With `sensitive`, only those inputs may differ: that is fairness. `eps` may be infinite."""
        inputs = range(self.network.inputs)
        for index in set(sensitive or ()) - set(inputs):
            raise InputError(f"there is no input {index} among {len(inputs)}. Inputs count from 0.")
        radius = np.where(np.isin(inputs, inputs if sensitive is None else sensitive), eps, 0.0)
        wanted = SameClass(confidence)
        return Question(self.network, self.lower, self.upper, radius, wanted, self.float32, self.rerun)


def load_classifier(
    path: Path, lower: Sequence[float], upper: Sequence[float], normalise: bool = True, float32: bool = False
) -> Classifier:
    """A bound of one number stands for that number on every input."""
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
