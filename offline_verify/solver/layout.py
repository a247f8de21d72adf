"""A network and a set of cases, arranged for working on many subproblems at once."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from lapproof.offline_verify.spec.network import Array, Indices, Layer, Mask, Network
from lapproof.offline_verify.spec.problem import Disjunct
from lapproof.offline_verify.spec.transforms import sliced

# The auditor allows 8 units of roundoff for each term of a sum. Allowing more here keeps every bound of the
# search a little weaker than the auditor's, so that a leaf the search closes stays closed under audit.
ROUNDOFF_PER_TERM = 32 * 2.0**-53


@dataclass(frozen=True, eq=False)
class Layout:
    """Per-neuron arrays hold all hidden neurons side by side; `spans[k]` selects those of layer k."""

    layers: tuple[Layer, ...]  # the last one's activation is ignored
    float32: bool
    terms: int  # the length of the longest sum in a bound

    @staticmethod
    def of(layers: Sequence[Layer], float32: bool, rows: int = 1) -> Layout:
        terms = layers[0].weight.shape[1] + sum(layer.size + 4 for layer in layers) + rows + 8
        return Layout(tuple(layers), float32, terms)

    def up_to(self, last: int) -> Layout:
        return dataclasses.replace(self, layers=self.layers[: last + 1])

    @property
    def inputs(self) -> int:
        return int(self.layers[0].weight.shape[1])

    @property
    def roundoff(self) -> float:
        return ROUNDOFF_PER_TERM * self.terms

    @cached_property
    def spans(self) -> list[slice]:
        edges = [0, *accumulate(layer.size for layer in self.layers[:-1])]
        return [slice(start, stop) for start, stop in pairwise(edges)]

    @property
    def hidden(self) -> int:
        return self.spans[-1].stop if self.spans else 0

    @cached_property
    def leak(self) -> Array:
        return np.concatenate([np.empty(0), *(layer.leak for layer in self.layers[:-1])])

    @cached_property
    def smooth(self) -> Mask:
        return np.concatenate([np.empty(0, np.bool_), *(layer.smooth for layer in self.layers[:-1])])

    @cached_property
    def pass_cost(self) -> int:
        """Roughly the nanoseconds that one row takes through every layer, for sizing batches."""
        return sum(layer.weight.size // 20 + 4 * sum(layer.weight.shape) for layer in self.layers)

    @cached_property
    def network(self) -> Network:
        return sliced(Network(self.layers), 0, len(self.layers))

    def slack(self, layer: int, reach: Array) -> Array:
        """How far rounding can move a layer's z, and our own sums, given inputs no larger than `reach`."""
        each = self.layers[layer]
        unit = each.roundings * (2.0**-53 + self.float32 * 2.0**-24)
        magnitude = reach @ each.weight_magnitude.T + each.bias_magnitude
        # Past these, float32 overflows or the auditor gives up. An infinite slack proves nothing.
        in_range = (magnitude < (1e38 if self.float32 else 1e59)) & (unit < 0.5)
        return np.where(in_range, (unit / (1 - unit) + self.roundoff) * magnitude, np.inf)

    def bent(self, lower: Array, upper: Array, span: slice = slice(None)) -> Mask:
        """Which neurons are not linear between these bounds."""
        unstable = (lower < 0) & (upper > 0) & (self.leak[span] < 1)
        return unstable | self.smooth[span] if self.smooth.any() else unstable

    def __reduce__(self) -> tuple[type[Layout], tuple[tuple[Layer, ...], bool, int]]:
        return Layout, (self.layers, self.float32, self.terms)  # workers rebuild the cached values


@dataclass(frozen=True, eq=False)
class PaddedSpec:
    """Cases padded to one number of rows, with rows that always hold."""

    outputs: Array  # (cases, rows, network outputs)
    inputs: Array | None  # (cases, rows, network inputs)
    limits: Array  # (cases, rows)
    real: Mask  # (cases, rows): not padding
    scale: Array  # (cases, rows): the power of two by which each of the cases' own rows was multiplied

    @staticmethod
    def of(cases: Sequence[Disjunct], layers: Sequence[Layer]) -> PaddedSpec:
        shape = (len(cases), max([1, *(len(case.limits) for case in cases)]))
        outputs, limits, real = np.zeros((*shape, layers[-1].size)), np.ones(shape), np.zeros(shape, np.bool_)
        named = any(case.inputs is not None for case in cases)
        inputs = np.zeros((*shape, layers[0].weight.shape[1])) if named else None
        for index, case in enumerate(cases):
            place = index, slice(len(case.limits))
            outputs[place], limits[place], real[place] = case.outputs, case.limits, True
            if inputs is not None and case.inputs is not None:
                inputs[place] = case.inputs
        return PaddedSpec(outputs, inputs, limits, real, np.ones(shape))

    @staticmethod
    def minimise(rows: Array) -> PaddedSpec:
        """A case for each row, whose bound is a lower bound of `row @ y`."""
        ones = np.ones((len(rows), 1))
        return PaddedSpec(rows[:, None], None, 0 * ones, ones > 0, ones)

    def balanced(self, network: Network, lower: Array, upper: Array) -> PaddedSpec:
        """The rows of each case scaled to vary about equally over the box, so that they can be weighed."""
        if self.rows == 1:
            return self
        turns = np.outer(np.arange(1, 33), np.sqrt(np.arange(len(lower)) + 1.37) * 7.1) % 1  # evenly spread
        x = lower + turns * (upper - lower)
        values = self.outputs @ network(x).T + (0 if self.inputs is None else self.inputs @ x.T)
        spread = np.nan_to_num(values.std(axis=2), posinf=0)
        widest = spread.max(axis=1, keepdims=True)
        ratio = np.divide(widest, spread, out=np.ones_like(spread), where=spread > 0)
        scale = 2.0 ** np.round(np.log2(np.minimum(ratio, 2.0**30)))
        inputs = None if self.inputs is None else self.inputs * scale[..., None]
        return PaddedSpec(self.outputs * scale[..., None], inputs, self.limits * scale, self.real, scale)

    @property
    def rows(self) -> int:
        return int(self.limits.shape[1])

    def take(self, case: Indices) -> PaddedSpec:
        inputs = None if self.inputs is None else self.inputs[case]
        return PaddedSpec(self.outputs[case], inputs, self.limits[case], self.real[case], self.scale[case])

    def excess(self, x: Array, y: Array) -> Array:
        """For point k and case k, how far each row is from holding. All at most 0 means unsafe."""
        excess = np.einsum("brm,bm->br", self.outputs, y) - self.limits
        return np.asarray(excess if self.inputs is None else excess + np.einsum("brd,bd->br", self.inputs, x))
