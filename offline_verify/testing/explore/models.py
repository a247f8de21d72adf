"""The networks under test: model folders or plain ONNX files, and running them as they are deployed."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from lapproof.errors import InputError
from lapproof.offline_verify.models.importing.checkpoint import is_checkpoint
from lapproof.offline_verify.models.importing.cutting import cut_backbone
from lapproof.offline_verify.models.importing.original import CONVENTIONS, Original, load_onnx
from lapproof.offline_verify.models.importing.trace import PREFIX, trace
from lapproof.offline_verify.spec.formats.reading import reading
from lapproof.vehicle.inference.providers import InferenceSettings
from lapproof.vehicle.inference.sessions import Session, cause_of, open_session
from lapproof.vehicle.model.folder import load_model
from lapproof.vehicle.model.model import Examples, Model, digest_of
from lapproof.vehicle.model.preprocessing import Preprocessing
from lapproof.vehicle.pilot import Pilot

Item = NDArray[Any]  # a uint8 frame of any size, or a float32 row of features
MAX_SUBJECTS = 16
ONE_THREAD = InferenceSettings(threads=1)  # the cores go to processes, and rounding stays the same on any
_MOVERS = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze")
_SQUASHES = ("Clip", "LogSoftmax", "Sigmoid", "Softmax")
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16)


@dataclass(frozen=True, eq=False)
class Stage:
    content: bytes  # ONNX, with one input
    output: str  # what the next stage takes, or the answer


@dataclass(frozen=True, eq=False)
class ModelUnderTest:
    path: str
    stages: tuple[Stage, ...]
    shape: tuple[int, ...]  # of the first stage's input
    preprocessing: Preprocessing | None  # None for a network on feature vectors
    model: Model | None  # None for a plain file, which has no monitor
    digest: str

    @property
    def blank(self) -> Item:
        return (
            np.zeros((1, 1, 3), np.uint8) if self.preprocessing else np.zeros(self.shape, np.float32).ravel()
        )

    def prepare(self, item: Item) -> Item:
        """The first stage's input."""
        sized = self.preprocessing.resize(item) if self.preprocessing else item
        return np.ascontiguousarray(sized).reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Reading:
    outputs: NDArray[np.float64]  # flat
    alarms: tuple[str, ...] | None  # None with no monitor


class Deployed:
    """A model runs in the pilot that drives the car, and a plain file in onnxruntime."""

    def __init__(self, subject: ModelUnderTest) -> None:
        self._subject = subject
        self._runner = (
            Pilot(subject.model, inference=ONE_THREAD)
            if subject.model
            else open_stage(subject.stages[0].content, subject)
        )

    def __call__(self, item: Item) -> Reading:
        if isinstance(self._runner, Pilot):
            step = self._runner.step(item, time_s=0.0, colours="bgr")  # with no time, no frozen camera
            return Reading(np.array([step.v if step.finite else math.nan]), step.alarms)
        (outputs,) = run_stage(self._runner, [self._subject.stages[0].output], self._subject.prepare(item))
        return Reading(outputs.astype(np.float64).ravel(), None)


def open_stage(content: bytes, subject: ModelUnderTest) -> Session:
    """On one thread, and known to run."""
    try:
        session = open_session(content)
        entry = session.get_inputs()[0]
        shape = [size if isinstance(size, int) else 1 for size in entry.shape]
        session.run(None, {entry.name: np.zeros(shape, np.uint8 if "uint8" in entry.type else np.float32)})
    except Exception as error:  # onnxruntime's errors share no base class
        raise InputError(
            f"{subject.path}: onnxruntime cannot run it ({cause_of(error)}). Export it again."
        ) from None
    return session


def run_stage(session: Session, names: Sequence[str], value: Item) -> list[Item]:
    return list(session.run(list(names), {session.get_inputs()[0].name: value}))


