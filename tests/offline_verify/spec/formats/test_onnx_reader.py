import contextlib

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper
from onnx_graphs import Builder, probe_head, run_onnx

from lapproof.errors import InputError
from lapproof.offline_verify.spec.formats import onnx_reader
from lapproof.offline_verify.spec.formats import symbolic as layering
from lapproof.offline_verify.spec.formats.onnx_reader import final_clamp, read_onnx


def sizes(builder, *outputs):
    content = builder.model(*outputs)
    network = read_onnx(content, "test")
    points = np.random.default_rng(0).normal(size=(5, network.inputs))
    np.testing.assert_allclose(network(points), run_onnx(content, points), rtol=1e-4, atol=1e-4)
    return [layer.size for layer in network.layers]


def test_a_head_carries_only_the_probes_value():
    head = probe_head()
    network = read_onnx(head.model("v"), "head", ["raw", "probe"])
    assert [layer.size for layer in network.layers] == [33, 17, 2]
    assert [int(layer.negative_slope.sum()) for layer in network.layers] == [1, 1, 2]
    assert all(layer.exact for layer in network.layers)
    points = np.random.default_rng(0).normal(size=(5, 256))
    np.testing.assert_allclose(network(points), run_onnx(head.model("raw", "probe"), points), atol=1e-5)


@pytest.mark.parametrize(("inputs", "waist", "carried"), [(3, 9, 3), (20, 2, 2), (20, 30, 8)])
def test_a_branch_is_carried_where_it_is_narrowest(inputs, waist, carried):
    b = Builder([1, inputs])
    branch = b("MatMul", b("MatMul", "x", np.ones((inputs, waist))), np.ones((waist, 8)))
    assert sizes(b, b("Add", branch, b("Relu", b("MatMul", "x", np.ones((inputs, 8)))))) == [8 + carried, 8]


def test_two_branches_from_one_narrow_tensor_carry_it_once():
    b = Builder([1, 4])
    first, second = (b("MatMul", "x", np.full((4, 3), value)) for value in (1.0, 2.0))
    assert sizes(b, first, second, b("Relu", "x")) == [8, 10]


def test_parallel_branches_share_layers():
    b = Builder([1, 4])
    assert sizes(b, b("Add", b("Relu", b("Tanh", "x")), b("Tanh", b("Relu", "x")))) == [8, 8, 4]


def test_operators_that_the_named_tensors_do_not_need_are_ignored():
    b = Builder([1, 2])
    content = b.model(b("Softmax", b("Neg", "x", name="logits")))
    assert read_onnx(content, "test", ["logits", "x"])(np.array([1.0, 2.0])).tolist() == [-1, -2, 1, 2]
    with pytest.raises(InputError, match="no tensor named 'logit'"):
        read_onnx(content, "test", ["logit"])


def test_old_style_files_are_read():
    """Initializers listed as inputs, numbers stored as fields, nodes out of order."""
    b = Builder([1, 2])
    model = b.proto(b("Relu", b("Reshape", b("Mul", "x", "k"), "shape")))
    model.graph.initializer.append(helper.make_tensor("k", onnx.TensorProto.FLOAT, [2], [0.5, -3]))
    model.graph.initializer.append(helper.make_tensor("shape", onnx.TensorProto.INT64, [1], [-1]))
    model.graph.input.insert(0, helper.make_tensor_value_info("k", onnx.TensorProto.FLOAT, [2]))
    model.graph.node.reverse()
    assert read_onnx(model.SerializeToString(), "test")(np.array([4.0, -1.0])).tolist() == [2, 3]


def test_float64_weights_keep_every_digit():
    b = Builder([1, 1], dtype=np.float64)
    (layer,) = read_onnx(b.model(b("Gemm", "x", [[0.1]], [5e-324])), "test").layers
    assert (layer.weight[0, 0], layer.bias[0], layer.exact) == (0.1, 5e-324, True)


@pytest.mark.parametrize(
    ("last", "expected"),
    [("Clip", ("raw", 0, 1, True)), ("Sigmoid", ("raw", 0, 1, False)), ("Tanh", ("raw", -1, 1, False))],
)
def test_final_clamp_is_found(last, expected):
    content = probe_head(4, last).model("v")
    assert final_clamp(content, "v") == expected
    assert final_clamp(content, "raw") is None


def test_final_clamp_reads_open_ends_and_skips_computed_ones():
    b = Builder([1, 1], opset=9)
    assert final_clamp(b.model(b("Clip", "x", max=2.0, name="v")), "v") == ("x", -np.inf, 2, True)
    b = Builder([1])
    assert final_clamp(b.model(b("Clip", "x", b("Neg", "x"), name="v")), "v") is None


def doubled(b, times):
    value = "x"
    for _ in range(times):
        value = b("Add", value, value)
    return value


def stacked(b, kind, times, *operands):
    value, names = "x", [b.tensor(operand) for operand in operands]
    for _ in range(times):
        value = b(kind, value, *names)
    return value


