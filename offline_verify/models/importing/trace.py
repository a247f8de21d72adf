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
from lapproof.offline_verify.models.onnx_graph import reads, upstream

PREFIX = "net/"  # before each of the user's names, so that none is one of ours
OLDEST_IR = 4  # the first in which a constant need not be an input


@dataclass(frozen=True, eq=False)
class Trace:
    """The user's graph for one frame. Every name in it starts with `PREFIX`."""

    input: str
    nodes: list[onnx.NodeProto]  # those that depend on the pixels, each after those it reads from
    constants: dict[str, onnx.TensorProto]
    shapes: dict[str, tuple[int, ...]]  # of the tensors that depend on the pixels
    elements: dict[str, int]  # and their ONNX types

    def size(self, name: str) -> int:
        return math.prod(self.shapes[name])

    def output_sizes(self, outputs: Iterable[str]) -> dict[str, int]:
        """The size of each of the user's outputs that depends on the pixels, by the user's name for it."""
        return {name: self.size(PREFIX + name) for name in outputs if PREFIX + name in self.shapes}

    def between(self, starts: Collection[str], ends: Iterable[str]) -> list[onnx.NodeProto]:
        """The nodes that make `ends`, going no further back than `starts`."""
        return upstream(self.nodes, ends, starts)

    def constants_of(self, nodes: Sequence[onnx.NodeProto]) -> list[onnx.TensorProto]:
        names = dict.fromkeys(name for node in nodes for name in reads(node))
        return [self.constants[name] for name in names if name in self.constants]


def trace(original: Original) -> Trace:
    """The network's graph, with shapes and constants from one run on a black frame."""
    model = compose.add_prefix(_for_one_frame(original), PREFIX)
    graph, entry = model.graph, PREFIX + original.input
    nodes = upstream(graph.node, [output.name for output in graph.output], ())
    used = {name for node in nodes for name in reads(node)} | {output.name for output in graph.output}
    names = [name for node in nodes for name in node.output if name in used]
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    pixels = original.prepare(np.zeros((1, 1, 3), np.uint8))
    values = dict(zip(names, run(open_session(model), names, {entry: pixels}), strict=True)) | {entry: pixels}
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    live, kept = {entry}, []  # the tensors and the nodes that depend on the pixels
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
    """A copy of the network that takes a batch of one, of any size."""
    model = onnx.ModelProto()
    model.CopyFrom(original.model)
    model.ir_version = max(model.ir_version, OLDEST_IR)
    graph = model.graph
    del graph.input[:], graph.value_info[:]
    graph.input.append(helper.make_tensor_value_info(original.input, original.element, [None] * 4))
    if original.batch > 1:  # a fixed batch size is also written into each Reshape
        stored = {tensor.name: tensor for tensor in graph.initializer}
        stored |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
        for name in {node.input[1] for node in graph.node if node.op_type == "Reshape"} & stored.keys():
            shape = numpy_helper.to_array(stored[name]) if stored[name].dims else None
            if shape is not None and shape[0] == original.batch:
                stored[name].CopyFrom(numpy_helper.from_array(np.r_[1, shape[1:]], stored[name].name))
    return model