def load_models(paths: Sequence[Path], preset: str | None = None) -> tuple[ModelUnderTest, ...]:
    """Networks that can be compared. `preset` names the scaling of plain files that take pictures."""
    if len(paths) > MAX_SUBJECTS:
        raise InputError(f"{len(paths)} networks were given, and {MAX_SUBJECTS} is the limit. Give fewer.")
    subjects = tuple(_from_file(path, preset) if path.is_file() else _from_folder(path) for path in paths)
    first = subjects[0]
    if preset and (first.model or not first.preprocessing):
        raise InputError(f"{first.path}: --preset is for plain ONNX files that take pictures. Remove it.")
    for index, each in enumerate(subjects):
        if _kind(each) != _kind(first):
            raise InputError(
                f"{each.path}: is {_kind(each)}, and {first.path} is {_kind(first)}, so their answers "
                "cannot be compared. Give networks of one kind."
            )
        if twin := next((other for other in subjects[:index] if _network(other) == _network(each)), None):
            raise InputError(
                f"{each.path}: has the same network as {twin.path}, so the two never disagree. Give it once."
            )
    return subjects


def _network(subject: ModelUnderTest) -> list[bytes]:
    return [stage.content for stage in subject.stages]


def _kind(subject: ModelUnderTest) -> str:
    if subject.model:
        return f"a {subject.model.label_kind} model"
    takes = "pictures" if subject.preprocessing else f"{math.prod(subject.shape)} features"
    return f"a plain network on {takes}"


def _from_folder(path: Path) -> ModelUnderTest:
    whole = load_model(path)
    nothing = Examples(whole.held_out.features[:0], whole.held_out.labels[:0])
    model = dataclasses.replace(whole, trained_on=nothing, held_out=nothing, proof=None)  # it goes to workers
    stages, steps = (Stage(model.backbone, "features"), Stage(model.head, "v")), model.preprocessing
    return ModelUnderTest(str(path), stages, (1, steps.height, steps.width, 3), steps, model, model.digest)


def _from_file(path: Path, preset: str | None) -> ModelUnderTest:
    if is_checkpoint(path):
        raise InputError(
            f"{path}: holds weights alone. Make a model of it with 'lapproof import', and give that."
        )
    network = load_onnx(path)
    with reading(path):
        entry = input_of(network.graph)
        sizes = [size.dim_value for size in entry.type.tensor_type.shape.dim]
        ends = [
            each.name for each in network.graph.output if each.type.tensor_type.elem_type in (0, *_FLOATS)
        ]
        if not ends:
            raise InputError("none of its outputs is a tensor of floats. Export it with its scores")
        if len(sizes) == 4 and sum(not 0 < size <= 3 for size in sizes[1:]) >= 2:
            original = Original(network, CONVENTIONS[preset or "rgb"].preprocessing)
            content = cut_backbone(original, trace(original), PREFIX + ends[0], (), filters=False)
            steps = original.preprocessing
            stage, shape = Stage(content, "features"), (1, steps.height, steps.width, 3)
            return ModelUnderTest(str(path), (stage,), shape, steps, None, digest_of(content))
        row = sizes[1:] or sizes
        if (
            entry.type.tensor_type.elem_type != _FLOATS[0]
            or min(row, default=0) < 1
            or sizes[0] > 1 < len(sizes)
        ):
            raise InputError("takes neither a picture nor one row of float32 features. Export it so")
    content = network.SerializeToString()
    row_shape = tuple(max(size, 1) for size in sizes)
    return ModelUnderTest(str(path), (Stage(content, ends[0]),), row_shape, None, None, digest_of(content))


def input_of(graph: onnx.GraphProto) -> onnx.ValueInfoProto:
    stored = {each.name for each in graph.initializer}
    inputs = [each for each in graph.input if each.name not in stored]
    if len(inputs) != 1:
        raise InputError(f"has {len(inputs)} inputs. Export it with one")
    entry: onnx.ValueInfoProto = inputs[0]
    return entry


def unsquashed(graph: onnx.GraphProto, output: str) -> tuple[str, str | None]:
    """The tensor before the graph's last operator, and that operator, if it only squashes."""
    makers = {node.output[0]: node for node in graph.node}
    name = output
    while name in makers and makers[name].op_type in _MOVERS:
        name = makers[name].input[0]
    if name in makers and makers[name].op_type in _SQUASHES:
        return makers[name].input[0], makers[name].op_type
    return output, None
