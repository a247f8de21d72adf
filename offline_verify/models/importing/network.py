"""A user's file, cut into the backbone and the head that the car runs."""

from __future__ import annotations

import dataclasses
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lapproof.errors import InputError
from lapproof.offline_verify.models.importing import checkpoint
from lapproof.offline_verify.models.importing.cutting import cut_backbone, cut_head
from lapproof.offline_verify.models.importing.filters import NARROW_BELOW
from lapproof.offline_verify.models.importing.layers import find_early, find_flatten, shown
from lapproof.offline_verify.models.importing.opsets import lower_opset
from lapproof.offline_verify.models.importing.original import Convention, Original, load_onnx, opset_of
from lapproof.offline_verify.models.importing.readout import UNBOUNDED, built_in_range, choose_readout
from lapproof.offline_verify.models.importing.trace import PREFIX, trace
from lapproof.offline_verify.models.training.head import Dense
from lapproof.offline_verify.spec.formats.onnx_reader import read_onnx
from lapproof.offline_verify.spec.formats.reading import reading
from lapproof.vehicle.inference.networks import warm_up_frames


class CutNetwork:
    def __init__(self, path: Path, asked: Convention) -> None:
        model = checkpoint.load_checkpoint(path) if checkpoint.is_checkpoint(path) else load_onnx(path)
        with reading(path):
            self.original = Original(model, asked.preprocessing)
            self.trace = trace(self.original)
            self.readout = choose_readout(self.trace, self.original.outputs, asked)
            self.flatten = find_flatten(self.trace, PREFIX + self.readout.name, asked.layer)
            self.early = find_early(self.trace, self.flatten, asked.early_layers)
        channels = sum(tap.size(self.trace) for tap in self.early)
        self.filters = asked.early_layers is None and channels < NARROW_BELOW
        self.backbone, self.backbone_opset = lower_opset(
            cut_backbone(self.original, self.trace, self.flatten, self.early, self.filters),
            [{"frame": frame[None]} for frame in warm_up_frames(self.original.preprocessing)],
        )
        self._output_reach = self._built_in_range()
        if asked.output_range is None and self._output_reach == (0, 1):  # from -1, it could never turn left
            left, right = (0.0, 1.0)[:: asked.output_sign]
            self.readout = dataclasses.replace(self.readout, left=left, right=right)

    def head(self, probe: Dense | None = None) -> bytes:
        low, high = sorted(map(self.readout.v, self._output_reach))
        head = cut_head(self.original, self.trace, self.flatten, self.readout, (low, high), probe)
        rows = np.random.default_rng(0).random((8, 1, self.trace.size(self.flatten)), np.float32)
        return lower_opset(head, [{"features": row} for row in rows])[0]

    def describe(self) -> dict[str, Any]:
        original = self.original
        return {
            "input": {
                **dataclasses.asdict(original.preprocessing),
                "layout": "NCHW" if original.channels_first else "NHWC",
                "grey": original.grey,
                "type": original.dtype.name,
            },
            "output": dataclasses.asdict(self.readout),
            "outputs": {
                name: self.trace.size(PREFIX + name)
                for name in original.outputs
                if PREFIX + name in self.trace.shapes
            },
            "opset": opset_of(original.model),
            "backbone_opset": self.backbone_opset,
            "flatten_layer": shown(self.flatten),
            "early_filters": self.filters,
            "early_layers": [shown(tap.tensor) for tap in self.early],
        }

    def _built_in_range(self) -> tuple[float, float]:
        unscaled = dataclasses.replace(self.readout, left=0.0, right=1.0)
        with suppress(InputError):  # verifying will say why the head cannot be read
            return built_in_range(
                read_onnx(cut_head(self.original, self.trace, self.flatten, unscaled), "head")
            )
        return UNBOUNDED
