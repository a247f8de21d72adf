import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from onnx_graphs import probe_head, run_onnx

from lapproof.offline_verify.spec.formats.vnnlib import read_vnnlib
from lapproof.offline_verify.spec.problem import Disjunct, Region
from lapproof.offline_verify.standalone.onnx_writer import head_for_export
from lapproof.offline_verify.standalone.vnnlib_writer import result_text, write_vnnlib

doubles = st.sampled_from([0.0, 1.0, -1.0]) | st.floats(allow_nan=False, allow_infinity=False)


@st.composite
def cases(draw):
    rows = draw(st.integers(0, 3))
    outputs = draw(arrays(float, (rows, 2), elements=doubles).filter(lambda a: a.any(axis=1).all()))
    inputs = draw(st.none() | arrays(float, (rows, 3), elements=doubles))
    limits, strict = draw(arrays(float, rows, elements=doubles)), draw(arrays(bool, rows))
    return Disjunct(outputs, inputs if inputs is not None and inputs.any() else None, limits, strict)


@given(arrays(float, (2, 3), elements=doubles), st.lists(cases(), min_size=1, max_size=3), st.text())
def test_a_written_property_reads_back_exactly(ends, given_cases, comment):
    region = Region(ends.min(axis=0), ends.max(axis=0), tuple(given_cases))
    (back,) = read_vnnlib(write_vnnlib(region, 2, comment + "\r(assert false)"), "p", 3, 2)
    np.testing.assert_array_equal([back.lower, back.upper], [region.lower, region.upper])
    np.testing.assert_equal([vars(case) for case in back.cases], [vars(case) for case in region.cases])


def test_usual_rows_need_no_sums_and_no_exponents():
    case = Disjunct(np.array([[1.0, 0], [0, -1], [-1, 1]]), None, np.array([1e-7, -2, 0]), np.zeros(3, bool))
    assert write_vnnlib(Region(np.array([-0.5]), np.array([1.0]), (case,)), 2, "why").splitlines() == [
        "; why",
        "(declare-const X_0 Real)",
        "(declare-const Y_0 Real)",
        "(declare-const Y_1 Real)",
        "(assert (>= X_0 -0.5))",
        "(assert (<= X_0 1.0))",
        "(assert (<= Y_0 0.0000001))",
        "(assert (>= Y_1 2.0))",
        "(assert (<= Y_1 Y_0))",
    ]


def test_results_are_in_the_competitions_format():
    assert result_text("unsat") == "unsat\n"
    text = result_text("sat", np.array([0.1, -2], np.float32), np.array([3.5]))
    assert text == "sat\n((X_0 0.10000000149011612)\n (X_1 -2.0)\n (Y_0 3.5))\n"
    with pytest.raises(ValueError, match="counterexample"):
        result_text("sat")
    with pytest.raises(ValueError, match="not one of"):
        result_text("proved")


@pytest.mark.parametrize(
    ("last", "outputs", "is_chain"),
    [("Clip", ["raw", "probe"], True), ("Clip", ["v", "probe"], True), ("Sigmoid", ["probe", "v"], False)],
)
def test_an_exported_head_has_one_output_with_the_named_tensors(last, outputs, is_chain):
    head = probe_head(8, last)
    exported = head_for_export(head.model("v"), outputs)
    graph = onnx.load_from_string(exported).graph
    assert ({node.op_type for node in graph.node} == {"Gemm", "Relu"}) == is_chain
    shapes = [[d.dim_value for d in end.type.tensor_type.shape.dim] for end in (*graph.input, *graph.output)]
    assert shapes == [[1, 8], [1, 2]]
    points = np.random.default_rng(0).normal(size=(30, 8))
    np.testing.assert_allclose(run_onnx(exported, points), run_onnx(head.model(*outputs), points), atol=1e-5)


def test_operators_that_fold_inexactly_are_exported_as_they_are():
    head = probe_head(8)
    exported = head_for_export(head.model(head("Div", "raw", 3.0, name="output")), ["output"])
    assert "Div" in {node.op_type for node in onnx.load_from_string(exported).graph.node}
