"""A Keras file as an ONNX network, from the description of its layers. No code in it is run."""

from __future__ import annotations

import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import onnx

from lapproof.errors import InputError
from lapproof.offline_verify.models.importing.channels_last import ChannelsLastGraph, Weights, converting
from lapproof.offline_verify.models.importing.keras_weights import KerasFile, Place
from lapproof.offline_verify.models.importing.lambdas import arithmetic_of

Config = dict[str, Any]

MAX_LAYERS = 10_000
_REMEDY = "Convert the network to .tflite or to ONNX where you trained it, and give that"
_MODELS = ("Functional", "Model", "Sequential")
_ONLY_IN_TRAINING = (
    "ActivityRegularization",
    "AlphaDropout",
    "Dropout",
    "GaussianDropout",
    "GaussianNoise",
    "Identity",
    "SpatialDropout2D",
    "RandomBrightness",
    "RandomContrast",
    "RandomFlip",
    "RandomRotation",
    "RandomTranslation",
    "RandomZoom",
)
_KERAS_1 = {
    "bias": "use_bias",
    "border_mode": "padding",
    "dim_ordering": "data_format",
    "subsample": "strides",
}
_MERGES = {"Add": "Add", "Maximum": "Max", "Minimum": "Min", "Multiply": "Mul", "Subtract": "Sub"}
# Arithmetic on a model's tensors, which Keras 2 stores as a TFOpLambda and Keras 3 as a class of its own.
_ARITHMETIC = {
    "add": "Add",
    "divide": "Div",
    "multiply": "Mul",
    "subtract": "Sub",
    "truediv": "Div",
    "truedivide": "Div",
}
_DAMAGED = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
    zlib.error,
)


class _Tensor(NamedTuple):
    value: str
    rank: int


def convert_keras(content: bytes) -> onnx.ModelProto:
    try:
        return _Converter(KerasFile(content)).convert()
    except InputError:
        raise
    except _DAMAGED as error:
        raise InputError(
            f"is damaged, or is no model of Keras ({type(error).__name__}: {error!s:.100}). "
            "Copy it again, or save it with a newer Keras"
        ) from None


class _Converter:
    def __init__(self, file: KerasFile) -> None:
        self.file, self.layers = file, 0
        if file.architecture["class_name"] not in _MODELS:
            raise InputError(f"is a model of your own class, whose code is never run. {_REMEDY}")
        sides = _input_shape(file.architecture)[1:]
        self.rank = 1 + len(sides)
        shape = [1, *(size or f"side{axis}" for axis, size in enumerate(sides))]
        self.graph = ChannelsLastGraph(onnx.TensorProto.FLOAT, shape)

    def convert(self) -> onnx.ModelProto:
        outputs = self._model(self.file.architecture, [_Tensor("input", self.rank)], ())
        return self.graph.finish({name: tensor.value for name, tensor in outputs})

    def _model(
        self, model: Config, inputs: list[_Tensor], around: Sequence[Place]
    ) -> list[tuple[str, _Tensor]]:
        """A model's outputs, with the name of each one's layer."""
        sequential, counts = model["class_name"] == "Sequential", Counter[str]()
        made: dict[str, list[_Tensor]] = {}
        if not sequential:
            entries = [name for name, _ in _references(model["config"]["input_layers"])]
            if len(entries) != len(inputs):
                raise InputError(
                    f"has {len(entries)} inputs. Give a network whose only input is the camera frame"
                )
            made = {name: [tensor] for name, tensor in zip(entries, inputs, strict=True)}
        name = ""
        for layer in _layers(model):
            kind, name = layer["class_name"], layer.get("name") or layer["config"]["name"]
            if kind == "InputLayer":
                continue
            places = [*around, Place(name, kind, counts[kind])]
            counts[kind] += 1
            self.layers += 1
            if self.layers > MAX_LAYERS:
                raise InputError(f"has over {MAX_LAYERS:,} layers. Give a smaller network")
            with converting(f"layer {name!r:.80}", _REMEDY):
                if not sequential:
                    if len(layer["inbound_nodes"]) != 1:
                        raise NotImplementedError("several uses")
                    inputs = [made[source][index] for source, index in _references(layer["inbound_nodes"])]
                if kind in _MODELS:
                    inputs = [tensor for _, tensor in self._model(layer, inputs, places)]
                else:
                    inputs = [self._layer(layer, inputs, partial(self.file.weights, places))]
            made[name] = inputs
            self.graph.label(inputs[0].value, name)
        ends = [(name, 0)] if sequential else _references(model["config"]["output_layers"])
        return [(f"{name}:{index}" if index else name, made[name][index]) for name, index in ends]

    def _layer(self, layer: Config, inputs: list[_Tensor], weights: Callable[[], list[Weights]]) -> _Tensor:
        graph, kind = self.graph, layer["class_name"]
        config = {_KERAS_1.get(key, key): value for key, value in layer["config"].items()}
        x, rank = inputs[0]
        if not str(layer.get("module") or "keras").startswith(("keras", "tf_keras", "tensorflow")):
            raise NotImplementedError(f"your own class {kind!r:.60}")
        if config.get("data_format") in ("channels_first", "th"):
            raise NotImplementedError("its channels first")
        if kind in _ONLY_IN_TRAINING:
            return inputs[0]
        if kind == "Flatten":
            return _Tensor(graph.add("Flatten", x), 2)
        if kind == "Reshape":
            shape = [1, *_plain(config["target_shape"])]
            return _Tensor(graph.reshape(x, shape), len(shape))
        if kind in ("GlobalAveragePooling2D", "GlobalMaxPooling2D"):
            keep = bool(config.get("keepdims"))
            return _Tensor(graph.global_pool(kind.removesuffix("ing2D"), x, keep), 4 if keep else 2)
        values = [tensor.value for tensor in inputs]
        if kind == "Concatenate":
            return _Tensor(graph.add("Concat", *values, axis=config["axis"]), rank)
        if kind in (*_MERGES, "Average") and len(values) > 1:
            total = reduce(partial(graph.combine, _MERGES.get(kind, "Add")), values)
            return _Tensor(graph.each("Div", total, len(values)) if kind == "Average" else total, rank)
        if len(values) == 1 and (steps := _arithmetic(layer)) is not None:
            return _Tensor(reduce(lambda value, step: graph.each(step[0], value, step[1]), steps, x), rank)
        if kind == "Lambda":
            raise NotImplementedError("code of its own that is never run, and that does more than scale")
        if kind not in _LAYERS:
            raise NotImplementedError(f"the class {kind!r:.60}")
        if kind.endswith(("Normalization", "Softmax")) and np.ravel(
            _plain(config.get("axis", -1))
        ).tolist() not in ([-1], [rank - 1]):
            raise NotImplementedError("another axis than the last")
        return _Tensor(_activated(graph, _LAYERS[kind](graph, x, config, weights), config), rank)


