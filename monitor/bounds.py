"""Everything that the monitor holds to be familiar."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lapproof.monitor.box import Activations, Box, freeze, hull
from lapproof.monitor.detectors.mahalanobis import MahalanobisDetector
from lapproof.monitor.detectors.patterns import Patterns


@dataclass(frozen=True, eq=False)
class Bounds:
    flatten: Box  # the proof's domain, or the hull of `clusters`
    early: Box | None  # each early neuron's range; the paper's preset has none
    envelope: MahalanobisDetector | None = (
        None  # if there is one, it judges the early tap in place of that box
    )
    clusters: tuple[Box, ...] = ()  # if there are any, their union is the domain
    buffer: Activations | None = None  # the room that the domain keeps around each frame taken in
    patterns: Patterns | None = None
    frozen_after_s: float | None = None  # a frame that has been repeated for this long is flagged

    def __post_init__(self) -> None:
        if self.buffer is not None:
            freeze(self, np.float32, "buffer")
            if not (self.buffer.shape == self.flatten.lower.shape and (self.buffer > 0).all()):
                raise ValueError("the buffer needs a positive number for each Flatten neuron")
        if self.envelope and not (self.early and self.early.size == self.envelope.size):
            raise ValueError("the envelope does not fit the early box")
        if not self.flatten.holds(np.array([[box.lower, box.upper] for box in self.domain])).all():
            raise ValueError("the Flatten box must hold every cluster")

    @property
    def domain(self) -> tuple[Box, ...]:
        """The boxes whose union a proof has to cover. `flatten` holds them all."""
        return self.clusters or (self.flatten,)

    def with_domain(self, boxes: list[Box]) -> Bounds:
        return replace(self, flatten=hull(boxes), clusters=tuple(boxes) if len(boxes) > 1 else ())

    def arrays(self) -> dict[str, NDArray[Any]]:
        """The stored form, with names such as "flatten.lower". What is absent has no arrays."""
        values: dict[str, Mapping[str, Any]] = {
            name: {part: getattr(value, part) for part in value.__dataclass_fields__}
            for name in ("flatten", "early", "envelope", "patterns")
            if (value := getattr(self, name))
        }
        if self.clusters:
            values["clusters"] = {
                side: [getattr(box, side) for box in self.clusters] for side in ("lower", "upper")
            }
        values["limits"] = {"buffer": self.buffer, "frozen_after_s": self.frozen_after_s}
        return {
            f"{name}.{part}": np.asarray(array)
            for name, parts in values.items()
            for part, array in parts.items()
            if array is not None
        }

    @classmethod
    def from_arrays(cls, values: Mapping[str, Mapping[str, Any]]) -> Bounds:
        """The inverse of `arrays`, from `values[name][part]`."""
        clusters, limits = values.get("clusters"), values.get("limits", {})
        return cls(
            flatten=Box(**values["flatten"]),
            early=Box(**values["early"]) if "early" in values else None,
            envelope=MahalanobisDetector(**values["envelope"]) if "envelope" in values else None,
            clusters=tuple(map(Box, clusters["lower"], clusters["upper"])) if clusters else (),
            buffer=limits.get("buffer"),
            patterns=Patterns(**values["patterns"]) if "patterns" in values else None,
            frozen_after_s=float(limits["frozen_after_s"]) if "frozen_after_s" in limits else None,
        )
