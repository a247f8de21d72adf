"""Gradient ascent on a batch of seeds. The objective is difference + coverage - the monitor's notice."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor

from lapproof.errors import InputError
from lapproof.offline_verify.spec.formats.reading import reading
from lapproof.offline_verify.testing.explore.batch import Batch, Outcome
from lapproof.offline_verify.testing.explore.models import Deployed, Item, ModelUnderTest, Reading
from lapproof.offline_verify.testing.explore.neurons import CoverageTracker, Covered, Levels, covered_by
from lapproof.offline_verify.testing.explore.oracle import Oracle
from lapproof.offline_verify.testing.explore.seed_search import SeedSearch
from lapproof.offline_verify.testing.explore.settings import Search
from lapproof.offline_verify.testing.explore.surrogate import Response, Surrogate

ROUNDING = 1e-3  # by which a twin's outputs and scaled neurons may differ from onnxruntime's
HALF_ROUNDING = 0.02  # for a network in float16
TARGETS = 4  # neurons that a seed tries to switch on
NEAREST = 8  # they are drawn from this many of those not covered, the nearest to the threshold

# By the id of each item that may be saved: the item, so that its id stays its own, and its twins' neurons.
_Seen = dict[int, tuple[Item, Levels]]


class Ascent:
    def __init__(
        self, subjects: Sequence[ModelUnderTest], oracle: Oracle, search: Search, sample: Item
    ) -> None:
        torch.set_num_threads(1)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
        self._oracle, self._search = oracle, search
        self._deployed, self._meters = (
            [Deployed(each) for each in subjects],
            [CoverageTracker(each) for each in subjects],
        )
        self._rounding = HALF_ROUNDING if any(map(_has_halves, subjects)) else ROUNDING
        self._twins: list[Surrogate] = []
        for subject, deployed, meter in zip(subjects, self._deployed, self._meters, strict=True):
            with reading(subject.path):
                self._twins.append(self._checked_twin(subject, deployed, meter, sample))

    def __call__(self, batch: Batch, deadline: float) -> list[Outcome]:
        seen, given = _Seen(), (self._oracle, self._search, self._confirm)
        scouts = [SeedSearch(seed, *given, scout=True) for seed in batch.seeds[: batch.scout]]
        self._climb(scouts, batch, deadline, seen)
        if not all(scout.done for scout in scouts):
            return []  # without its sticker, the rest would end otherwise than in a longer run
        for scout in scouts:
            scout.make_sticker()
        stickers = [*(scout.sticker for scout in scouts if scout.sticker), *batch.stickers]
        rest = [SeedSearch(seed, *given) for seed in batch.seeds[batch.scout :]]
        for each in rest:
            each.try_on(stickers)
        self._climb([each for each in rest if not each.sticker], batch, deadline, seen)
        return [self._outcome(each, batch, seen) for each in (*scouts, *rest) if each.done]

    def _climb(self, active: Sequence[SeedSearch], batch: Batch, deadline: float, seen: _Seen) -> None:
        targets = dict[SeedSearch, Levels]()
        while active and (not targets or time.monotonic() < deadline):
            items = [each.item for each in active]
            leaves = [self._tensor(item).requires_grad_() for item in items]
            responses = [twin(items, leaves) for twin in self._twins]
            levels = torch.cat([each.levels for each in responses], dim=1)
            rows = dict(zip(active, levels.detach().cpu().numpy(), strict=True))
            if not targets:
                covered = batch.by_any | (np.max(list(rows.values()), axis=0) > self._search.threshold)
                targets = {each: self._targets(row, covered, each.random) for each, row in rows.items()}
            for row, each in enumerate(active):
                gained = (rows[each] > self._search.threshold) & ~covered & (self._search.coverage_weight > 0)
                self._show(each, responses, row, int(gained.sum()))
                if each.keeps_item:
                    seen[id(each.item)] = each.item, rows[each]
            if not all(each.done for each in active):
                wanted = np.array([targets[each] * each.is_covering for each in active])
                gradients = torch.autograd.grad(self._objective(active, responses, levels, wanted), leaves)
                for each, gradient in zip(active, gradients, strict=True):
                    each.advance(gradient.cpu().numpy())
            active = [each for each in active if not each.done]

    def _show(self, pursuit: SeedSearch, responses: Sequence[Response], row: int, gained: int) -> None:
        readings = [twin.reading(each, row) for twin, each in zip(self._twins, responses, strict=True)]
        pursuit.observe(readings, min(each.strangeness[row].item() for each in responses), gained)

    def _objective(
        self, active: Sequence[SeedSearch], responses: Sequence[Response], levels: Tensor, wanted: Levels
    ) -> Tensor:
        """Summed over the batch, in which no seed affects another."""
        wariness = self._tensor(np.array([each.monitor_weight for each in active]))
        terms = [-(wariness * each.strangeness).sum() for each in responses]
        for network, response in enumerate(responses):
            rows = zip(active, response.scores.detach().cpu().numpy(), strict=True)
            weights = [0 * row if each.done else each.weights(network, row) for each, row in rows]
            terms.append((response.scores * self._tensor(np.array(weights))).sum())
        if wanted.any():
            well_on = 1.1 * self._search.threshold + self._rounding  # such a neuron has nothing more to give
            terms.append((levels.clamp(max=well_on) * self._tensor(wanted)).sum())
        return torch.stack(terms).sum()

    def _targets(self, levels: Levels, covered: Covered, random: np.random.Generator) -> Levels:
        """A weight for each neuron. A small change cannot reach most, so it aims at those nearly on."""
        order = np.argsort(-levels, kind="stable")
        chosen = random.permutation(order[~covered[order]][:NEAREST])[:TARGETS]
        weights = np.zeros_like(levels)
        weights[chosen] = self._search.coverage_weight / max(self._search.threshold, 0.05)
        return weights

    def _outcome(self, pursuit: SeedSearch, batch: Batch, seen: _Seen) -> Outcome:
        def covered(items: Sequence[Item], known: Covered) -> Covered:
            """onnxruntime decides. The twins only say which items cannot hold anything new."""
            floor = self._search.threshold - self._rounding
            new = [x for x in items if id(x) not in seen or not (seen[id(x)][1] <= floor)[~known].all()]
            return covered_by(self._meters, new, self._search.threshold)

        seed, failures, harmless = pursuit.seed, list(pursuit.failures.values()), pursuit.confirmed_harmless()
        by_seed = covered([seed.item], batch.by_seeds)
        by_any = by_seed | covered(
            [each.item for each in (*failures, harmless) if each], batch.by_any | by_seed
        )
        return Outcome(
            seed.number,
            pursuit.before,
            tuple(pursuit.tried),
            pursuit.steps,
            failures,
            harmless,
            by_seed,
            by_any,
            pursuit.sticker,
        )

    def _confirm(self, item: Item) -> list[Reading]:
        return [each(item) for each in self._deployed]

    def _checked_twin(
        self, subject: ModelUnderTest, deployed: Deployed, meter: CoverageTracker, sample: Item
    ) -> Surrogate:
        twin, leaf = Surrogate(subject, meter.layers, self.device), self._tensor(sample).requires_grad_()
        try:
            response = twin([sample], [leaf])
            torch.autograd.grad(response.scores.sum(), leaf)
        except (RuntimeError, IndexError, KeyError, TypeError, ValueError, AttributeError) as error:
            cause = " ".join(str(error).split())[:200]
            raise InputError(
                f"cannot be differentiated in torch ({cause}). Export it again, simplified"
            ) from None
        pairs = (response.outputs, deployed(sample).outputs), (response.levels, meter.levels(sample))
        for ours, theirs in pairs:
            scale = max(1.0, float(np.nan_to_num(np.abs(theirs)).max()))
            difference = np.abs(ours[0].detach().cpu().numpy() - theirs)[np.isfinite(theirs)] / scale
            if not (difference <= self._rounding).all():
                raise InputError(
                    f"gives other numbers in torch than in onnxruntime (by {difference.max():.2g}), so its "
                    "gradients cannot be trusted. Export it in float32"
                )
        return twin

    def _tensor(self, values: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(values.astype(np.float32)).to(self.device)


def _has_halves(subject: ModelUnderTest) -> bool:
    graphs = (onnx.load_from_string(stage.content).graph for stage in subject.stages)
    return any(each.data_type == onnx.TensorProto.FLOAT16 for graph in graphs for each in graph.initializer)
