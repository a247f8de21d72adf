"""Networks and properties as ONNX and VNN-LIB files."""

import numpy as np
from onnx import helper
from tiny_model import floats, serialised


def write_network(path, network):
    nodes, constants, value = [], {}, "x"
    for k, layer in enumerate(network.layers):
        constants |= {f"w{k}": np.float32(layer.weight.T), f"b{k}": np.float32(layer.bias)}
        nodes.append(helper.make_node("Gemm", [value, f"w{k}", f"b{k}"], [value := f"z{k}"]))
        if not layer.negative_slope.any():
            nodes.append(helper.make_node("Relu", [value], [value := f"h{k}"]))
    ends = [floats("x", [1, network.inputs])], [floats(value, [1, network.outputs])]
    path.write_bytes(serialised(nodes, *ends, **constants))
    return path


def write_property(path, lower, upper, unsafe):
    lines = [f"(declare-const X_{k} Real)" for k in range(len(lower))] + ["(declare-const Y_0 Real)"]
    lines += [
        f"(assert (>= X_{k} {a}))(assert (<= X_{k} {b}))"
        for k, (a, b) in enumerate(zip(lower, upper, strict=True))
    ]
    path.write_text("\n".join([*lines, unsafe]))
    return path


def write_problem(folder, name, problem):
    """Of a problem whose one case is that the one output reaches a limit."""
    (region,) = problem.regions
    unsafe = f"(assert (>= Y_0 {-region.cases[0].limits[0]}))"
    return (
        write_network(folder / f"{name}.onnx", problem.network),
        write_property(folder / f"{name}.vnnlib", region.lower, region.upper, unsafe),
    )
