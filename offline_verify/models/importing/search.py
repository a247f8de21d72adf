"""The search for other flags with which a network follows the labels better.

It climbs: from some flags it tries each likely change and takes the best, until none helps. So the flags that
it ends on are ones that it would not refuse.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lapproof.errors import InputError
from lapproof.offline_verify.models.importing.agreement import (
    MIN_LABELS,
    WEAK_CORRELATION,
    correlation,
    fitted_range,
)
from lapproof.offline_verify.models.importing.network import CutNetwork
from lapproof.offline_verify.models.importing.options import ImportOptions
from lapproof.offline_verify.models.importing.original import Original
from lapproof.offline_verify.models.importing.readout import Readout, choose_readout
from lapproof.offline_verify.models.importing.steps import Blank, Blur, Crop, Margins
from lapproof.progress import Progress
from lapproof.vehicle.model.model import WAYPOINT_WIDTH_PX
from lapproof.vehicle.model.preprocessing import Preprocessing
from lapproof.vehicle.recordings import Frame

Changes = dict[str, Any]  # to the fields of `ImportOptions`

MAX_OUTPUTS = 16  # values; a larger output is a map or a set of features
ROUNDS = ((32, 6), (96, 2))  # successive halving: on so many frames, so many candidates stay
STEP_GAIN = 0.1  # in merit, for a change to be taken
CLEAR_GAIN = 0.2  # in Fisher's z, for other flags to be clearly better; more with few frames
CLEAR_CORRELATION = 0.5  # that they must reach
HIGH_CORRELATION = 0.8  # or this, if they change the input or the output, and leave the error large
CERTAIN_CORRELATION = 0.95  # or this, if they change both
DOUBTFUL_STRENGTH = 0.6  # of a gain that is worth a warning
PERFECT_CORRELATION = 0.98  # beyond which a gain is none
_COST_OF_A_FLAG = 0.03  # in merit, so that of equally good flags the fewest are named
_TOPS = (1 / 4, 3 / 8, 1 / 2)  # of the height. DonkeyCar's template has the second, DeepPiCar the third
_BONNET = 25 / 160  # of the height, in Udacity's simulator
_NONE = (0, 0, 0, 0)


@dataclass(frozen=True)
class Fit:
    """How well v follows the labels of some frames."""

    correlation: float
    mae_px: float | None  # None if the labels are of another kind than v
    constant_mae_px: float

    @property
    def z(self) -> float:
        """Fisher's z of the correlation, whose noise is the same whatever its value."""
        return math.atanh(max(-PERFECT_CORRELATION, min(self.correlation, PERFECT_CORRELATION)))

    @property
    def saved(self) -> float:
        """The share of a constant's error that v saves, if any."""
        return 0.0 if self.mae_px is None else max(0.0, 1 - self.mae_px / max(self.constant_mae_px, 1e-9))

    @property
    def merit(self) -> float:
        return self.z + self.saved


@dataclass(frozen=True)
class Advice:
    """Other flags that fit the labels better."""

    flags: str  # to add to those that were given
    fit: Fit
    present: Fit
    frames: int
    changes_input: bool

    @property
    def strength(self) -> float:
        """The gain, as a share of one that chance and the number of flags that were tried cannot explain.

        A smaller error alone counts only if it comes from the scaling, and a constant did as well before.
        """
        fit, present = self.fit, self.present
        rescaled = present.saved < STEP_GAIN and any(
            flag in self.flags for flag in ("--input-range", "--std", "--output-range")
        )
        gain = fit.merit - present.merit if rescaled else fit.z - present.z
        return gain / max(CLEAR_GAIN, 3 / math.sqrt(self.frames))

    @property
    def clear(self) -> bool:
        """Whether the gain is beyond doubt, and the network then drives.

        Among so many flags, some make even a network from another track correlate with the labels.
        """
        fit, present = self.fit, self.present
        drives = fit.mae_px is not None and fit.mae_px < min(
            0.85 * (present.mae_px or 0), 1.1 * fit.constant_mae_px
        )
        changed = self.changes_input + ("--output-index" in self.flags)  # of the input and the output
        needed = HIGH_CORRELATION if changed and not drives else CLEAR_CORRELATION
        if changed == 2:
            needed = CERTAIN_CORRELATION
        return self.strength >= 1 and fit.correlation >= needed

    def __str__(self) -> str:
        text = (
            f"With {self.flags}, the correlation with the labels of {self.frames} frames would be "
            f"{self.fit.correlation:.2f} in place of {self.present.correlation:.2f}"
        )
        if self.fit.mae_px is None or self.present.mae_px is None or self.fit.mae_px >= self.present.mae_px:
            return text
        return f"{text}, and the error {self.fit.mae_px:.1f} px in place of {self.present.mae_px:.1f}"


