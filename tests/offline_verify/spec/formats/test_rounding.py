"""The promise in Layer's docstring, against onnxruntime in float32 and against rational arithmetic."""

from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_graphs import Builder, run_onnx

from lapproof.offline_verify.spec.formats.onnx_reader import read_onnx
from lapproof.offline_verify.spec.formats.rerun import compare_with_original
from lapproof.offline_verify.spec.network import ELU, TANH

AFFINE = ["Gemm", "MatMul", "Add", "Sub", "Mul", "Div", "BatchNormalization", "skip", "Concat", "Gather"]
PIECEWISE = ["Relu", "LeakyRelu", "Clip"]
rational = np.frompyfunc(lambda value: Fraction(float(value)), 1, 1)


def to_80_digits(function):
    def apply(value):
        with localcontext() as context:
            context.prec = 80
            return Fraction(function(Decimal(value.numerator) / value.denominator))

    return np.frompyfunc(apply, 1, 1)


sqrt = to_80_digits(Decimal.sqrt)
tanh = to_80_digits(lambda z: 1 - 2 / (1 + (2 * min(z, Decimal(200))).exp()))
elu = to_80_digits(lambda z: z if z > 0 else max(z, Decimal(-400)).exp() - 1)


class RandomGraph:
    """A random graph, and each tensor's exact value at one input."""

    def __init__(self, seed, kinds, spread):
        self.random, self.spread = np.random.default_rng(seed), spread
        self.x = self.numbers(self.random.integers(1, 7))
        self.b = Builder([1, len(self.x)])
        self.values = {"x": rational(self.x)}
        for kind in kinds:
            name, value = self.extend(kind, list(self.values)[-1])
            self.values[name] = value
        self.outputs = list(dict.fromkeys([name, self.earlier()]))

    def numbers(self, *shape):
        sizes = 10.0 ** self.random.uniform(-self.spread, self.spread, shape)
        return (self.random.normal(size=shape) * sizes).astype(np.float32).astype(np.float64)

    def earlier(self):
        return list(self.values)[self.random.integers(len(self.values))]

    def extend(self, kind, name):
        b, z, other = self.b, self.values[name], self.earlier()
        c, size = self.numbers(4, len(z)), self.random.integers(1, 7)
        exact = rational(c)
        matrix = self.numbers(len(z), size) * (self.random.random((len(z), size)) < 0.8)
        match kind:
            case "Gemm":
                alpha, beta, bias = *self.numbers(2), self.numbers(size)
                value = Fraction(alpha) * (z @ rational(matrix)) + Fraction(beta) * rational(bias)
                return b(kind, name, matrix, bias, alpha=alpha, beta=beta), value
            case "MatMul":
                return b(kind, name, matrix), z @ rational(matrix)
            case "Add" | "Sub" | "Mul" | "Div":
                value = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}[kind]
                return b(kind, name, c[0]), value(z, exact[0])
            case "BatchNormalization":
                value = (z - exact[2]) / sqrt(abs(exact[3]) + rational(np.float32(1e-5))) * exact[0] + exact[
                    1
                ]
                return b(kind, name, *c[:3], abs(c[3])), value
            case "skip":
                source = self.values[other]
                if len(source) == len(z):
                    return b("Add", name, other), z + source
                matrix = self.numbers(len(source), len(z))
                return b("Add", b("MatMul", other, matrix), name), z + source @ rational(matrix)
            case "Concat":
                return b(kind, other, name, axis=1), np.concatenate([self.values[other], z])
            case "Gather":
                rows = self.random.integers(len(z), size=size)
                return b(kind, name, rows, axis=1), z[rows]
        return self.activate(kind, name, z)

    def activate(self, kind, name, z):
        low, high = np.sort(self.numbers(2))
        match kind:
            case "Relu":
                return self.b(kind, name), np.maximum(z, Fraction(0))
            case "LeakyRelu":
                return self.b(kind, name, alpha=high), np.where(z > 0, z, z * Fraction(high))
            case "Elu":
                alpha = self.random.choice([1.0, high])
                return self.b(kind, name, alpha=alpha), np.where(z > 0, z, elu(z) * Fraction(alpha))
            case "Selu":
                value = np.where(z > 0, z, elu(z) * Fraction(low)) * Fraction(high)
                return self.b(kind, name, alpha=low, gamma=high), value
            case "Clip":
                return self.b(kind, name, low, high), np.minimum(np.maximum(z, Fraction(low)), Fraction(high))
        return self.b(kind, name), tanh(z) if kind == "Tanh" else (tanh(z / 2) + 1) / 2

    def read(self):
        content = self.b.model(*self.outputs)
        truth = np.concatenate([self.values[name] for name in self.outputs])
        return content, read_onnx(content, "random"), truth


def enclose(network, x, unit):
    """The chain's exact value, and how far the layers' bounds let a run with that unit roundoff stray."""
    h, error = rational(x), rational(0 * x)
    for layer in network.layers:
        g = layer.roundings * unit / (1 - layer.roundings * unit)
        own = g * (rational(layer.weight_magnitude) @ (abs(h) + error) + rational(layer.bias_magnitude))
        error = abs(rational(layer.weight)) @ error + own
        z = rational(layer.weight) @ h + rational(layer.bias)
        h = np.maximum(z, rational(layer.negative_slope) * z)
        for code, curve in ((TANH, tanh), (ELU, elu)):
            h[layer.curve == code] = curve(z[layer.curve == code])
    return h, error


def graphs(kinds):
    lists = st.lists(st.sampled_from(kinds), min_size=1, max_size=9)
    return st.builds(RandomGraph, st.integers(0, 2**32), lists, st.sampled_from([0, 0, 2]))


