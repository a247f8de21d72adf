"""Running the network: the backbone on any provider, the proved head apart on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monitor.box import Activations
from monitor.errors import InputError
from vehicle.preprocessing import Image, Preprocessing
from vehicle.providers import InferenceSettings, open_backbone, refusal
from vehicle.sessions import Session, cause_of, open_head, runtime

WARM_UP_RUNS = 3


@dataclass(frozen=True, eq=False)
class Taps:
    features: Activations  # (Flatten neurons,)
    early: Activations | None  # (early neurons,), if the backbone has that tap


class Backbone:
    """Maps a frame of any size to the activations that the monitor checks. Use it from one thread."""

    def __init__(
        self, onnx_bytes: bytes, preprocessing: Preprocessing, settings: InferenceSettings | None = None
    ) -> None:
        self.preprocessing, self.settings = preprocessing, settings or InferenceSettings()
        self._session = open_backbone(onnx_bytes, self.settings)
        blank = np.zeros((preprocessing.height, preprocessing.width, 3), np.uint8)
        device = "cpu" if self.settings.provider == "cpu" else "cuda"
        offered = {output.name for output in self._session.get_outputs()}
        try:
            # The frame crosses to the device as uint8, into a buffer that is allocated once.
            names = ["features", "early"] if "early" in offered else ["features"]
            self._frame, self._binding, self._outputs = _bind(
                self._session, "frame", blank[None].copy(), device, names
            )
            # The first runs choose kernels and build engines, and show whether the GPU works at all.
            for _ in range(WARM_UP_RUNS):
                self(blank)
        except Exception as error:  # onnxruntime's errors share no base class
            raise refusal(self.settings, cause_of(error)) from error

    def __call__(self, image: Image) -> Taps:
        self._frame.update_inplace(np.ascontiguousarray(self.preprocessing.resize(image))[None])
        self._session.run_with_iobinding(self._binding)
        features, *early = self._outputs
        # Copies, because a log keeps them while the next run reuses the bound buffers.
        return Taps(features.copy(), early[0].copy() if early else None)


class Head:
    """Maps Flatten activations to v, in the arithmetic that the proof covers: float32, node by node."""

    def __init__(self, onnx_bytes: bytes) -> None:
        try:
            self._session = open_head(onnx_bytes)
            batch = np.zeros((1, self._session.get_inputs()[0].shape[1]), np.float32)
            self._input, self._binding, (self._v,) = _bind(self._session, "features", batch, "cpu", ["v"])
        except Exception as error:
            raise InputError(
                f"The head does not run: {cause_of(error)}. Upgrade onnxruntime, or make the model again."
            ) from error
        self._features = batch[0]  # on the CPU the input is this very buffer

    def __call__(self, features: Activations) -> float:
        self._features[:] = features  # bit for bit
        self._session.run_with_iobinding(self._binding)
        return float(self._v.item())


def _bind(
    session: Session, name: str, example: NDArray[Any], device: str, outputs: Sequence[str]
) -> tuple[Any, Any, list[Activations]]:
    """Bind an input and outputs once. Returns the input's value, the binding and flat views of the outputs.

    onnxruntime keeps only the addresses, so the caller must keep all three.
    """
    value = runtime().OrtValue.ortvalue_from_numpy(example, device)
    binding = session.io_binding()
    binding.bind_ortvalue_input(name, value)
    buffers = [np.array(output, np.float32) for output in session.run(list(outputs), {name: example})]
    for output, buffer in zip(outputs, buffers, strict=True):
        binding.bind_output(output, "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)
    return value, binding, [buffer.reshape(-1) for buffer in buffers]