class FlagSearch:
    """A network and a sample of frames. `same_kind` says whether v and their labels mean the same."""

    def __init__(
        self, network: CutNetwork, frames: Sequence[Frame], same_kind: bool, progress: Progress
    ) -> None:
        labelled = [frame for frame in frames if frame.label is not None and not frame.troubled]
        self._frames = [labelled[at] for at in np.random.default_rng(0).permutation(len(labelled))]
        self._labels = np.array([frame.label for frame in self._frames], np.float64)
        self._network, self._same_kind, self._progress = network, same_kind, progress
        self._sizes = network.trace.output_sizes(network.original.outputs)
        self._outputs: dict[object, list[NDArray[np.float64]]] = {}  # for each way to feed it, by frame

    def advice(self) -> Advice | None:
        """The best options that the climb finds, if they fit better than the network's own."""
        if len(self._frames) < MIN_LABELS or not np.ptp(self._labels):
            return None
        given = self._network.options
        best = self._climb(given)
        # Where reading the output in another way is the cure, a doubtful change of input is not named too.
        reread = replace(given, output_index=best.output_index, output_sign=best.output_sign)
        if (
            reread not in (given, best)
            and self._advice(given, reread).clear
            and not self._advice(reread, self._climb(reread)).clear
        ):
            best = reread
        advice = self._advice(given, best)
        worth_naming = advice.strength >= DOUBTFUL_STRENGTH and advice.fit.correlation >= WEAK_CORRELATION
        return advice if worth_naming else None

    def prefers(self, options: ImportOptions) -> bool:
        """Whether these options fit the labels better than the network's own."""
        enough = len(self._frames) >= MIN_LABELS
        return enough and self.fit(options).merit >= self.fit(self._network.options).merit + STEP_GAIN

    def fit(self, options: ImportOptions, count: int | None = None) -> Fit:
        """The fit on the first `count` frames of the sample, or on all."""
        return self._fit(self._run(options, count), self._readout(options))

    def _climb(self, options: ImportOptions) -> ImportOptions:
        while (better := self._best_change(options) or self._with_fitted_range(options)) is not None:
            options = better
        return options

    def _advice(self, given: ImportOptions, best: ImportOptions) -> Advice:
        changes_input = _feeding(self._network.fed(best)) != _feeding(self._network.fed(given))
        return Advice(_flags(given, best), self.fit(best), self.fit(given), len(self._frames), changes_input)

    def _best_change(self, options: ImportOptions) -> ImportOptions | None:
        present = self.fit(options)
        if (
            present.correlation >= PERFECT_CORRELATION
            and (present.mae_px or 0) <= present.constant_mae_px / 2
        ):
            return None
        readings = [
            (changes, self._readout(replace(options, **changes))) for changes in self._readings(options)
        ]

        def best_reading(changes: Changes, count: int | None) -> tuple[float, Changes]:
            outputs = self._run(replace(options, **changes), count)
            merits = [
                self._fit(outputs, readout).merit - _COST_OF_A_FLAG * len(changes | more)
                for more, readout in readings
            ]
            return max(merits), changes | readings[int(np.argmax(merits))][0]

        inputs = list(self._inputs(options, together=present.correlation < CLEAR_CORRELATION))
        for count, kept in ROUNDS:
            merits: list[float] = []
            for changes in inputs:
                self._progress("Trying other flags", len(merits), len(inputs))
                merits.append(best_reading(changes, count)[0])
            inputs = [inputs[at] for at in np.argsort(np.negative(merits), kind="stable")[:kept]]
        merit, changes = max(
            (best_reading(changes, None) for changes in [{}, *inputs]), key=lambda pair: pair[0]
        )
        return replace(options, **changes) if merit >= present.merit + STEP_GAIN else None

    def _with_fitted_range(self, options: ImportOptions) -> ImportOptions | None:
        """The options with another output range, if v follows the labels but in other units, as degrees."""
        fit, readout = self.fit(options), self._readout(options)
        if (
            readout.index is None
            or fit.correlation < HIGH_CORRELATION
            or (fit.mae_px or 0) < 2 * fit.constant_mae_px
        ):
            return None
        fed, given = self._network.fed(options).preprocessing, self._network.original.preprocessing
        if (fed.mean, fed.std) != (given.mean, given.std):  # the range would only undo that scaling
            return None
        v = self._v(self._run(options, None), readout)
        other = replace(options, output_range=fitted_range(readout, v, self._labels))
        return other if self.fit(other).merit >= fit.merit + STEP_GAIN else None

    def _readings(self, options: ImportOptions) -> Iterator[Changes]:
        """No change, the other sign, and each other value of a small output with either sign."""
        yield from ({}, {"output_sign": -options.output_sign})
        if self._readout(options).index is not None:
            sizes = [size for name, size in self._sizes.items() if options.output_name in (None, name)]
            small = np.flatnonzero(np.repeat(np.less_equal(sizes, MAX_OUTPUTS), sizes)).tolist()
            for index, sign in product(small, (1, -1)):
                if index not in (options.output_index or 0, options.throttle_index):
                    yield {"output_index": index, "output_sign": sign}

    def _inputs(self, options: ImportOptions, together: bool) -> Iterator[Changes]:
        """Each likely change to the input. With `together`, other colours go with each of the others."""
        fed = self._network.fed(options)
        orders = ("rgb", "bgr", "yuv") if fed.channels == 3 else ()
        colours = [{"colour_order": order} for order in orders if order != fed.preprocessing.channel_order]
        others = [] if fed.dtype == np.uint8 else _scalings(options)
        if self._network.file.format != "PyTorch":  # JetRacer's and JetBot's notebooks take the whole frame
            others += self._windows(options, fed)
            others.append({"blur": 0 if any(isinstance(step, Blur) for step in fed.steps) else 3})
        pairs = [colour | other for colour, other in product(colours, others)] if together else []
        seen = {_feeding(fed)}
        for changes in (*colours, *[{"colour_order": "grey"}] * bool(orders), *others, *pairs):
            try:
                feeding = _feeding(self._network.fed(replace(options, **changes)))
            except InputError:  # it leaves nothing of the frame
                continue
            if feeding not in seen:
                seen.add(feeding)
                yield changes

    def _windows(self, options: ImportOptions, fed: Original) -> list[Changes]:
        """No margins, the usual ones, and the present ones a little changed: each cut off, and blanked."""
        width, height = self._network.recorded
        tops = [round(share * height) for share in _TOPS] + [
            height - round(fed.size[1] * width / fed.size[0])
        ]
        margins: list[Margins] = [_NONE, *((top, 0, 0, 0) for top in tops)]
        margins.append((round(3 / 8 * height), round(_BONNET * height), 0, 0))
        down, across = height / fed.preprocessing.height, width / fed.preprocessing.width
        nudge = max(1, round(height / 16))
        for step in (step for step in fed.steps if isinstance(step, Blank | Crop)):
            top, bottom, left, right = map(
                round, np.multiply(step.margins, (down, down, across, across)).tolist()
            )
            for up, under in ((0, 0), (nudge, 0), (-nudge, 0), (0, nudge), (0, -nudge)):
                margins.append((top + up, bottom + under, left, right))
        return [
            {kind: each} | ({other: _NONE} if getattr(options, other) else {})
            for each in margins
            for kind, other in (("crop", "blank"), ("blank", "crop"))
            if min(each) >= 0
        ]

    def _readout(self, options: ImportOptions) -> Readout:
        network, own = self._network, self._network.readout
        given = network.options
        if (options.output_index or 0, options.output_range) != (given.output_index or 0, given.output_range):
            return choose_readout(network.trace, network.original.outputs, options)
        same = options.output_sign == given.output_sign
        return own if same else replace(own, left=own.right, right=own.left)

    def _run(self, options: ImportOptions, count: int | None) -> NDArray[np.float64]:
        """All the outputs, a row for each frame."""
        fed = self._network.fed(options)
        rows = self._outputs.setdefault(_feeding(fed), [])
        rows += [fed(frame.image, list(self._sizes)) for frame in self._frames[len(rows) : count]]
        return np.array(rows[:count])

    def _v(self, outputs: NDArray[np.float64], readout: Readout) -> NDArray[np.float64]:
        ends = dict(zip(self._sizes, np.cumsum(list(self._sizes.values())), strict=True))
        v = readout.of(outputs[:, ends[readout.name] - self._sizes[readout.name] : ends[readout.name]])
        return v if np.isfinite(v).all() else np.zeros(len(v))

    def _fit(self, outputs: NDArray[np.float64], readout: Readout) -> Fit:
        v, labels = self._v(outputs, readout), self._labels[: len(outputs)]
        error, constant = (
            WAYPOINT_WIDTH_PX * float(np.abs(guess - labels).mean())
            for guess in (np.clip(v, 0, 1), np.median(labels))
        )
        return Fit(correlation(v, labels) or 0.0, error if self._same_kind else None, constant)


