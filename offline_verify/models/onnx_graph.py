"""Walking ONNX graphs, and writing them one operator at a time."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from lapproof.vehicle.model.preprocessing import Preprocessing

# Old enough for the onnxruntime of JetPack 6.
IR_VERSION = 8
OPSET = 17


def opset_of(model: onnx.ModelProto) -> int:
    """The version of the standard operators that the model uses."""
    return max((opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), default=1)


def reads(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and those of the nodes in its branches or loop body."""
    inner = (name for attribute in node.attribute for child in attribute.g.node for name in reads(child))
    return [name for name in (*node.input, *inner) if name]


def upstream(
    nodes: Iterable[onnx.NodeProto], ends: Iterable[str], starts: Collection[str]
) -> list[onnx.NodeProto]:
    """The nodes that make `ends`, no further back than `starts`, in topological order.

    `nodes` may be in any order, since some converters leave them unsorted.
    """
    producers = {name: node for node in nodes for name in node.output if name not in starts}
    order: dict[int, onnx.NodeProto] = {}
    stack = [producers[name] for name in ends if name in producers]
    while stack:
        node = stack.pop()
        parents = [producers[name] for name in reads(node) if name in producers]
        if missing := [parent for parent in parents if id(parent) not in order]:
            stack += [node, *reversed(missing)]
        else:
            order.setdefault(id(node), node)
    return list(order.values())


class GraphBuilder:
    """A graph with one input. Values are known by their names."""

    def __init__(self, name: str, element: int, shape: Sequence[int | str]) -> None:
        self._input = helper.make_tensor_value_info(name, element, shape)
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def constant(self, value: ArrayLike, name: str | None = None, element: DTypeLike = np.float32) -> str:
        name = name or f"constant{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value, dtype=element), name))
        return name

    def integers(self, values: Sequence[int]) -> str:
        return self.constant(values, element=np.int64)

    def include(self, nodes: Iterable[onnx.NodeProto], constants: Iterable[onnx.TensorProto]) -> None:
        """Take over part of another graph."""
        self._nodes += nodes
        self._constants += constants

    def add(self, operator: str, *inputs: str, name: str | None = None, **attributes: Any) -> str:
        name = name or f"{operator.lower()}{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def convolve(self, value: str, weight: ArrayLike, bias: ArrayLike, stride: int) -> str:
        padding = np.shape(weight)[-1] // 2
        operands = value, self.constant(weight), self.constant(bias)
        return self.add("Conv", *operands, strides=[stride] * 2, pads=[padding] * 4)

    def channel_means(self, value: str, name: str) -> str:
        """Global average pooling of a map, as (1, channels)."""
        return self.add("Flatten", self.add("GlobalAveragePool", value), name=name)

    def serialise(
        self,
        outputs: Mapping[str, Sequence[int | str]],
        opsets: Iterable[onnx.OperatorSetIdProto] = (),
        ir_version: int = IR_VERSION,
        name: str = "lapproof",
    ) -> bytes:
        """The finished file, given the shape of each float32 output."""
        ends = [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in outputs.items()]
        graph = helper.make_graph(self._nodes, name, [self._input], ends, self._constants)
        model = helper.make_model(
            graph, ir_version=ir_version, opset_imports=list(opsets) or [helper.make_opsetid("", OPSET)]
        )
        return bytes(model.SerializeToString())


def start_backbone(preprocessing: Preprocessing) -> tuple[GraphBuilder, str]:
    """A graph that takes a uint8 frame, and the name of its scaled (1, 3, height, width) form."""
    graph = GraphBuilder("frame", onnx.TensorProto.UINT8, (1, preprocessing.height, preprocessing.width, 3))
    # TensorRT takes uint8 only straight into a Cast.
    planes = graph.add("Transpose", graph.add("Cast", "frame", to=onnx.TensorProto.FLOAT), perm=[0, 3, 1, 2])
    # One 1x1 convolution both reorders and scales the channels.
    order = np.eye(3)[::-1] if preprocessing.channel_order == "rgb" else np.eye(3)
    mean, std = np.array(preprocessing.mean), np.array(preprocessing.std)
    return graph, graph.convolve(
        planes, (order / (255 * std[:, None]))[..., None, None], -mean / std, stride=1
    )