@pytest.mark.parametrize(
    ("shape", "graph", "message"),
    [
        ([1, 2], lambda b: b("Softmax", b("Erf", "x")), "unsupported operator: Erf, Softmax"),
        ([1, 2], lambda b: b("Relu", "x", domain="mine"), "unsupported operator: mine.Relu"),
        ([1, 2], lambda b: b("Mul", "x", "x"), "the Mul .* computed"),
        ([1, 2], lambda b: b("Div", 1.0, "x"), "the Div .* computed"),
        ([2, 2], lambda b: b("MatMul", "x", "x"), "the MatMul .* computed"),
        ([1, 2], lambda b: b("MatMul", "x", np.ones((3, 2))), "does not fit"),
        ([1, 2], lambda b: b("Add", "x", [1.0, np.nan]), "NaN or infinite"),
        ([1, 1], lambda b: b("MatMul", "x", [[np.inf]]), "NaN or infinite"),
        ([1, 2], lambda b: b("Div", "x", 0.0), "divides by zero"),
        ([1, 1], lambda b: stacked(b, "Mul", 9, 1e38), "overflow"),
        ([1, 2], lambda b: b("Add", "x", [1.0, 1.0], broadcast=1, axis=0), "argument 'axis'"),
        ([1, 2], lambda b: b("Cast", "x", to=10), "only casts to float32"),
        ([1, 2], lambda b: b("Cast", "x", to=7), "only casts to float32"),
        ([1, 2], lambda b: b("Dropout", "x", 0.5, True), "training"),
        ([1, 1], lambda b: b("BatchNormalization", "x", *np.ones((4, 1)), training_mode=1), "inference"),
        ([1, 1], lambda b: b("BatchNormalization", "x", *np.ones((3, 1)), [-1.0]), "variance"),
        ([1, 2], lambda b: b("Clip", "x", 1.0, 0.0), "empty range"),
        ([1, 2], lambda b: b("Pad", "x", [0, 1, 0, 1], mode="edge"), "'edge'"),
        ([1, 1, 5], lambda b: b("AveragePool", "x", kernel_shape=[2], ceil_mode=1), "ceil_mode"),
        ([1, 2], lambda b: b("Add", "x", "loop", name="loop"), "depends on itself"),
        ([1, 2], lambda b: b("Relu", "x", name="x"), "one name to two"),
        ([1, "width"], lambda b: b("Relu", "x"), "no fixed shape"),
        ([1, 3, 224, 224], lambda b: b("Conv", "x", np.ones((8, 3, 3, 3))), "the limit is"),
        ([1, 2**40], lambda b: b("Relu", "x"), "the limit is"),
        ([1, 10_000], lambda b: b("Relu", "x"), "the limit is"),
        ([1, 1], lambda b: b("Expand", "x", [2**20, 2**20]), "the limit is"),
        ([1, 1], lambda b: stacked(b, "Relu", 200), "more than 200 layers"),
        ([1, 1], lambda b: stacked(b, "Identity", 10_001), "more than 10000 operators"),
        ([1, 4000], lambda b: b("Concat", *(b("Relu", "x") for _ in range(2)), axis=1), "the limit is"),
        ([1, 1], lambda b: doubled(b, 30), "sums too long"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(shape, graph, message):
    b = Builder(shape)
    with pytest.raises(InputError, match=f"^bad.onnx: .*{message}"):
        read_onnx(b.model(graph(b)), "bad.onnx")


@pytest.mark.parametrize("module", [layering, onnx_reader])
def test_many_matrices_count_against_one_limit(module, monkeypatch):
    monkeypatch.setattr(module, "MAX_NUMBERS", 1000)
    b = Builder([1, 10])
    with pytest.raises(InputError, match="multiplies out to over 1,000 numbers"):
        read_onnx(b.model(stacked(b, "MatMul", 11, np.eye(10))), "test")


def test_float16_and_second_inputs_are_refused():
    b = Builder([1, 2], dtype=np.float16)
    with pytest.raises(InputError, match="neither float32"):
        read_onnx(b.model(b("Relu", "x")), "test")
    with pytest.raises(InputError, match="float16"):
        read_onnx(b.model(b("Add", "x", 1.0)), "test")
    b = Builder([1, 2])
    model = b.proto(b("Add", "x", "y"))
    model.graph.input.append(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1, 2]))
    with pytest.raises(InputError, match="has 2 inputs"):
        read_onnx(model.SerializeToString(), "test")


def test_external_weights_are_read_only_from_the_models_folder(tmp_path):
    path = tmp_path / "model" / "head.onnx"
    path.parent.mkdir()
    head, x = probe_head(4), np.ones(4)
    onnx.save(head.proto("raw"), path, save_as_external_data=True, location="___w", size_threshold=0)
    content = path.read_bytes()
    assert read_onnx(content, str(path))(x) == read_onnx(head.model("raw"), "inline")(x)
    (path.parent / "___w").rename(tmp_path / "w")
    with pytest.raises(InputError, match="missing"):
        read_onnx(content, str(path))
    with pytest.raises(InputError, match="outside its own folder"):
        read_onnx(content.replace(b"___w", b"../w"), str(path))
    (path.parent / "___w").symlink_to(tmp_path / "w")
    with pytest.raises(InputError, match="outside its own folder"):
        read_onnx(content, str(path))


@pytest.mark.parametrize("content", [b"", b"not a model", probe_head(4).model("v")[:500]])
def test_other_and_truncated_files_are_refused(content):
    with pytest.raises(InputError, match="not an ONNX file"):
        read_onnx(content, "test")


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_file_is_refused_or_read_as_onnxruntime_reads_it(data):
    b = Builder([1, 2])
    hidden = b("LeakyRelu", b("Gemm", "x", [[1.0, 2.0], [3.0, -4.0]], [0.5, 1.0], transB=1), alpha=0.5)
    content = bytearray(b.model(b("Concat", hidden, "x", axis=1)))
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    try:
        network = read_onnx(bytes(content), "test")
    except InputError:
        return
    x = np.linspace(0.5, 0.75, network.inputs)[None]
    ours = theirs = network(x)
    with contextlib.suppress(Exception):  # onnxruntime refuses more, and `load_problem` then does too
        theirs = run_onnx(bytes(content), x)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
