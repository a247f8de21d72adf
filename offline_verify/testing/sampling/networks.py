"""Samples of a network's output under a distribution of its input."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from lapproof.errors import InputError
from lapproof.files import PathName, as_path
from lapproof.offline_verify.spec.formats.load import load_network
from lapproof.offline_verify.spec.formats.reading import is_packed, read_bytes
from lapproof.offline_verify.spec.formats.rerun import compare_with_original
from lapproof.offline_verify.spec.network import Array
from lapproof.offline_verify.testing.option_checks import checked_int
from lapproof.offline_verify.testing.sampling.guarantee import BETA, DELTA, Method, Target
from lapproof.offline_verify.testing.sampling.result import SampleResult, conclude, measure
from lapproof.offline_verify.testing.sampling.sets import SafeSet, WinningClass, for_outputs
from lapproof.progress import Progress, silent
from lapproof.vehicle.inference.sessions import cause_of, open_session

_BATCH_NUMBERS = 1 << 15  # of inputs: a batch of a small network then stays in the cache
_FOLDED_WEIGHTS = 200_000  # up to here a dense product beats a call of onnxruntime for each sample


class Distribution:
    """A distribution of independent inputs. Each parameter is one number for all, or a number for each.

    Args:
        kind: "normal", "uniform" or "cauchy".
        first: the mean, the lower end or the median.
        second: the standard deviation, the upper end or the scale.

    Example:
        >>> Distribution("uniform", [0, -1], 1)
    """

    def __init__(
        self, kind: Literal["normal", "uniform", "cauchy"], first: ArrayLike, second: ArrayLike
    ) -> None:
        if kind not in ("normal", "uniform", "cauchy"):
            raise InputError(f"there is no distribution {kind!r}. Give normal, uniform or cauchy.")
        self.kind = kind
        self.first, self.second = np.array(first, np.float64).ravel(), np.array(second, np.float64).ravel()

    def __str__(self) -> str:
        shown = (
            f"{values[0]:g}" if len(values) == 1 else "per input" for values in (self.first, self.second)
        )
        return f"{self.kind}({', '.join(shown)})"

    def draw(self, random: np.random.Generator, count: int, inputs: int) -> Array:
        """A row of `inputs` numbers for each of `count` samples."""
        if {len(self.first), len(self.second)} - {1, inputs}:
            raise InputError(
                f"the network has {inputs} inputs. Give the {self.kind} distribution 1 or {inputs} numbers."
            )
        scale = self.second - self.first if self.kind == "uniform" else self.second
        if not np.all(np.isfinite(self.first) & np.isfinite(scale) & (scale >= 0)):
            raise InputError(
                f"the spread of the {self.kind} distribution is negative or not finite. Correct its numbers."
            )
        standard = {"normal": random.standard_normal, "cauchy": random.standard_cauchy}
        return np.asarray(self.first + scale * standard.get(self.kind, random.random)((count, inputs)))


def sample_network(
    network: PathName,
    inputs: Distribution,
    safe_set: SafeSet | WinningClass,
    *,
    normalise: bool = True,
    samples: int | None = None,
    delta: float = DELTA,
    beta: float = BETA,
    method: Method = "exact",
    epsilon: float | None = None,
    seed: int = 0,
    progress: Progress = silent,
) -> SampleResult:
    """Estimate how likely a network's flat output is to lie in a set, when its inputs are random.

    Args:
        network: an ONNX or .nnet file.
        inputs: the distribution of its inputs.
        safe_set: where an output should lie.
        normalise: whether to apply the scaling in a .nnet file's header.
        samples: how many to draw; by default the fewest with which the method can accept.
        delta, beta, method, epsilon: the guarantee, as for `Target`.
        seed: of the random inputs.
        progress: is called with a stage's name, the steps done and the steps in all.

    Returns:
        The verdict, and the bounds on the probability.

    Example:
        >>> sample_network("net.onnx", Distribution("normal", 0, 0.5), WinningClass(7)).verdict
        'not_satisfied'
    """
    started_s = time.perf_counter()
    path, target = as_path(network), Target(delta, beta, method, epsilon)
    count, random = target.count(samples), np.random.default_rng(checked_int("seed", seed))
    batched = open_network(path, normalise)
    safe_set = for_outputs(safe_set, batched.outputs)
    distances, notes = measure(safe_set, batched.sample(inputs, count, random), count, progress)
    return conclude(distances, safe_set, target, f"{path} on inputs from {inputs}", notes, started_s)


@dataclass(frozen=True, eq=False)
class BatchedNetwork:
    """A network that runs on many inputs at once."""

    inputs: int
    run: Callable[[Array], Array]  # a flat input in each row, to a flat output in each row

    @property
    def outputs(self) -> int:
        return int(self.run(np.zeros((1, self.inputs))).shape[1])

    def sample(self, distribution: Distribution, count: int, random: np.random.Generator) -> Iterator[Array]:
        """Batches of its outputs, `count` in all."""
        batch = max(_BATCH_NUMBERS // self.inputs, 1)
        for start in range(0, count, batch):
            with np.errstate(all="ignore"):
                outputs = self.run(distribution.draw(random, min(batch, count - start), self.inputs))
            yield outputs


def open_network(path: Path, normalise: bool = True) -> BatchedNetwork:
    """The network of a .nnet file, or of any ONNX file with one float input that onnxruntime can run."""
    if ".nnet" in (suffix.lower() for suffix in path.suffixes[-2:]):
        network, _ = load_network(path, normalise)
        return BatchedNetwork(network.inputs, network)
    session = _OnnxRunner(path)
    if not session.takes_batches and path.stat().st_size < 4 * _FOLDED_WEIGHTS:
        with contextlib.suppress(InputError):  # it may have operators that the verifier does not read
            network, rerun = load_network(path)
            if sum(layer.weight.size for layer in network.layers) <= _FOLDED_WEIGHTS:
                compare_with_original(network, rerun, str(path))
                return BatchedNetwork(network.inputs, network)
    return BatchedNetwork(math.prod(session.shape), session)


class _OnnxRunner:
    """An ONNX file in onnxruntime, run on whole batches if its graph allows, and else row by row."""

    def __init__(self, path: Path) -> None:
        self._path, content = path, read_bytes(path)
        with self._explained():
            self._session = open_session(content if is_packed(path) else str(path))
        entry, *others = self._session.get_inputs() or [None]
        kinds = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(float16)": np.float16}
        if others or not entry or entry.type not in kinds or not all(map(_is_size, entry.shape[1:])):
            raise InputError(f"{path}: export it with one float input, and at most the batch size left open.")
        self._name, self._dtype = entry.name, kinds[entry.type]
        self.shape = [size if _is_size(size) else 1 for size in entry.shape]
        self.takes_batches = len(entry.shape) > 1 and not _is_size(entry.shape[0]) and self._rows_stay_apart()

    def __call__(self, x: Array) -> Array:
        return self._run(x) if self.takes_batches else np.vstack([self._run(row[None]) for row in x])

    def _rows_stay_apart(self) -> bool:
        """Whether a batch gives what its rows do alone. A graph with an open batch size may mix them."""
        x = np.random.default_rng(0).standard_normal((3, math.prod(self.shape)))
        alone = np.vstack([self._run(row[None]) for row in x])
        with contextlib.suppress(InputError):
            together = self._run(x)
            return together.shape == alone.shape and np.allclose(together, alone, 1e-3, 1e-5, equal_nan=True)
        return False

    def _run(self, x: Array) -> Array:
        shape = self.shape if len(x) == 1 else [len(x), *self.shape[1:]]
        with self._explained():
            results = self._session.run(None, {self._name: x.astype(self._dtype).reshape(shape)})
            return np.hstack([np.reshape(result, (len(x), -1)) for result in results]).astype(np.float64)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # onnxruntime's errors have no other common base
            cause = cause_of(error)
            raise InputError(f"{self._path}: onnxruntime refuses it ({cause}). Export it again.") from None


def _is_size(size: object) -> bool:
    return isinstance(size, int) and size > 0