def _layers(model: Config) -> list[Config]:
    config = model["config"]
    return list(config if isinstance(config, list) else config["layers"])


def _input_shape(model: Config) -> list[int | None]:
    first = _layers(model)[0]
    shape = first["config"].get("batch_shape") or first["config"].get("batch_input_shape")
    if shape is None and first["class_name"] in _MODELS:
        return _input_shape(first)
    return list(_plain(shape or model["config"]["build_input_shape"]))


def _plain(value: Any) -> Any:
    """JSON without the wrappers that Keras puts around tuples and arrays."""
    if isinstance(value, dict):
        return _plain(value["items"] if "items" in value else value["config"]["value"])
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _references(value: Any) -> Iterator[tuple[str, int]]:
    """The tensors that some JSON names, in order: for each its layer, and which of that layer's outputs."""
    if isinstance(value, list) and len(value) in (3, 4) and isinstance(value[0], str):
        yield value[0], value[2]
        value = value[3:]
    if isinstance(value, dict):
        if value.get("training") is True:
            raise NotImplementedError("training=True")
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _references(item)


def _arithmetic(layer: Config) -> Sequence[tuple[str, Any]] | None:
    """The operators and their numbers, if the layer is arithmetic on its one input."""
    kind, config = layer["class_name"], layer["config"]
    if kind == "Rescaling":
        return [("Mul", _plain(config["scale"])), ("Add", _plain(config["offset"]))]
    if kind == "Lambda":
        return None if config.get("arguments") else arithmetic_of(config["function"])
    function = config["function"].rpartition(".")[2] if kind == "TFOpLambda" else kind.lower()
    if function not in _ARITHMETIC:
        return None
    call = layer["inbound_nodes"][0]
    number = call[3].get("y") if kind == "TFOpLambda" else call["args"][1]
    return [(_ARITHMETIC[function], number)] if isinstance(number, int | float) else None


def _activated(graph: ChannelsLastGraph, x: str, config: Config) -> str:
    """After the activation that a layer names, which may be a layer itself."""
    given = config.get("activation") or "linear"
    if isinstance(given, dict) and given["class_name"] in ("ELU", "LeakyReLU", "ReLU"):
        return _LAYERS[given["class_name"]](graph, x, given["config"], list)
    name = given if isinstance(given, str) else given["config"]
    if name == "leaky_relu":
        return graph.each("LeakyRelu", x, alpha=0.2)
    return graph.activate(x, str(name).replace("hard_silu", "hard_swish"))


def _kernels(config: Config, weights: Callable[[], list[Weights]]) -> tuple[list[Weights], Weights | None]:
    """A layer's kernels, and its bias."""
    arrays = weights()
    return (arrays[:-1], arrays[-1]) if config.get("use_bias", True) else (arrays, None)


