import numpy as np
import pytest
from onnx import numpy_helper
from onnx_graphs import Builder, run_onnx

from lapproof.offline_verify.spec.formats.onnx_reader import OPERATORS, read_onnx


def w(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def shape_chain(b):
    batch = b("Unsqueeze", b("Gather", b("Shape", "x"), 0), [0])
    rest = b("Sub", b("Add", b("Div", b("Mul", b("Shape", "x", start=1, end=2), [7]), [4]), [1]), [3])
    return b("Transpose", b("Reshape", "x", b("Concat", batch, b("Cast", rest, to=7), [-1], axis=0)))


def split(b, *sizes, **attributes):
    first, second = b("Split", "x", *sizes, axis=1, name=["a", "b"], **attributes)
    return b("Concat", b("Relu", second), first, axis=1)


def residual_blocks(b):
    value = b("Relu", b("MatMul", "x", w(4, 5)))
    for width in (3, 6):
        inner = b("MatMul", b("Relu", b("MatMul", value, w(5, width))), w(width, 5))
        value = b("Relu", b("Add", inner, value))
    return value


ROW, IMAGE = [1, 4], [1, 4, 5, 6]
GRAPHS = {  # input shape, graph and, if not 17, the opset
    "gemm": (ROW, lambda b: b("Gemm", "x", w(3, 4), w(3), transB=1, alpha=0.3, beta=-2.0)),
    "gemm transA": ([4, 2], lambda b: b("Gemm", "x", w(4, 3), w(2, 1), transA=1)),
    "gemm weights first": ([2, 4], lambda b: b("Gemm", w(4, 3), "x", transA=1, transB=1)),
    "gemm computed C": (ROW, lambda b: b("Gemm", b("Relu", "x"), w(4, 4), "x", beta=0.5)),
    "matmul vector": ([4], lambda b: b("Add", b("MatMul", "x", w(4, 3)), w(2, 1))),
    "matmul weights first": ([4], lambda b: b("Add", b("MatMul", w(3, 4), "x"), w(3))),
    "matmul by a vector": ([2, 4], lambda b: b("Add", b("MatMul", "x", w(4)), w(2))),
    "matmul batched": ([2, 3, 4], lambda b: b("MatMul", w(5, 3), b("MatMul", "x", w(1, 4, 2)))),
    "matmul to a scalar": ([4], lambda b: b("MatMul", w(4), "x")),
    "arithmetic": (["n", 4], lambda b: b("Div", b("Mul", w(4), b("Sub", w(3, 1), "x")), w(3, 4))),
    "arithmetic on constants": (ROW, lambda b: b("Sub", "x", b("Mul", w(4), 3.0))),
    "twice the same": (ROW, lambda b: b("Sum", "x", "x", b("Neg", b("Abs", "x")))),
    "batch norm": (IMAGE, lambda b: b("BatchNormalization", "x", *w(3, 4), w(4) ** 2, epsilon=0.1)),
    "batch norm flat": (ROW, lambda b: b("BatchNormalization", "x", *w(3, 4), w(4) ** 2 / 1e3)),
    "conv": (IMAGE, lambda b: b("Conv", "x", w(3, 4, 2, 3), w(3), pads=[1, 0, 2, 1], strides=[2, 1])),
    "conv groups": (IMAGE, lambda b: b("Conv", "x", w(6, 2, 2, 2), group=2, dilations=[2, 3])),
    "conv upper": (IMAGE, lambda b: b("Conv", "x", w(2, 4, 2, 3), auto_pad="SAME_UPPER", strides=[1, 2])),
    "conv lower": (IMAGE, lambda b: b("Conv", "x", w(2, 4, 2, 3), auto_pad="SAME_LOWER", strides=[1, 2])),
    "conv 1d": ([1, 2, 7], lambda b: b("Conv", "x", w(3, 2, 3), auto_pad="VALID")),
    "pool": (IMAGE, lambda b: b("AveragePool", "x", kernel_shape=[3, 2], pads=[1, 1, 1, 0], strides=[2, 2])),
    "pool with pad": (
        IMAGE,
        lambda b: b("AveragePool", "x", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    ),
    "global pool": (IMAGE, lambda b: b("Flatten", b("GlobalAveragePool", "x"))),
    "mean": (IMAGE, lambda b: b("Sub", "x", b("ReduceMean", "x", axes=[-1, 1]))),
    "sum": (IMAGE, lambda b: b("Transpose", b("ReduceSum", "x", [2], keepdims=0))),
    "leaky": (ROW, lambda b: b("LeakyRelu", b("LeakyRelu", "x"), alpha=0.3)),
    "leaky past 1": (ROW, lambda b: b("LeakyRelu", "x", alpha=2.5)),
    "prelu": (ROW, lambda b: b("PRelu", "x", [0.1, -0.5, 0.0, 1.5])),
    "clip": (ROW, lambda b: b("Clip", "x", -0.3, 0.6)),
    "clip below": (ROW, lambda b: b("Clip", "x", -0.3)),
    "clip above": (ROW, lambda b: b("Clip", "x", "", 0.6)),
    "clip nothing": (ROW, lambda b: b("Clip", "x")),
    "clip attributes": (ROW, lambda b: b("Clip", "x", min=-0.2, max=3.4028234e38), 9),
    "min and max": (ROW, lambda b: b("Min", b("Max", w(4), "x"), 0.5)),
    "elu": (ROW, lambda b: b("Add", b("Elu", b("Elu", "x"), alpha=0.3), b("Selu", "x"))),
    "smooth": (ROW, lambda b: b("Add", b("Sigmoid", b("Tanh", "x")), b("Relu", "x"))),
    "activation of a constant": (ROW, lambda b: b("Add", "x", b("Relu", w(4)))),
    "harmless": (ROW, lambda b: b("Cast", b("Dropout", b("Identity", "x"), 0.5, False), to=1)),
    "constant": (
        ROW,
        lambda b: b("Mul", "x", b("Constant", value=numpy_helper.from_array(np.float32(w(4))))),
    ),
    "constant floats": (ROW, lambda b: b("Mul", "x", b("Constant", value_floats=[1.0, 2.0, 0.1, -4.0]))),
    "constant of shape": (ROW, lambda b: b("Concat", b("ConstantOfShape", [1, 2]), "x", axis=-1)),
    "transpose": (IMAGE, lambda b: b("Transpose", "x", perm=[0, 2, 3, 1])),
    "reshape": (IMAGE, lambda b: b("Transpose", b("Reshape", "x", [0, -1, 0, 2]))),
    "flatten": (IMAGE, lambda b: b("Transpose", b("Flatten", "x", axis=-2))),
    "squeeze": (IMAGE, lambda b: b("Add", b("Unsqueeze", b("Squeeze", "x"), [-1, 1]), w(2))),
    "squeeze attributes": (ROW, lambda b: b("Unsqueeze", b("Squeeze", "x", axes=[0]), axes=[1]), 11),
    "expand": (ROW, lambda b: b("Expand", "x", [3, 1])),
    "gather": (IMAGE, lambda b: b("Gather", "x", [[0, -1], [2, 2]], axis=2)),
    "slice": (IMAGE, lambda b: b("Slice", "x", [1, -1], [2**63 - 1, -(2**63)], [1, -1], [2, -2])),
    "slice attributes": (IMAGE, lambda b: b("Slice", "x", starts=[0, 1], ends=[1, -1]), 9),
    "split evenly": (ROW, split),
    "split by sizes": (ROW, lambda b: split(b, [1, 3])),
    "split unevenly": ([1, 5], lambda b: split(b, num_outputs=2), 18),
    "pad": (IMAGE, lambda b: b("Pad", "x", [0, 0, 1, 2, 0, 1, 0, 1], 0.7)),
    "pad attributes": (ROW, lambda b: b("Pad", "x", pads=[0, 1, 1, 0]), 9),
    "shape chain": (["n", 3, 4], shape_chain),
    "residual blocks": (ROW, residual_blocks),
}


def build(name):
    shape, graph, *opset = GRAPHS[name]
    builder = Builder(shape, *opset)
    return builder, graph(builder)


@pytest.mark.parametrize("name", GRAPHS)
def test_operator_matches_onnxruntime(name):
    builder, output = build(name)
    content = builder.model(output)
    network = read_onnx(content, name)
    points = w(20, network.inputs).astype(np.float32).astype(np.float64)
    expected = run_onnx(content, points)
    assert network(points).shape == expected.shape
    np.testing.assert_allclose(network(points), expected, rtol=1e-5, atol=1e-5)
    assert np.all(network.layers[-1].negative_slope == 1)
    assert not network.layers[-1].is_smooth.any()
    assert all(np.all((layer.negative_slope >= 0) & (layer.negative_slope <= 1)) for layer in network.layers)


def test_every_supported_operator_is_tried():
    assert {node.op_type for name in GRAPHS for node in build(name)[0].nodes} == set(OPERATORS)