@settings(max_examples=250)
@given(graphs(AFFINE) | graphs(AFFINE + 2 * PIECEWISE + ["Tanh", "Sigmoid", "Elu", "Selu"]))
def test_bounds_cover_folding_and_onnxruntime(graph):
    content, network, truth = graph.read()
    centre, error = enclose(network, graph.x, Fraction(1, 2**53))
    assert np.all(abs(centre - truth) <= error)
    centre, error = enclose(network, graph.x, Fraction(1, 2**24))
    for optimise in (False, True):
        assert np.all(abs(centre - rational(run_onnx(content, [graph.x], optimise)[0])) <= error)
    compare_with_original(network, lambda x: run_onnx(content, [x])[0], "no false alarm")


@settings(max_examples=400)
@given(graphs(AFFINE + 4 * PIECEWISE))
def test_layers_marked_exact_are_exact(graph):
    _, network, truth = graph.read()
    if all(layer.exact for layer in network.layers):
        assert np.all(enclose(network, graph.x, Fraction(0))[0] == truth)


@given(graphs(AFFINE))
def test_affine_operators_fold_into_one_layer(graph):
    assert len(graph.read()[1].layers) == 1


def float32_bound(b, output, x):
    centre, error = enclose(read_onnx(b.model(output), "test"), np.array(x), Fraction(1, 2**24))
    return centre[0], error[0]


def test_bound_covers_the_worst_order_of_a_sum_and_little_more():
    weights = np.array([1.0] + [2.0**-24] * 100, np.float32)  # each small term is lost in turn
    b = Builder([1, 101])
    centre, error = float32_bound(b, b("MatMul", "x", weights[:, None]), np.ones(101))
    assert np.cumsum(weights, dtype=np.float32)[-1] == 1
    assert centre - 1 <= error < 1.1 * (centre - 1)


def test_bound_covers_a_carried_sum_that_is_fused_into_a_later_one():
    b = Builder([1, 2])
    hidden = b("Relu", b("MatMul", "x", np.array([[0.0] * 100, [1.0] * 100])))
    output = b("Gemm", hidden, np.full((100, 1), 2.0**-24), b("MatMul", "x", [[1.0], [0.0]]))
    first, _ = read_onnx(b.model(output), "test").layers
    assert first.size == 101
    assert first.roundings > 100


@pytest.mark.parametrize(
    ("x", "graph"),
    [
        ([1.0], lambda b: b("Mul", b("Mul", b("Mul", "x", 1e-30), 1e-30), 1e38)),
        ([1e-30], lambda b: b("Mul", b("Mul", "x", 1e-20), 1e38)),
        ([1e-30], lambda b: b("MatMul", b("MatMul", "x", [[1e-20]]), [[1e38]])),
        ([1.0], lambda b: b("Sub", b("Add", "x", 1e8), 1e8)),
        ([1.0], lambda b: b("MatMul", b("Add", b("Mul", "x", [1.0, 0.0]), 1e8), [[1.0], [-1.0]])),
        ([1.0, 1e8], lambda b: b("MatMul", b("MatMul", "x", [[1.0, 0.0], [1.0, 1.0]]), [[1.0], [-1.0]])),
        ([1.0, 1e8], lambda b: b("Sub", b("MatMul", "x", [[1.0], [1.0]]), b("MatMul", "x", [[0.0], [1.0]]))),
    ],
)
def test_bound_covers_a_result_that_underflow_or_cancellation_wipes_out(x, graph):
    b = Builder([1, len(x)])
    output = graph(b)
    centre, error = float32_bound(b, output, x)
    assert run_onnx(b.model(output), np.array([x]), optimise=False) == 0
    assert 0 < centre <= error


@pytest.mark.parametrize(
    "graph",
    [
        lambda b: b("Add", b("Add", "x", 1.0), 1e-30),
        lambda b: b("Add", b("Mul", "x", 1e-30), "x"),
        lambda b: b("Mul", b("Mul", b("Mul", "x", 0.1), 0.7), 0.9),
    ],
)
def test_a_fold_that_rounds_is_not_marked_exact(graph):
    b = Builder([1, 1])
    assert not read_onnx(b.model(graph(b)), "test").layers[0].exact


def test_bound_covers_a_denormal_weight_being_flushed():
    b = Builder([1, 1])
    centre, error = float32_bound(b, b("MatMul", "x", [[1e-40]]), [1e30])
    assert 0 < centre <= error


@pytest.mark.parametrize("kind", ["Tanh", "Sigmoid"])
def test_bound_allows_for_an_inexact_smooth_function(kind):
    z = np.linspace(-25, 25, 2001, dtype=np.float32).astype(np.float64)
    b = Builder([1, len(z)])
    content = b.model(b(kind, "x"))
    network = read_onnx(content, "test")
    last = network.layers[-1]
    assert np.all(last.roundings * 2.0**-24 * last.bias_magnitude >= 2e-6)
    assert np.abs(run_onnx(content, [z])[0] - network(z)).max() < 1e-6


def test_only_terms_that_are_not_zero_count_as_roundings():
    b = Builder([1, 1, 20, 20])
    (layer,) = read_onnx(b.model(b("Conv", "x", np.ones((1, 1, 3, 3)))), "test").layers
    assert 9 <= layer.roundings <= 12


def test_usual_layers_are_exact_even_with_a_denormal_bias():
    b = Builder([1, 2])
    hidden = b("Relu", b("Add", b("MatMul", b("Sub", "x", [0.0, 0.0]), [[0.1], [0.7]]), [1e-45]))
    network = read_onnx(b.model(b("Gemm", hidden, [[0.3]], [0.2])), "test")
    assert [layer.exact for layer in network.layers] == [True, True]
    assert network.layers[0].bias[0] == 2.0**-149