def _dense(graph: ChannelsLastGraph, x: str, config: Config, weights: Callable[[], list[Weights]]) -> str:
    (kernel,), bias = _kernels(config, weights)
    return graph.dense(x, kernel, bias)


def _conv(graph: ChannelsLastGraph, x: str, config: Config, weights: Callable[[], list[Weights]]) -> str:
    """Conv2D, DepthwiseConv2D, or SeparableConv2D, which is the second and then a 1 x 1 convolution."""
    (kernel, *pointwise), bias = _kernels(config, weights)
    groups = config.get("groups", 1)
    if "depth_multiplier" in config:
        groups, kernel = kernel.shape[2], kernel.reshape(*kernel.shape[:2], 1, -1)
    window = (
        _plain(config["strides"]),
        config["padding"] == "same",
        _plain(config.get("dilation_rate", [1, 1])),
    )
    x = graph.conv(x, kernel.transpose(3, 2, 0, 1), None if pointwise else bias, *window, groups)
    return graph.conv(x, pointwise[0].transpose(3, 2, 0, 1), bias, (1, 1), False) if pointwise else x


def _pool(operator: str, graph: ChannelsLastGraph, x: str, config: Config, weights: object) -> str:
    size, strides = _plain(config["pool_size"]), _plain(config["strides"])
    return graph.pool(operator, x, size, strides or size, config["padding"] == "same")


def _batch_normalise(
    graph: ChannelsLastGraph, x: str, config: Config, weights: Callable[[], list[Weights]]
) -> str:
    if config.get("renorm") or config.get("mode"):
        raise NotImplementedError("statistics of another kind than usual")
    *learnt, mean, variance = (array.astype(np.float64) for array in weights())
    factor = (learnt[0] if config.get("scale", True) else 1) / np.sqrt(variance + config["epsilon"])
    return graph.each(
        "Add", graph.each("Mul", x, factor), (learnt[-1] if config.get("center", True) else 0) - mean * factor
    )


def _normalise(graph: ChannelsLastGraph, x: str, config: Config, weights: Callable[[], list[Weights]]) -> str:
    if config.get("invert"):
        raise NotImplementedError("invert=True")
    given = config.get("mean") is not None
    mean, variance = (_plain(config["mean"]), _plain(config["variance"])) if given else weights()[:2]
    return graph.each("Div", graph.each("Sub", x, mean), np.maximum(np.sqrt(variance), 1e-7))


def _relu(graph: ChannelsLastGraph, x: str, config: Config, weights: object) -> str:
    """ReLU or LeakyReLU."""
    if _plain(config.get("threshold")):
        raise NotImplementedError("a threshold")
    slope, most = _plain(config.get("negative_slope", config.get("alpha"))), _plain(config.get("max_value"))
    if slope:
        x = graph.each("LeakyRelu", x, alpha=float(slope))
        return x if most is None else graph.each("Min", x, most)
    return graph.each("Relu", x) if most is None else graph.each("Clip", x, 0, most)


def _resize(graph: ChannelsLastGraph, x: str, config: Config, weights: object) -> str:
    others = ("antialias", "crop_to_aspect_ratio", "pad_to_aspect_ratio")
    if config["interpolation"] != "bilinear" or any(map(config.get, others)):
        raise NotImplementedError("another way of resizing than plain bilinear")
    return graph.resize(x, [config["height"], config["width"]], "half_pixel")


_LAYERS: dict[str, Callable[[ChannelsLastGraph, str, Config, Callable[[], list[Weights]]], str]] = {
    "Activation": lambda graph, x, config, weights: x,
    "AveragePooling2D": partial(_pool, "AveragePool"),
    "BatchNormalization": _batch_normalise,
    "Conv2D": _conv,
    "Convolution2D": _conv,
    "Cropping2D": lambda graph, x, config, weights: graph.crop(x, _plain(config["cropping"])),
    "Dense": _dense,
    "DepthwiseConv2D": _conv,
    "ELU": lambda graph, x, config, weights: graph.each("Elu", x, alpha=float(config["alpha"])),
    "LeakyReLU": _relu,
    "MaxPooling2D": partial(_pool, "MaxPool"),
    "Normalization": _normalise,
    "PReLU": lambda graph, x, config, weights: graph.each("PRelu", x, *weights()),
    "ReLU": _relu,
    "Resizing": _resize,
    "SeparableConv2D": _conv,
    "Softmax": lambda graph, x, config, weights: graph.activate(x, "softmax"),
    "ZeroPadding2D": lambda graph, x, config, weights: graph.pad(
        x, [(0, 0), *_plain(config["padding"]), (0, 0)]
    ),
}
