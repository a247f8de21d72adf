"""Fixed filters beside a backbone that is too narrow to show what the camera does.

A few trained channels answer only to what their own track needed, and can miss blur, glare and a wall. Random
filters answer to colour, edges and texture of every kind, and the monitor learns their ordinary levels.
"""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from lapproof.offline_verify.models.onnx_graph import GraphBuilder
from lapproof.vehicle.model.preprocessing import Preprocessing

NARROW_BELOW = 96  # channels in the early layers
WIDTHS = (32, 48, 48)
_MAP_SIDE = 32  # of the first layer, roughly, so that the cost does not grow with the frame


def add_filters(graph: GraphBuilder, size: Preprocessing) -> list[str]:
    """Add three convolutions on the frame. Returns the names of the logarithms of their channel means."""
    random = np.random.RandomState(0)  # this generator's stream never changes
    value = graph.add("Transpose", graph.add("Cast", "frame", to=TensorProto.FLOAT), perm=[0, 3, 1, 2])
    value = graph.add("Div", value, graph.constant(255))
    means, channels = [], 3
    for number, width in enumerate(WIDTHS):
        weight = random.normal(0, (4.5 * channels) ** -0.5, (width, channels, 3, 3))
        # Most see only contrast. The rest see levels too, each from a threshold of its own.
        contrast = 3 * width // 4
        weight[:contrast] -= weight[:contrast].mean(axis=(2, 3), keepdims=True)
        bias = -weight.sum(axis=(1, 2, 3)) * random.uniform(0.2, 0.8, width) * (number == 0)
        stride = 2 if number else max(1, min(size.width, size.height) // _MAP_SIDE)
        value = graph.add("Relu", graph.convolve(value, weight, bias, stride=stride))
        channels = width
        # In logarithms, a picture with too little detail, such as a wall, is as far out as one with too much.
        mean = graph.channel_means(value, f"means of filters {number}")
        means.append(graph.add("Log", graph.add("Add", mean, graph.constant(1e-3))))
    return means
