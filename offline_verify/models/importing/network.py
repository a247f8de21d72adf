"""A user's file, cut into the backbone and the head that the car runs."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from lapproof.errors import InputError
from lapproof.offline_verify.models.importing import checkpoint
from lapproof.offline_verify.models.importing.cutting import cut_backbone, cut_head
from lapproof.offline_verify.models.importing.filters import NARROW_BELOW
from lapproof.offline_verify.models.importing.layers import find_early, find_flatten, shown
from lapproof.offline_verify.models.importing.opsets import lower_opset
from lapproof.offline_verify.models.importing.options import ImportOptions
from lapproof.offline_verify.models.importing.original import Original, load_onnx
from lapproof.offline_verify.models.importing.readout import (
    UNBOUNDED,
    Readout,
    built_in_range,
    choose_readout,
)
from lapproof.offline_verify.models.importing.trace import PREFIX, trace
from lapproof.offline_verify.models.onnx_graph import opset_of
from lapproof.offline_verify.models.training.head import Dense
from lapproof.offline_verify.spec.formats.onnx_reader import read_onnx
from lapproof.offline_verify.spec.formats.reading import reading
from lapproof.serialise import INLINE
from lapproof.vehicle.inference.networks import warm_up_frames
from lapproof.vehicle.model.preprocessing import Preprocessing


@dataclass(frozen=True)
class InputFormat:
    """The form in which the user's network takes a frame."""

    preprocessing: Preprocessing = field(metadata=INLINE)
    layout: Literal["NCHW", "NHWC"]
    grey: bool
    type: str  # numpy's name for it


@dataclass(frozen=True)
class NetworkSummary:
    """How the user's network was read and cut, as the model's history stores it."""

    input: InputFormat
    output: Readout  # the one that steers
    outputs: dict[str, int]  # the size of each
    opset: int
    backbone_opset: int
    flatten_layer: str
    early_filters: bool  # whether the fixed filters were added
    early_layers: list[str]


class CutNetwork:
    """A user's network, the layers and the output that were found in it, and its two halves as ONNX."""

    def __init__(self, path: Path, options: ImportOptions) -> None:
        self.path = path
        self.convention = options.convention_for(path)
        model = checkpoint.load_checkpoint(path) if checkpoint.is_checkpoint(path) else load_onnx(path)
        with reading(path):
            self.original = Original(model, self.convention.preprocessing)
            self.trace = trace(self.original)
            self.readout = choose_readout(self.trace, self.original.outputs, options)
            self.flatten = find_flatten(self.trace, PREFIX + self.readout.name, options.layer)
            self.early = find_early(self.trace, self.flatten, options.early_layers)
        channels = sum(layer.size(self.trace) for layer in self.early)
        self.filters = options.early_layers is None and channels < NARROW_BELOW
        self.backbone, self.backbone_opset = lower_opset(
            cut_backbone(self.original, self.trace, self.flatten, self.early, self.filters),
            [{"frame": frame[None]} for frame in warm_up_frames(self.original.preprocessing)],
        )
        self._output_range = self._built_in_range()
        if options.output_range is None and self._output_range == (0, 1):  # from -1, it could never turn left
            left, right = (0.0, 1.0)[:: options.output_sign]
            self.readout = replace(self.readout, left=left, right=right)

    def head(self, probe: Dense | None = None) -> bytes:
        """The head as ONNX, with this probe as a second output."""
        low, high = sorted(map(self.readout.v, self._output_range))
        head = cut_head(self.original, self.trace, self.flatten, self.readout, (low, high), probe)
        rows = np.random.default_rng(0).random((8, 1, self.trace.size(self.flatten)), np.float32)
        return lower_opset(head, [{"features": row} for row in rows])[0]

    def summary(self) -> NetworkSummary:
        original = self.original
        layout: Literal["NCHW", "NHWC"] = "NCHW" if original.channels_first else "NHWC"
        return NetworkSummary(
            input=InputFormat(original.preprocessing, layout, original.grey, original.dtype.name),
            output=self.readout,
            outputs=self.trace.output_sizes(original.outputs),
            opset=opset_of(original.model),
            backbone_opset=self.backbone_opset,
            flatten_layer=shown(self.flatten),
            early_filters=self.filters,
            early_layers=[shown(layer.tensor) for layer in self.early],
        )

    def _built_in_range(self) -> tuple[float, float]:
        """The range that the network's last operator gives the output that steers."""
        unscaled = replace(self.readout, left=0.0, right=1.0)
        with suppress(InputError):  # verifying will say why the head cannot be read
            return built_in_range(
                read_onnx(cut_head(self.original, self.trace, self.flatten, unscaled), "head")
            )
        return UNBOUNDED
