"""The search from one seed: which change to try next, what to aim at, and when to stop."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from lapproof.offline_verify.testing.explore.batch import Generated
from lapproof.offline_verify.testing.explore.constraints import WALKS, Gradient, Walk
from lapproof.offline_verify.testing.explore.models import Item, Reading
from lapproof.offline_verify.testing.explore.oracle import Judgement, Oracle
from lapproof.offline_verify.testing.explore.patches import UniversalPatch
from lapproof.offline_verify.testing.explore.seeds import Seed
from lapproof.offline_verify.testing.explore.settings import Search
from lapproof.vehicle.model.model import WAYPOINT_WIDTH_PX

PAST_THE_LIMIT = 0.2  # of the weight on the difference, once only the monitor is left to get past
PATIENCE = 2  # steps in which a flagged failure's strangeness must fall to this share, unless it is small
MIN_FALL = 0.7
NEAR_SILENCE = 0.3
MIN_SHARE = 0.1  # of a classifier's weight
MIN_ROOM = 1.5  # limits, between the waypoint and the edge that it is pushed towards

Confirm = Callable[[Item], list[Reading]]


class SeedSearch:
    """Call `observe` with the twins' readings of `item`, then `advance` with the gradient, until `done`.

    The constraints are tried in a random order, until one gives a silent failure, or any failure if
    silence is not sought. Each keeps its best. A scout tries them all, and gives the rectangle every step.
    """

    def __init__(
        self, seed: Seed, oracle: Oracle, search: Search, confirm: Confirm, scout: bool = False
    ) -> None:
        self.seed, self.item, self.before = seed, seed.item, confirm(seed.item)
        self.random = np.random.default_rng([search.seed, seed.number])
        self.done, self.steps, self.tried = not oracle.agree(self.before), 0, list[str]()
        self._oracle, self._search, self._confirm, self._scout = oracle, search, confirm, scout
        self._gained = 0  # neurons that this constraint's failure is the first to cover
        self._waiting = [search.constraints[k] for k in self.random.permutation(len(search.constraints))]
        self._target = int(self.random.integers(len(self.before)))
        self._direction = 0.0 if self.done else self._choose_direction()
        self._wants_silence = self.before[0].alarms is not None and search.monitor_weight > 0
        self._walk: Walk | None = None
        self._at_seed: Gradient | None = None
        self._left, self._failing = 0, False
        self._first_leads: dict[int, float] = {}  # of the seed's class, in each classifier
        self._strangeness: list[float] = []  # since this constraint's first failure
        self.failures: dict[str, Generated] = {}  # by constraint
        self.harmless: Generated | None = None
        self.sticker: UniversalPatch | None = None

    def try_on(self, stickers: Sequence[UniversalPatch]) -> None:
        """Before the search, which is not needed if one of them gives what is sought."""
        for sticker in stickers:
            if not self.done and sticker.frame_shape == self.seed.item.shape:
                made = self._confirmed(
                    Generated(sticker.stuck_on(self.seed.item), "rectangle", (), Judgement())
                )
                if self._is_sought(made):
                    self.failures, self.tried = {made.constraint: made}, [made.constraint]
                    self.done, self.sticker = True, sticker

    def make_sticker(self) -> None:
        if (made := self.failures.get("rectangle")) and self._is_sought(made):
            self.sticker = UniversalPatch.cut(self.seed.number, self.seed.item, made.item)

    def weights(self, network: int, scores: NDArray[np.float32]) -> NDArray[np.float32]:
        """What to multiply that network's scores by. One is pushed off its answer, and the rest back."""
        oracle, weights, is_target = self._oracle, np.zeros_like(scores), network == self._target
        share = self._search.difference_weight if is_target else -1 / (len(self.before) - 1)
        if oracle.kind != "classifier":
            unit = oracle.limit / (WAYPOINT_WIDTH_PX if oracle.kind == "waypoint" else 1)
            weights[oracle.index] = self._direction / unit
        else:
            own = int(oracle.answer(self.before[0]))
            if len(scores) == 1:
                weights[0] = -1 if own else 1
            else:
                rival = np.where(np.arange(len(scores)) == own, -np.inf, scores).argmax()
                weights[own], weights[rival] = -1, 1
            # Networks that are alike would cancel out, so each counts as it nears the wrong side.
            lead = -float(weights @ scores)
            kept = lead / max(self._first_leads.setdefault(network, lead), 1e-30)
            share *= min(max(1 + kept if is_target else 1 - kept, MIN_SHARE), 1)
        eased = self._failing and not self._in_full
        return weights * np.float32(share * (PAST_THE_LIMIT if eased else 1))

    @property
    def _failure(self) -> Generated | None:
        return self.failures.get(self.tried[-1]) if self.tried else None

    @property
    def _satisfied(self) -> bool:
        return any(map(self._is_sought, self.failures.values()))

    def _is_sought(self, made: Generated) -> bool:
        return made.judgement.silent if self._wants_silence else made.judgement.failed

    @property
    def _goes_on(self) -> bool:
        """To another constraint."""
        return bool(self._waiting) and (self._scout or not self._satisfied)

    @property
    def _in_full(self) -> bool:
        return self._search.worst or (self._scout and self.tried[-1:] == ["rectangle"])

    @property
    def keeps_item(self) -> bool:
        return any(
            self.item is each.item for each in (self.seed, self.harmless, *self.failures.values()) if each
        )

    @property
    def is_covering(self) -> bool:
        """Specks are too coarse to aim at single neurons: it gains none, and halves their failures."""
        return self.tried[-1:] != ["dirt"]

    @property
    def monitor_weight(self) -> float:
        """The monitor counts once there is a failure to hide from it. Before, it would only prevent one."""
        return self._search.monitor_weight if self._failure else 0.0

    def observe(self, readings: Sequence[Reading], strangeness: float, gained: int) -> None:
        if not self.tried:
            return
        made = Generated(self.item, self.tried[-1], readings, self._oracle.judge(self.before, readings))
        self._failing = made.judgement.failed
        if made.judgement.harmless and not np.array_equal(made.item, self.seed.item):
            self.harmless = made
        if self._is_better(made, gained) and self._is_better(made := self._confirmed(made), gained):
            self.failures[made.constraint], self._gained = made, gained
        if self._failure and not self._in_full:
            self._strangeness.append(strangeness)
            earlier = self._strangeness[-1 - PATIENCE :]
            if len(earlier) > PATIENCE and min(earlier[1:]) > max(MIN_FALL * earlier[0], NEAR_SILENCE):
                self._left = 0
            if self._is_sought(self._failure):
                self._left = 0
        self.done = not self._left and not self._goes_on

    def advance(self, gradient: Gradient) -> None:
        if self.done:
            return
        gradient = np.nan_to_num(gradient, posinf=0, neginf=0)
        self._at_seed = gradient if self._at_seed is None else self._at_seed
        item = self._next(gradient) if self._left else None
        while item is None and self._goes_on:
            self.tried.append(self._waiting.pop())
            self._strangeness.clear()
            self._walk = WALKS[self.tried[-1]](self.seed.item, self._at_seed, self._search, self.random)
            item, self._left = next(self._walk, None), self._search.steps
        if item is None:
            self.done = True
        else:
            self.item, self._left, self.steps = item, self._left - 1, self.steps + 1

    def confirmed_harmless(self) -> Generated | None:
        made = self.harmless and self._confirmed(self.harmless)
        return made if made and made.judgement.harmless else None

    def _next(self, gradient: Gradient) -> Item | None:
        try:
            return self._walk.send(gradient) if self._walk else None
        except StopIteration:
            return None

    def _confirmed(self, made: Generated) -> Generated:
        readings = self._confirm(made.item)
        return Generated(made.item, made.constraint, readings, self._oracle.judge(self.before, readings))

    def _is_better(self, made: Generated, gained: int) -> bool:
        """Unless the worst is sought, one flagged failure is as good as another, and not worth confirming."""
        new, old = made.judgement, self._failure and self._failure.judgement
        if not (new.failed and old):
            return new.failed
        if self._wants_silence and new.silent != old.silent:
            return new.silent
        if self._search.worst:
            return new.moved > old.moved
        return self._in_full and (gained, new.moved) > (self._gained, old.moved)

    def _choose_direction(self) -> float:
        """Away from the other networks, or at random; but not off the edge of the picture."""
        answers = np.array([self._oracle.answer(each) for each in self.before])
        own = answers[self._target]
        direction = float(np.sign(own - answers.mean()) or self.random.choice([-1, 1]))
        room_px = WAYPOINT_WIDTH_PX * (1 - own if direction > 0 else own)
        cramped = self._oracle.kind == "waypoint" and room_px < min(
            MIN_ROOM * self._oracle.limit, WAYPOINT_WIDTH_PX / 2
        )
        return -direction if cramped else direction
