import numpy as np
import pytest
import torch
from onnx_graphs import Builder, run_onnx

from lapproof.errors import InputError
from lapproof.offline_verify.testing.explore.operators import OPERATORS
from lapproof.offline_verify.testing.explore.torch_graph import TorchGraph

SHAPE = (1, 4, 7, 6)
CPU = torch.device("cpu")


def normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape)


def positive(b):
    return b("Add", b("Abs", "x"), 0.5)


def rounded(b, *parameters, **axis):
    return b("DequantizeLinear", b("QuantizeLinear", "x", *parameters, **axis), *parameters, **axis)


UNARY = "Abs Atan Dropout Elu Erf Exp Flatten GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish Identity"
UNARY += " LeakyRelu LogSoftmax Neg Relu Selu Sigmoid Softmax Softplus Squeeze Tanh Transpose"
CASES = {
    **{name: lambda b, name=name: b(name, "x") for name in UNARY.split()},
    **{name: lambda b, name=name: b(name, positive(b)) for name in ("Log", "Reciprocal", "Sqrt")},
    **{
        name: lambda b, name=name: b(name, positive(b), normal(4, 1, 1))
        for name in ("Add", "Div", "Max", "Min", "Mul", "Pow", "Sub", "Sum")
    },
    **{
        name: lambda b, name=name: b(name, "x", axes=[1, -1], keepdims=0)
        for name in ("ReduceMax", "ReduceMean")
    },
    "ReduceSum": lambda b: b("ReduceSum", "x", [2]),
    "PRelu": lambda b: b("PRelu", "x", normal(4, 1, 1)),
    "Gelu 20": lambda b: b("Gelu", "x", approximate="tanh"),
    "Softmax 11": lambda b: b("Softmax", "x", axis=2),
    "ArgMax": lambda b: b("Cast", b("ArgMax", "x", axis=1), to=1),
    "Conv in groups": lambda b: b(
        "Conv", "x", normal(6, 2, 3, 2), group=2, pads=[0, 1, 2, 1], strides=[2, 1]
    ),
    "Conv dilated": lambda b: b("Conv", "x", normal(3, 4, 2, 2), normal(3), dilations=[2, 2], pads=[1] * 4),
    "Conv upper": lambda b: b("Conv", "x", normal(3, 4, 3, 3), auto_pad="SAME_UPPER", strides=[2, 2]),
    "Conv lower": lambda b: b("Conv", "x", normal(3, 4, 2, 2), auto_pad="SAME_LOWER"),
    "Conv on a line": lambda b: b("Conv", b("Reshape", "x", [0, 0, -1]), normal(3, 4, 5)),
    "MaxPool": lambda b: b("MaxPool", "x", kernel_shape=[3, 3], strides=[2, 2], pads=[0, 0, 1, 1]),
    "MaxPool ceil": lambda b: b("MaxPool", "x", kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    "AveragePool": lambda b: b("AveragePool", "x", kernel_shape=[3, 3], pads=[1] * 4),
    "AveragePool padded": lambda b: b(
        "AveragePool", "x", kernel_shape=[3, 2], pads=[1] * 4, count_include_pad=1
    ),
    "BatchNormalization": lambda b: b(
        "BatchNormalization", "x", *normal(3, 4), np.arange(1.0, 5), epsilon=0.1
    ),
    "Clip": lambda b: b("Clip", "x", "", 0.5),
    "Clip 10": lambda b: b("Clip", "x", min=-0.3, max=0.2),
    "Gemm": lambda b: b(
        "Gemm", b("Flatten", "x", axis=3), normal(28, 2), normal(2), transA=1, alpha=2.0, beta=0.5
    ),
    "MatMul": lambda b: b("MatMul", "x", normal(6, 3)),
    "Gather": lambda b: b("Gather", "x", [[2, -1], [0, 0]], axis=-2),
    "Concat": lambda b: b("Concat", "x", normal(1, 2, 7, 6), axis=1),
    "Slice": lambda b: b("Slice", "x", [-1, 1], [-(2**63), 2**63 - 1], [1, 3], [-1, 2]),
    "Slice 9": lambda b: b("Slice", "x", starts=[0, 1], ends=[1, 3]),
    "Split": lambda b: b("Split", "x", [1, 3], axis=1, name=["one", "three"])[1],
    "Split evenly": lambda b: b("Split", "x", axis=3, name=["left", "right"])[1],
    "Pad": lambda b: b("Pad", "x", [0, 0, 1, 2, 0, 1, 0, 3], 0.5),
    "Pad reflected": lambda b: b("Pad", "x", [0, 0, 1, 2, 0, 0, 2, 1], mode="reflect"),
    "Unsqueeze": lambda b: b("Squeeze", b("Unsqueeze", "x", [-1, 1]), [0]),
    "Expand": lambda b: b("Expand", "x", [2, 1, 1, 1]),
    "Where": lambda b: b("Where", normal(7, 6) > 0, "x", 1.5),
    "Shape": lambda b: b("Reshape", "x", b("Concat", b("Div", b("Shape", "x", start=3), [2]), [-1], axis=0)),
    "QDQ with no zero point": lambda b: rounded(b, 0.007),
    "QDQ unsigned": lambda b: rounded(b, 0.007, np.uint8(100)),
    "QDQ by channel": lambda b: rounded(b, [0.007, 0.1, 0.3, 0.02], np.int8([0, -9, 5, 90]), axis=-3),
    "Constant": lambda b: b("Mul", "x", b("Constant", value_float=3.0)),
}


def built(name):
    version = name.split()[-1]
    b = Builder(list(SHAPE), opset=int(version) if version.isdecimal() else 17)
    output = CASES[name](b)
    return b.proto(output), output


@pytest.mark.parametrize("name", CASES)
def test_a_batch_in_torch_gives_what_onnxruntime_gives_for_each(name):
    (network, output), points = built(name), normal(3, *SHAPE).astype(np.float32)
    graph, batch = TorchGraph(network, [output], CPU), torch.tensor(points, requires_grad=True)
    results = torch.vmap(graph)(batch)[output].flatten(1)
    expected = run_onnx(network.SerializeToString(), points)
    np.testing.assert_allclose(results.detach(), expected, rtol=1e-4, atol=1e-5)
    assert torch.autograd.grad(results[0].square().sum(), batch)[0].flatten(1).any(1).tolist() == [1, 0, 0]


def test_every_operator_has_a_case():
    assert {node.op_type for name in CASES for node in built(name)[0].graph.node} == {*OPERATORS, "Constant"}


def test_missing_operators_are_named_unless_the_answer_does_not_need_them():
    b = Builder([1, 4])
    network = b.proto(b("Relu", "x", name="y"), b("Round", b("Sin", "x"), name="z"))
    assert TorchGraph(network, ["y"], CPU)(-torch.ones(1, 4))["y"].sum() == 0
    with pytest.raises(InputError, match="operators Round, Sin,"):
        TorchGraph(network, ["z"], CPU)
