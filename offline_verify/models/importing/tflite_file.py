"""A TensorFlow Lite file as an ONNX network. The `tflite` package is the format's schema and nothing more.

A quantised network becomes the float32 one that its integers stand for: each tensor keeps its range, and is
not rounded. So the verifier and `explore` can read it.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import tflite

from lapproof.errors import InputError
from lapproof.offline_verify.models.importing.channels_last import ChannelsLastGraph, Weights, converting

MAX_OPERATORS = 10_000
QUANTISED = (
    "The file is quantised. The model keeps its weights and each layer's range, and computes in float32 "
    "without rounding to integers, so v can differ from TensorFlow Lite's by a step or two of that rounding."
)
_REMEDY = "Give the Keras file that it was made from, or convert it to ONNX with tf2onnx"
_DTYPES = {0: "<f4", 1: "<f2", 2: "<i4", 3: "u1", 4: "<i8", 7: "<i2", 9: "i1"}
_FUSED = {0: "linear", 1: "relu", 3: "relu6", 4: "tanh"}
_ACTIVATIONS = {
    "ELU": "elu",
    "EXP": "exponential",
    "HARD_SWISH": "hard_swish",
    "LOGISTIC": "sigmoid",
    "LOG_SOFTMAX": "log_softmax",
    "RELU": "relu",
    "RELU6": "relu6",
    "TANH": "tanh",
}
_UNARY = {"ABS": "Abs", "LOG": "Log", "NEG": "Neg", "SQRT": "Sqrt"}
_BINARY = {"ADD": "Add", "DIV": "Div", "MAXIMUM": "Max", "MINIMUM": "Min", "MUL": "Mul", "SUB": "Sub"}
_RESHAPES = ("EXPAND_DIMS", "RESHAPE", "SQUEEZE")
_IN_RANGE = (*_RESHAPES, "LOGISTIC", "QUANTIZE", "SOFTMAX", "TANH")  # of their integers, or all but
_OPTIONS = {code: name for name, code in vars(tflite.BuiltinOptions).items() if name.endswith("Options")}
_DAMAGED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error)


def convert_tflite(content: bytes) -> tuple[onnx.ModelProto, list[str]]:
    """The network, and notes on how it differs from the file."""
    try:
        converter = _Converter(tflite.Model.GetRootAs(content))
        return converter.convert(), [QUANTISED] * converter.quantised
    except InputError:
        raise
    except _DAMAGED as error:
        raise InputError(
            f"is a damaged TensorFlow Lite file, or is cut short ({error!s:.100}). Copy it again"
        ) from None


def _listed(table: Any, field: str) -> list[Any]:
    """A vector of a FlatBuffers table."""
    count = getattr(table, f"{field}Length")()
    if count > MAX_OPERATORS:
        raise InputError(f"has over {MAX_OPERATORS:,} {field.lower()}, or is damaged. Give a smaller network")
    return [getattr(table, field)(index) for index in range(count)]


class _Converter:
    """Writes the operators of a file's first graph that its outputs need. Tensors are known by number."""

    def __init__(self, model: Any) -> None:
        self.model, self.source = model, model.Subgraphs(0)
        inputs = _listed(self.source, "Inputs")
        if len(inputs) != 1:
            raise InputError(f"has {len(inputs)} inputs. Give a network whose only input is the camera frame")
        entry = self.source.Tensors(inputs[0])
        self.quantised = False
        takes_bytes = entry.Type() == tflite.TensorType.UINT8 and self._scale(inputs[0]) is None
        element = onnx.TensorProto.UINT8 if takes_bytes else onnx.TensorProto.FLOAT
        self.graph = ChannelsLastGraph(element, self._shape(inputs[0]))
        self.values = {inputs[0]: "input"}
        self.dequantised: dict[int, Weights] = {}

    def convert(self) -> onnx.ModelProto:
        outputs = self._outputs()
        for kind, operator in self._needed(set(outputs.values())):
            inputs, result = _listed(operator, "Inputs"), operator.Outputs(0)
            if kind == "DEQUANTIZE" and inputs[0] not in self.values:
                self.dequantised[result] = self._constant(inputs[0])
                continue
            name = (self.source.Tensors(result).Name() or b"").decode(errors="replace").partition(";")[0]
            with converting(f"tensor {name!r:.80}", _REMEDY):
                options = _options(operator)
                value = self._fused(self._apply(kind, options, inputs, result), options)
            self.values[result] = value = value if kind in _IN_RANGE else self._within_range(value, result)
            self.graph.label(value, name or f"tensor {result}")
        return self.graph.finish({name: self._value(tensor) for name, tensor in outputs.items()})

    def _outputs(self) -> dict[str, int]:
        """The outputs by name. The converter shuffles them, so DonkeyCar goes by their names' order."""
        for signature in _listed(self.model, "SignatureDefs"):
            if signature.SubgraphIndex() == 0 and signature.OutputsLength():
                named = {end.Name().decode(): end.TensorIndex() for end in _listed(signature, "Outputs")}
                return dict(sorted(named.items()))
        return {self.source.Tensors(end).Name().decode(): end for end in _listed(self.source, "Outputs")}

    def _needed(self, wanted: set[int]) -> list[tuple[str, Any]]:
        """The operators that make these tensors. Shapes are stored, so those that compute one are not."""
        needed = []
        for operator in reversed(_listed(self.source, "Operators")):
            if wanted.intersection(_listed(operator, "Outputs")):
                code = self.model.OperatorCodes(operator.OpcodeIndex())
                kind = code.CustomCode().decode() if code.CustomCode() else None
                kind = kind or tflite.BUILTIN_OPCODE2NAME.get(code.BuiltinCode(), str(code.BuiltinCode()))
                wanted.update(_listed(operator, "Inputs")[: 1 if kind in _RESHAPES else None])
                needed.append((kind, operator))
        return needed[::-1]

    def _apply(self, kind: str, options: Any, inputs: list[int], result: int) -> str:
        graph = self.graph
        if kind in _BINARY:
            if inputs[0] in self.values and inputs[1] not in self.values:
                return graph.each(_BINARY[kind], self.values[inputs[0]], self._constant(inputs[1]))
            return graph.combine(_BINARY[kind], *map(self._value, inputs))
        if kind == "CONCATENATION":
            return graph.add("Concat", *map(self._value, inputs), axis=options.Axis())
        x = self._value(inputs[0])
        if kind in _ACTIVATIONS:
            return graph.activate(x, _ACTIVATIONS[kind])
        if kind in _UNARY:
            return graph.each(_UNARY[kind], x)
        if kind in _RESHAPES:
            return graph.reshape(x, self._shape(result))
        if kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
            return self._layer(kind, options, inputs, result)
        stored = self._constant
        others: dict[str, Callable[[], str]] = {
            "AVERAGE_POOL_2D": lambda: self._pool("AveragePool", x, options),
            "BATCH_TO_SPACE_ND": lambda: self._batch_to_space(x, inputs),
            "CAST": lambda: self._cast(x, result),
            "DEQUANTIZE": lambda: x,
            "LEAKY_RELU": lambda: graph.each("LeakyRelu", x, alpha=options.Alpha()),
            "MAX_POOL_2D": lambda: self._pool("MaxPool", x, options),
            "MEAN": lambda: self._reduce("Mean", "Average", inputs, options),
            "PAD": lambda: graph.pad(x, stored(inputs[1])),
            "PRELU": lambda: graph.each("PRelu", x, stored(inputs[1])),
            "QUANTIZE": lambda: x,
            "REDUCE_MAX": lambda: self._reduce("Max", "Max", inputs, options),
            "RELU_0_TO_1": lambda: graph.each("Clip", x, 0, 1),
            "RELU_N1_TO_1": lambda: graph.each("Clip", x, -1, 1),
            "RESIZE_BILINEAR": lambda: graph.resize(x, self._shape(result)[1:3], _coordinates(options)),
            "SOFTMAX": lambda: graph.add(
                "Softmax", x if options.Beta() == 1 else graph.each("Mul", x, options.Beta())
            ),
            "SPACE_TO_BATCH_ND": lambda: self._space_to_batch(x, inputs, result),
            "STRIDED_SLICE": lambda: self._slice(x, options, inputs, result),
            "TRANSPOSE": lambda: graph.add("Transpose", x, perm=stored(inputs[1]).tolist()),
        }
        if kind not in others:
            hint = " of a network that was compiled for a Coral" * kind.startswith("edgetpu")
            raise NotImplementedError(f"the operator {kind:.60}{hint}")
        return others[kind]()

    def _layer(self, kind: str, options: Any, inputs: list[int], result: int) -> str:
        graph, x, kernel = self.graph, self._value(inputs[0]), self._constant(inputs[1])
        bias = self._constant(inputs[2]) if len(inputs) > 2 and inputs[2] >= 0 else None
        shape = self._shape(inputs[0])
        if kind == "FULLY_CONNECTED":
            if options.WeightsFormat():
                raise NotImplementedError("shuffled weights")
            rows = [*self._shape(result)[:-1], kernel.shape[1]]
            return graph.dense(x if shape == rows else graph.reshape(x, rows), kernel.T, bias)
        kernel = kernel.transpose((0, 3, 1, 2) if kind == "CONV_2D" else (3, 0, 1, 2))
        strides, same = (options.StrideH(), options.StrideW()), options.Padding() == tflite.Padding.SAME
        dilations = options.DilationHFactor(), options.DilationWFactor()
        return graph.conv(x, kernel, bias, strides, same, dilations, shape[3] // kernel.shape[1])

    def _pool(self, operator: str, x: str, options: Any) -> str:
        size, strides = (
            (options.FilterHeight(), options.FilterWidth()),
            (options.StrideH(), options.StrideW()),
        )
        return self.graph.pool(operator, x, size, strides, options.Padding() == tflite.Padding.SAME)

    def _reduce(self, reduction: str, pooling: str, inputs: list[int], options: Any) -> str:
        x, rank = self._value(inputs[0]), len(self._shape(inputs[0]))
        axes = sorted((self._constant(inputs[1]).ravel() % rank).tolist())
        if (rank, axes) == (4, [1, 2]):
            return self.graph.global_pool(f"Global{pooling}Pool", x, options.KeepDims())
        return self.graph.add(f"Reduce{reduction}", x, axes=axes, keepdims=int(options.KeepDims()))

    def _space_to_batch(self, x: str, inputs: list[int], result: int) -> str:
        """The first half of a dilated convolution."""
        graph, (down, across), (_, *sides) = self.graph, self._constant(inputs[1]), self._shape(result)
        x = graph.pad(x, [(0, 0), *self._constant(inputs[2]), (0, 0)])
        blocks = graph.reshape(x, [sides[0], down, sides[1], across, sides[2]])
        return graph.reshape(graph.add("Transpose", blocks, perm=[1, 3, 0, 2, 4]), [-1, *sides])

    def _batch_to_space(self, x: str, inputs: list[int]) -> str:
        graph, (down, across), (_, *sides) = self.graph, self._constant(inputs[1]), self._shape(inputs[0])
        blocks = graph.add("Transpose", graph.reshape(x, [down, across, *sides]), perm=[2, 0, 3, 1, 4])
        return graph.crop(
            graph.reshape(blocks, [1, sides[0] * down, sides[1] * across, -1]),
            self._constant(inputs[2]).tolist(),
        )

    def _cast(self, x: str, result: int) -> str:
        if self.source.Tensors(result).Type() != tflite.TensorType.FLOAT32:
            raise NotImplementedError("a cast to another type than float32")
        return self.graph.add("Cast", x, to=onnx.TensorProto.FLOAT)

    def _slice(self, x: str, options: Any, inputs: list[int], result: int) -> str:
        if options.EllipsisMask() or options.NewAxisMask() or options.Offset():
            raise NotImplementedError("a slice with an ellipsis, a new axis or an offset")
        cuts = []
        for axis, (start, end, step) in enumerate(
            zip(*(self._constant(n).tolist() for n in inputs[1:]), strict=True)
        ):
            start = None if options.BeginMask() >> axis & 1 else start
            if options.ShrinkAxisMask() >> axis & 1:
                cuts.append(slice(start, (start or 0) + 1 or None))
            else:
                cuts.append(slice(start, None if options.EndMask() >> axis & 1 else end, step))
        value = self.graph.sliced(x, cuts)
        if options.ShrinkAxisMask():
            return self.graph.reshape(value, self._shape(result))
        return value

    def _fused(self, value: str, options: Any) -> str:
        code = options.FusedActivationFunction() if hasattr(options, "FusedActivationFunction") else 0
        if code == tflite.ActivationFunctionType.RELU_N1_TO_1:
            return self.graph.each("Clip", value, -1, 1)
        return self.graph.activate(value, _FUSED.get(code, str(code)))

    def _within_range(self, value: str, tensor: int) -> str:
        """The value, clipped to what its integers can hold. The converter folds a ReLU into that range."""
        if (scale := self._scale(tensor)) is None:
            return value
        limits = np.iinfo(_DTYPES[self.source.Tensors(tensor).Type()])
        return self.graph.each(
            "Clip", value, *((end - scale[1].item()) * scale[0].item() for end in (limits.min, limits.max))
        )

    def _value(self, tensor: int) -> str:
        return self.values.get(tensor) or self.graph.constant(self._constant(tensor))

    def _shape(self, tensor: int) -> list[int]:
        return _listed(self.source.Tensors(tensor), "Shape")

    def _scale(self, tensor: int) -> tuple[Weights, Weights] | None:
        """A quantised tensor's scale and zero point, shaped to be broadcast."""
        stored = self.source.Tensors(tensor)
        table = stored.Quantization()
        if table is None or not table.ScaleLength() or stored.Type() in (0, 1):
            return None
        self.quantised = True
        sides = self._shape(tensor)
        shape = [1] * len(sides)
        if table.ScaleLength() > 1:
            axis = table.QuantizedDimension() if len(sides) > 1 else 0
            shape[axis] = sides[axis]
        zero = table.ZeroPointAsNumpy() if table.ZeroPointLength() else np.zeros(1)
        return table.ScaleAsNumpy().reshape(shape), zero.reshape(shape if zero.size > 1 else ())

    def _constant(self, tensor: int) -> Weights:
        if tensor in self.dequantised:
            return self.dequantised[tensor]
        stored = self.source.Tensors(tensor)
        data = self.model.Buffers(stored.Buffer())
        if not data.DataLength() or stored.Sparsity() or stored.Type() not in _DTYPES:
            raise InputError(f"has an operand that is computed, sparse or of a rare type. {_REMEDY}")
        array: Weights = data.DataAsNumpy().view(_DTYPES[stored.Type()]).reshape(self._shape(tensor))
        scale = self._scale(tensor)
        return array if scale is None else (array - scale[1]) * scale[0]


def _options(operator: Any) -> Any:
    table = operator.BuiltinOptions()
    if table is None or operator.BuiltinOptionsType() not in _OPTIONS:
        return None
    options = getattr(tflite, _OPTIONS[operator.BuiltinOptionsType()])()
    options.Init(table.Bytes, table.Pos)
    return options


def _coordinates(options: Any) -> str:
    if options.AlignCorners():
        return "align_corners"
    return "half_pixel" if options.HalfPixelCenters() else "asymmetric"
