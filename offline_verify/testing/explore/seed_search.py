"""The per-seed search: which change to try next, what to aim at, and when to stop."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from lapproof.offline_verify.testing.explore.batch import GeneratedInput
from lapproof.offline_verify.testing.explore.constraints import WALKS, Gradient, Walk
from lapproof.offline_verify.testing.explore.models import NetworkInput, Prediction
from lapproof.offline_verify.testing.explore.options import ExploreOptions
from lapproof.offline_verify.testing.explore.oracle import Oracle
from lapproof.offline_verify.testing.explore.patches import UniversalPatch
from lapproof.offline_verify.testing.explore.seeds import Seed
from lapproof.vehicle.model.model import WAYPOINT_WIDTH_PX

PAST_THE_LIMIT = 0.2  # of the weight on the difference, once only the monitor is left to get past
# A flagged failure is given up unless, in PATIENCE steps, its monitor penalty falls to MIN_FALL of what it
# was, or to NEAR_SILENCE.
PATIENCE = 2
MIN_FALL = 0.7
NEAR_SILENCE = 0.3
MIN_CLASSIFIER_WEIGHT = 0.1  # as a fraction of its full weight
MIN_ROOM = 1.5  # limits, between the waypoint and the edge that it is pushed towards

Confirm = Callable[[NetworkInput], list[Prediction]]  # runs the deployed networks


class SeedSearch:
    """The search from one seed, which is driven from outside so that a batch can share each gradient pass.

    Call `observe` with the surrogates' readings of `item`, then `advance` with the gradient, until `done`.
    The constraints are tried in a random order, until one gives a silent failure, or any failure if silence
    is not sought. Each keeps its best. A patch seed tries them all, and gives the rectangle every step.
    """

    def __init__(
        self,
        seed: Seed,
        oracle: Oracle,
        options: ExploreOptions,
        confirm: Confirm,
        is_patch_seed: bool = False,
    ) -> None:
        self._oracle, self._options, self._confirm = oracle, options, confirm
        self._is_patch_seed = is_patch_seed
        self.seed = seed
        self.seed_readings = confirm(seed.item)
        self.item = seed.item  # the current candidate
        self.random = np.random.default_rng([options.seed, seed.number])
        self.done = not oracle.agree(self.seed_readings)
        self.steps = 0
        self.tried: list[str] = []  # constraints, of which the last is the current one
        self._gained = 0  # neurons that this constraint's failure is the first to cover
        order = self.random.permutation(len(options.constraints))
        self._untried = [options.constraints[index] for index in order]
        self._pushed_network = int(self.random.integers(len(self.seed_readings)))
        self._direction = 0.0 if self.done else self._choose_direction()
        self._wants_silence = self.seed_readings[0].alarms is not None and options.monitor_weight > 0
        self._walk: Walk | None = None
        self._seed_gradient: Gradient | None = None
        self._steps_left = 0  # for the current constraint
        self._failing = False  # whether the current candidate is a failure
        self._first_leads: dict[int, float] = {}  # of the seed's class, in each classifier
        self._monitor_penalties: list[float] = []  # since this constraint's first failure
        self.failures: dict[str, GeneratedInput] = {}  # by constraint
        self.harmless: GeneratedInput | None = None
        self.patch: UniversalPatch | None = None

    def try_patches(self, patches: Sequence[UniversalPatch]) -> None:
        """Try these before searching, which is not needed if one of them gives what is sought."""
        for patch in patches:
            if not self.done and patch.frame_shape == self.seed.item.shape:
                candidate = self._confirmed(patch.applied_to(self.seed.item), "rectangle")
                if self._is_sought(candidate):
                    self.failures = {candidate.constraint: candidate}
                    self.tried = [candidate.constraint]
                    self.patch = patch
                    self.done = True

    def make_patch(self) -> None:
        """Keep the rectangle as `patch`, if it gave what is sought."""
        failure = self.failures.get("rectangle")
        if failure and self._is_sought(failure):
            self.patch = UniversalPatch.cut(self.seed.number, self.seed.item, failure.item)

    def score_weights(self, network: int, scores: NDArray[np.float32]) -> NDArray[np.float32]:
        """What to multiply that network's scores by. One is pushed off its answer, and the rest back."""
        oracle, weights = self._oracle, np.zeros_like(scores)
        is_pushed = network == self._pushed_network
        factor = self._options.difference_weight if is_pushed else -1 / (len(self.seed_readings) - 1)
        if oracle.kind != "classifier":
            unit = oracle.limit / (WAYPOINT_WIDTH_PX if oracle.kind == "waypoint" else 1)
            weights[oracle.index] = self._direction / unit
        else:
            own = int(oracle.answer(self.seed_readings[0]))
            if len(scores) == 1:
                weights[0] = -1 if own else 1
            else:
                rival = np.where(np.arange(len(scores)) == own, -np.inf, scores).argmax()
                weights[own], weights[rival] = -1, 1
            # Networks that are alike would cancel out, so each counts as it nears the wrong side.
            lead = -float(weights @ scores)
            kept = lead / max(self._first_leads.setdefault(network, lead), 1e-30)
            factor *= min(max(1 + kept if is_pushed else 1 - kept, MIN_CLASSIFIER_WEIGHT), 1)
        eased = self._failing and not self._in_full
        return weights * np.float32(factor * (PAST_THE_LIMIT if eased else 1))

    @property
    def _failure(self) -> GeneratedInput | None:
        """The best failure of the current constraint."""
        return self.failures.get(self.tried[-1]) if self.tried else None

    @property
    def _satisfied(self) -> bool:
        return any(map(self._is_sought, self.failures.values()))

    def _is_sought(self, candidate: GeneratedInput) -> bool:
        return candidate.verdict.silent if self._wants_silence else candidate.verdict.failed

    @property
    def _goes_on(self) -> bool:
        """Whether another constraint is to be tried."""
        return bool(self._untried) and (self._is_patch_seed or not self._satisfied)

    @property
    def _in_full(self) -> bool:
        """Whether the current constraint gets every step, even after a failure."""
        return self._options.worst or (self._is_patch_seed and self.tried[-1:] == ["rectangle"])

    @property
    def keeps_item(self) -> bool:
        """Whether the current candidate may be saved."""
        kept = (self.seed, self.harmless, *self.failures.values())
        return any(self.item is holder.item for holder in kept if holder)

    @property
    def is_covering(self) -> bool:
        """Whether to aim at neurons. Dirt is too coarse for that: it gains none, and halves its failures."""
        return self.tried[-1:] != ["dirt"]

    @property
    def monitor_weight(self) -> float:
        """The weight on the monitor penalty. It is 0 until there is a failure, which it would prevent."""
        return self._options.monitor_weight if self._failure else 0.0

    def observe(self, readings: Sequence[Prediction], monitor_penalty: float, gained: int) -> None:
        """Judge the current candidate, which would cover `gained` new neurons, and keep it if it is best."""
        if not self.tried:
            return
        candidate = GeneratedInput(
            self.item, self.tried[-1], readings, self._oracle.judge(self.seed_readings, readings)
        )
        self._failing = candidate.verdict.failed
        if candidate.verdict.harmless and not np.array_equal(candidate.item, self.seed.item):
            self.harmless = candidate
        if self._is_better(candidate, gained):
            confirmed = self._confirmed(candidate.item, candidate.constraint)
            if self._is_better(confirmed, gained):
                self.failures[confirmed.constraint] = confirmed
                self._gained = gained
        if self._failure and not self._in_full:
            self._monitor_penalties.append(monitor_penalty)
            recent = self._monitor_penalties[-1 - PATIENCE :]
            if len(recent) > PATIENCE and min(recent[1:]) > max(MIN_FALL * recent[0], NEAR_SILENCE):
                self._steps_left = 0
            if self._is_sought(self._failure):
                self._steps_left = 0
        self.done = not self._steps_left and not self._goes_on

    def advance(self, gradient: Gradient) -> None:
        """Step to the next candidate, under the next constraint if the current one is spent."""
        if self.done:
            return
        gradient = np.nan_to_num(gradient, posinf=0, neginf=0)
        if self._seed_gradient is None:
            self._seed_gradient = gradient
        item = self._next(gradient) if self._steps_left else None
        while item is None and self._goes_on:
            self.tried.append(self._untried.pop())
            self._monitor_penalties.clear()
            self._walk = WALKS[self.tried[-1]](
                self.seed.item, self._seed_gradient, self._options, self.random
            )
            item = next(self._walk, None)
            self._steps_left = self._options.steps
        if item is None:
            self.done = True
        else:
            self.item = item
            self._steps_left -= 1
            self.steps += 1

    def confirmed_harmless(self) -> GeneratedInput | None:
        """The last harmless candidate, if it is harmless on the deployed networks too."""
        candidate = self.harmless and self._confirmed(self.harmless.item, self.harmless.constraint)
        return candidate if candidate and candidate.verdict.harmless else None

    def _next(self, gradient: Gradient) -> NetworkInput | None:
        try:
            return self._walk.send(gradient) if self._walk else None
        except StopIteration:
            return None

    def _confirmed(self, item: NetworkInput, constraint: str) -> GeneratedInput:
        """The item, as the deployed networks read it."""
        readings = self._confirm(item)
        return GeneratedInput(item, constraint, readings, self._oracle.judge(self.seed_readings, readings))

    def _is_better(self, candidate: GeneratedInput, gained: int) -> bool:
        """Whether it beats the current constraint's failure.

        Unless the worst is sought, one flagged failure is as good as another, and not worth confirming.
        """
        new, old = candidate.verdict, self._failure and self._failure.verdict
        if not (new.failed and old):
            return new.failed
        if self._wants_silence and new.silent != old.silent:
            return new.silent
        if self._options.worst:
            return new.moved > old.moved
        return self._in_full and (gained, new.moved) > (self._gained, old.moved)

    def _choose_direction(self) -> float:
        """The sign of the push: away from the other networks or else at random, but not off the picture."""
        answers = np.array([self._oracle.answer(reading) for reading in self.seed_readings])
        own = answers[self._pushed_network]
        direction = float(np.sign(own - answers.mean()) or self.random.choice([-1, 1]))
        room_px = WAYPOINT_WIDTH_PX * (1 - own if direction > 0 else own)
        needed_px = min(MIN_ROOM * self._oracle.limit, WAYPOINT_WIDTH_PX / 2)
        cramped = self._oracle.kind == "waypoint" and room_px < needed_px
        return -direction if cramped else direction
