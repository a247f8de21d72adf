"""A model small enough to reason about: it averages the frame over a 4 by 4 grid.

`features` are the 48 cell means and `early` the 3 channel means, each from 0 to 1. v is right of the
centre when the right half is the brighter one. Frames of `grey()` are inside both boxes.
"""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from lapproof.monitor.bounds import Bounds
from lapproof.monitor.box import Box
from lapproof.vehicle.model.model import Examples, Model
from lapproof.vehicle.model.preprocessing import Preprocessing

FEATURES = 48
WEIGHTS = np.tile(np.float32([-1, -1, 1, 1]) / 24, 12)


def serialised(nodes, inputs, outputs, **constants):
    tensors = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "tiny", inputs, outputs, tensors)
    return helper.make_model(
        graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]
    ).SerializeToString()


def floats(name, shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def backbone(size=32, early=True, gain=1.0):
    cell = [size // 4] * 2
    nodes = [
        helper.make_node("Cast", ["frame"], ["levels"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["levels"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("AveragePool", ["planes"], ["cells"], kernel_shape=cell, strides=cell),
        helper.make_node("Mul", ["cells", "scale"], ["scaled"]),
        helper.make_node("Flatten", ["scaled"], ["features"]),
        helper.make_node("ReduceMean", ["scaled"], ["early"], axes=[2, 3], keepdims=0),
    ]
    frame = helper.make_tensor_value_info("frame", TensorProto.UINT8, [1, size, size, 3])
    outputs = [floats("features", [1, FEATURES]), floats("early", [1, 3])]
    return serialised(nodes, [frame], outputs[: 1 + early], scale=np.array(gain / 255, np.float32))


def head(weights=WEIGHTS):
    nodes = [helper.make_node("Gemm", ["features", "weights", "bias"], ["v"])]
    inputs, outputs = [floats("features", ["batch", len(weights)])], [floats("v", ["batch", 1])]
    return serialised(nodes, inputs, outputs, weights=weights[:, None], bias=np.float32([0.5]))


def tiny_model(size=32, early=True, gain=1.0, **changes):
    examples = Examples(np.full((2, FEATURES), 0.5, np.float32), np.float32([0.5, 0.5]))
    fields = {
        "backbone": backbone(size, early, gain),
        "head": head(),
        "preprocessing": Preprocessing(size, size),
        "label_kind": "waypoint",
        "bounds": Bounds(
            Box(np.full(FEATURES, 0.3), np.full(FEATURES, 0.7)),
            Box(np.full(3, 0.4), np.full(3, 0.6)) if early else None,
        ),
        "properties": "",
        "trained_on": examples,
        "held_out": examples,
    }
    return Model(**fields | changes)


def grey(level=128, size=32):
    return np.full((size, size, 3), level, np.uint8)


def spotted(size=32):
    """Outside the Flatten box in the top left cell, and inside the early box."""
    image = grey(size=size)
    image[: size // 4, : size // 4] = 255
    return image
