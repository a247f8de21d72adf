"""The user's network as it is, run by onnxruntime on frames that OpenCV and numpy prepared."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray
from onnx import helper, inliner, version_converter

from lapproof.errors import InputError
from lapproof.offline_verify.models.importing.steps import MAX_SIDE_PX, FrameStep, apply_steps
from lapproof.offline_verify.models.onnx_graph import opset_of
from lapproof.offline_verify.spec.formats.reading import read_bytes, reading
from lapproof.vehicle.inference import sessions
from lapproof.vehicle.inference.sessions import Session, cause_of, usable_cores
from lapproof.vehicle.model.preprocessing import Image, Preprocessing

MAX_BYTES = 1 << 30
MAX_BATCH = 1024
OLDEST_OPSET = 7  # that onnxruntime runs
LUMA = (0.114, 0.587, 0.299)  # of blue, green and red, for a network that takes grey (ITU-R BT.601)
_PIXEL_TYPES = (np.float16, np.float32, np.float64, np.uint8)


def load_onnx(path: Path) -> onnx.ModelProto:
    """The file's network, with its external weights loaded and its local functions inlined."""
    content = read_bytes(path, MAX_BYTES)
    with reading(path):
        try:
            model = onnx.load_from_string(content)
            if not model.graph.output or not model.graph.node:
                raise DecodeError
        except DecodeError:
            raise InputError(
                "is not an ONNX file, or is damaged. 'import' takes ONNX, TensorFlow Lite, Keras, and "
                "ResNet-18 weights named .pth"
            ) from None
        try:
            onnx.load_external_data_for_model(model, str(path.parent))
            if opset_of(model) < OLDEST_OPSET:
                model = version_converter.convert_version(model, OLDEST_OPSET)
            return inliner.inline_local_functions(model) if model.functions else model
        except (onnx.checker.ValidationError, RuntimeError, ValueError) as error:
            raise InputError(f"cannot be loaded ({cause_of(error)}). Export it again, as one file") from None


class Original:
    """The uncut network, and the form in which it takes a frame.

    Its errors do not name the file, so use it inside `reading`.
    """

    def __init__(self, model: onnx.ModelProto, preprocessing: Preprocessing) -> None:
        stored = {tensor.name for tensor in model.graph.initializer}
        inputs = [entry for entry in model.graph.input if entry.name not in stored]
        if len(inputs) != 1:
            raise InputError(f"has {len(inputs)} inputs. Export it with the camera frame as its only one")
        declared = inputs[0].type.tensor_type
        shape = [max(size.dim_value, 0) for size in declared.shape.dim]  # 0 where it is left open
        if len(shape) != 4 or not {shape[1], shape[3]} & {1, 3} or shape[0] > MAX_BATCH:
            raise InputError(
                f"its input has the shape {[size or '?' for size in shape]}, which is no picture. Export it "
                "as NCHW or NHWC, with 1 or 3 channels"
            )
        self.model = model
        self.input = inputs[0].name
        self.element = declared.elem_type
        self.dtype = helper.tensor_dtype_to_np_dtype(self.element)
        if self.dtype not in _PIXEL_TYPES:
            raise InputError(f"its input is of {self.dtype}. Export it with an input of float32")
        self.batch = shape[0] or 1
        self.channels_first = shape[1] == 3 or shape[3] not in (1, 3)
        channels, height, width = shape[1:] if self.channels_first else (shape[3], *shape[1:3])
        self.channels = channels
        self.size = width or preprocessing.width, height or preprocessing.height
        self.preprocessing = dataclasses.replace(preprocessing, width=self.size[0], height=self.size[1])
        self.steps: tuple[FrameStep, ...] = ()  # from the size of `preprocessing` to the network's own
        if max(self.size) > MAX_SIDE_PX:
            raise InputError(f"its input is over {MAX_SIDE_PX} pixels on a side. Export it smaller")
        self.outputs = [output.name for output in model.graph.output]
        self._session = open_session(model)

    @property
    def grey(self) -> bool:
        return self.channels == 1 or self.preprocessing.channel_order == "grey"

    def fed(self, preprocessing: Preprocessing, steps: tuple[FrameStep, ...]) -> Original:
        """The same network, with its frames prepared in another way."""
        other = copy.copy(self)
        other.preprocessing, other.steps = preprocessing, steps
        return other

    def prepare(self, image: Image) -> NDArray[Any]:
        """The network's input for a frame, as a batch of one. One that takes uint8 does its own scaling."""
        pixels, order = (
            apply_steps(self.steps, self.preprocessing.resize(image)),
            self.preprocessing.channel_order,
        )
        if self.grey:
            pixels = pixels @ np.repeat(np.array(LUMA, np.float32)[:, None], self.channels, axis=1)
        elif order != "bgr":
            pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2YUV if order == "yuv" else cv2.COLOR_BGR2RGB)
        pixels = pixels.astype(np.float32)
        if self.dtype != np.uint8:
            mean = np.array(self.preprocessing.mean[: pixels.shape[2]], np.float32)
            std = np.array(self.preprocessing.std[: pixels.shape[2]], np.float32)
            pixels = (pixels / np.float32(255) - mean) / std
        return (pixels.transpose(2, 0, 1) if self.channels_first else pixels)[None].astype(self.dtype)

    def __call__(self, image: Image, outputs: Sequence[str]) -> NDArray[np.float64]:
        """The named outputs for a frame, flattened and joined."""
        results = run(self._session, outputs, {self.input: np.repeat(self.prepare(image), self.batch, 0)})
        return np.concatenate([np.reshape(batch, (self.batch, -1))[0] for batch in results], dtype=np.float64)


def open_session(model: onnx.ModelProto) -> Session:
    try:
        return sessions.open_session(model.SerializeToString(), usable_cores())
    except Exception as error:  # onnxruntime's errors share no base class
        raise InputError(f"onnxruntime cannot load it ({cause_of(error)}). Export it again") from None


def run(session: Session, outputs: Sequence[str], feed: dict[str, Any]) -> list[Any]:
    try:
        return list(session.run(list(outputs), feed))
    except Exception as error:
        raise InputError(
            f"onnxruntime cannot run it ({cause_of(error)}). If its input's size is open, give --size"
        ) from None
