"""A network's graph for one frame, with every tensor's shape measured and all that is constant folded."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper

from lapproof.errors import InputError
from lapproof.offline_verify.models.importing.original import Original, open_session, run

PREFIX = "net/"  # before each of the user's names, so that none is one of ours
OLDEST_IR = 4  # the first in which a constant need not be an input


@dataclass(frozen=True, eq=False)
class Trace:
    input: str
    nodes: list[onnx.NodeProto]  # those that depend on the pixels, each after those it reads from
    constants: dict[str, onnx.TensorProto]
    shapes: dict[str, tuple[int, ...]]  # of the tensors that depend on the pixels
    elements: dict[str, int]  # and their ONNX types

    def size(self, name: str) -> int:
        return math.prod(self.shapes[name])

    def between(self, starts: Collection[str], ends: Iterable[str]) -> list[onnx.NodeProto]:
        """The nodes that make `ends`, going no further back than `starts`."""
        return upstream(self.nodes, ends, starts)

    def constants_of(self, nodes: Sequence[onnx.NodeProto]) -> list[onnx.TensorProto]:
        names = dict.fromkeys(name for node in nodes for name in reads(node))
        return [self.constants[name] for name in names if name in self.constants]


def reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and those of the nodes in its branches or loop body."""
    inner = (name for each in node.attribute for child in each.g.node for name in reads(child))
    return [name for name in (*node.input, *inner) if name]


def trace(original: Original) -> Trace:
    model = compose.add_prefix(_for_one_frame(original), PREFIX)
    graph, entry = model.graph, PREFIX + original.input
    nodes = upstream(graph.node, [each.name for each in graph.output], ())
    used = {name for node in nodes for name in reads(node)} | {each.name for each in graph.output}
    names = [name for node in nodes for name in node.output if name in used]
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    pixels = original.prepare(np.zeros((1, 1, 3), np.uint8))
    values = dict(zip(names, run(open_session(model), names, {entry: pixels}), strict=True)) | {entry: pixels}
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    live, kept, constants = {entry}, [], {each.name: each for each in graph.initializer}
    for node in nodes:
        if node.op_type.startswith("Random"):
            raise InputError(f"draws random numbers in a {node.op_type}. Export it for inference")
        if node.op_type not in ("Shape", "Size") and live.intersection(reads(node)):
            live.update(node.output)
            kept.append(node)
        else:
            constants |= {n: numpy_helper.from_array(arrays[n], n) for n in node.output if n in arrays}
    arrays = {name: value for name, value in arrays.items() if name in live}
    shapes = {name: value.shape for name, value in arrays.items()}
    elements = {name: int(helper.np_dtype_to_tensor_dtype(value.dtype)) for name, value in arrays.items()}
    return Trace(entry, kept, constants, shapes, elements)


def _for_one_frame(original: Original) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(original.model)
    model.ir_version = max(model.ir_version, OLDEST_IR)
    graph = model.graph
    del graph.input[:], graph.value_info[:]
    graph.input.append(helper.make_tensor_value_info(original.input, original.element, [None] * 4))
    if original.batch > 1:  # a fixed batch size is also written into each Reshape
        stored = {each.name: each for each in graph.initializer}
        stored |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
        for name in {node.input[1] for node in graph.node if node.op_type == "Reshape"} & stored.keys():
            shape = numpy_helper.to_array(stored[name]) if stored[name].dims else None
            if shape is not None and shape[0] == original.batch:
                stored[name].CopyFrom(numpy_helper.from_array(np.r_[1, shape[1:]], stored[name].name))
    return model


def upstream(
    nodes: Iterable[onnx.NodeProto], ends: Iterable[str], starts: Collection[str]
) -> list[onnx.NodeProto]:
    """The nodes need not be in order: some converters leave them unsorted."""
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