def _feeding(fed: Original) -> object:
    return fed.preprocessing, fed.steps


def _scalings(options: ImportOptions) -> list[Changes]:
    """The usual ones, each in flags that can stand beside those that were given."""
    imagenet = {"mean": Preprocessing.mean, "std": Preprocessing.std}
    if options.mean or options.std:
        return [
            imagenet,
            *({"mean": (m,) * 3, "std": (s,) * 3} for m, s in ((0, 1), (0, 0.00392157), (0.5, 0.5))),
        ]
    ranges: list[Changes] = [{"input_range": ends} for ends in ((0, 1), (0, 255), (-1, 1))]
    return ranges if options.input_range else [*ranges, imagenet]


def _flags(given: ImportOptions, options: ImportOptions) -> str:
    """The flags that turn the one into the other when they come after its own."""
    changed = {
        part.name for part in fields(given) if getattr(given, part.name) != getattr(options, part.name)
    }
    if "output_index" in changed:
        changed.add("output_sign")
    words = []
    for name in (part.name for part in fields(given) if part.name in changed):
        value = getattr(options, name)
        values = value if isinstance(value, tuple) else [value]
        words += [
            f"--{name.replace('_', '-')}",
            *(
                each if isinstance(each, str) else np.format_float_positional(float(each), trim="-")
                for each in values
            ),
        ]
    return " ".join(words)
