import itertools
import operator
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lapproof.errors import InputError
from lapproof.offline_verify.spec.formats.vnnlib import read_vnnlib

NAMES = ["X_0", "X_1", "Y_0", "Y_1"]
DECLARED = "".join(f"(declare-const {name} Real)\n" for name in NAMES)
BOX = "(assert (and (<= -1 X_0 1) (<= -1 X_1 1)))\n"
RELATIONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt, "=": operator.eq}


def read(text, box=BOX):
    return read_vnnlib(DECLARED + box + text, "p.vnnlib", 2, 2)


def rows(case):
    return np.column_stack([case.outputs, case.limits]).tolist()


def is_unsafe(regions, x, y):
    def meets(case):
        sums = case.outputs @ y + (0 if case.inputs is None else case.inputs @ x)
        return np.all(np.where(case.strict, sums < case.limits, sums <= case.limits))

    return any(np.all((r.lower <= x) & (x <= r.upper)) and any(map(meets, r.cases)) for r in regions)


def evaluate(tree, values):
    if isinstance(tree, str):
        return values[tree] if tree in values else Fraction(tree)
    head, (first, *rest) = tree[0], [evaluate(part, values) for part in tree[1:]]
    match head:
        case "and" | "or":
            return (all if head == "and" else any)([first, *rest])
        case "not":
            return not first
        case "+":
            return first + sum(rest)
        case "-":
            return first - sum(rest) if rest else -first
        case "*" | "/":
            return first * rest[0] if head == "*" else first / rest[0]
    return all(RELATIONS[head](*pair) for pair in itertools.pairwise([first, *rest]))


def written(tree):
    return tree if isinstance(tree, str) else f"({' '.join(map(written, tree))})"


def applied(heads, parts, least, most):
    arguments = st.lists(parts, min_size=least, max_size=most)
    return st.builds(lambda head, rest: (head, *rest), st.sampled_from(heads), arguments)


numbers = st.sampled_from(["0", "1", "-1", "0.5", "-.5", "2e0", "+0.25"])  # all exact in binary
terms = st.recursive(
    st.sampled_from(NAMES) | numbers,
    lambda inner: (
        applied(["+", "-"], inner, 1, 3)
        | st.tuples(st.just("*"), numbers, inner)
        | st.tuples(st.sampled_from("*/"), inner, st.just("-2"))
    ),
    max_leaves=3,
)
comparisons = applied(list(RELATIONS), terms, 2, 3) | st.tuples(
    st.sampled_from(list(RELATIONS)), st.sampled_from(NAMES), numbers
)
formulas = st.recursive(
    comparisons,
    lambda inner: applied(["and", "or"], inner, 1, 3) | st.tuples(st.just("not"), inner),
    max_leaves=6,
)
GRID = np.array(list(itertools.product([-1, -0.5, 0, 0.25, 0.5, 1, 2], repeat=4)))


@settings(max_examples=300)
@given(st.lists(formulas, min_size=1, max_size=2), st.integers(0, 1000))
def test_regions_hold_exactly_the_points_that_meet_the_formula(assertions, seed):
    try:
        regions = read("".join(f"(assert {written(tree)})" for tree in assertions))
    except InputError as error:
        if "is above its upper" in str(error):
            return
        regions = () if "contradict" in str(error) else pytest.fail(str(error))
    for point in np.random.default_rng(seed).choice(GRID, 40):
        values = dict(zip(NAMES, map(Fraction, point), strict=True))
        expected = np.abs(point[:2]).max() <= 1 and all(evaluate(tree, values) for tree in assertions)
        assert is_unsafe(regions, point[:2], point[2:]) == expected, point


def test_a_variable_twice_in_one_constraint_is_added_up():
    (region,) = read("(assert (<= (+ Y_0 Y_0 (* 0.1 Y_1) (* 0.2 Y_1)) (- 3 Y_0)))")
    assert rows(region.cases[0]) == [[3, 0.3, 3]]  # not 0.1 + 0.2 in doubles
    assert rows(read("(assert (<= Y_0 Y_0))")[0].cases[0]) == []
    assert rows(read("(assert (< Y_0 Y_0))")[0].cases[0]) == [[0, 0, -1]]


def test_an_assert_after_an_or_applies_to_each_alternative():
    (region,) = read("(assert(or(and(<= Y_0 1))(and(<= Y_0 2))))(assert(>= Y_1 5))(assert (<= X_0 0.5))")
    assert [sorted(rows(case)) for case in region.cases] == [[[0, -1, -5], [1, 0, limit]] for limit in (1, 2)]
    assert region.upper.tolist() == [0.5, 1]


def test_inputs_can_be_fixed_scaled_and_tied_together():
    (region,) = read("(assert (= X_0 0.1)) (assert (>= (* -4 X_1) 1)) (assert (<= X_0 (+ X_1 Y_1)))")
    assert (region.lower.tolist(), region.upper.tolist()) == ([0.1, -1], [0.1, -0.25])
    assert (region.cases[0].inputs.tolist(), rows(region.cases[0])) == ([[1, -1]], [[0, -1, 0]])


def test_cases_with_equal_boxes_share_a_region_and_empty_ones_are_dropped():
    regions = read(
        "(assert (or (and (<= X_0 0) (<= Y_0 1)) (<= Y_0 2) (and (>= 0.0 X_0) (<= Y_0 3)) (>= X_1 7)))"
    )
    assert [[case.limits[0] for case in region.cases] for region in regions] == [[1, 3], [2]]
    assert all(case.inputs is None for region in regions for case in region.cases)


def test_thousands_of_alternatives_over_784_inputs():
    text = "".join(f"(declare-const X_{i} Real)(assert (<= 0 X_{i} {i}))" for i in range(784))
    alternatives = "".join(f"(and (>= Y_0 {i}) (<= Y_0 {i}.5))" for i in range(5000))
    (region,) = read_vnnlib(f"{text}(declare-const Y_0 Real)(assert (or {alternatives}))", "p", 784, 1)
    assert region.upper.tolist() == list(range(784))
    assert [case.limits[1] for case in region.cases] == [i + 0.5 for i in range(5000)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(assert (>= X_0 2))", "lower bound of X_0, 2.0, is above its upper bound, 1.0"),
        ("(assert (>= X_0 1.00000000000000000001))", "is above its upper"),
        ("(assert (or (and (>= X_1 0.5) (<= X_1 0.4)) (<= Y_0 0)))", "lower bound of X_1"),
        ("(assert (or (>= X_0 2) (<= X_0 -2)))", "contradict"),
        ("(declare-const X_2 Real)", "declares 3 inputs, but the network has 2"),
        ("(declare-const Y_7 Real)", "declares 3 outputs, but the network has 2"),
        ("(declare-const speed Real)", "declares speed"),
        ("(assert (<= Y_2 0))", "Y_2 is no finite number or declared variable"),
        ("(assert (<= Y_0 nan))", "nan is no finite number"),
        ("(assert (<= Y_0 0,5))", "0,5 is no finite number"),
        ("(assert (<= Y_0 1e999999999))", "is no finite number"),
        ("(assert (<= Y_0 1e400))", "outside the range of doubles"),
        ("(assert (<= (* 1e-400 Y_0) 0))", "outside the range of doubles"),
        (f"(assert (<= Y_0 (* {'1e999 ' * 9})))", "bits"),
        ("(assert (<= (* Y_0 Y_1) 0))", "not linear"),
        ("(assert (<= (/ Y_0 0) 0))", "other than zero"),
        ("(assert (<= (/ Y_0 2 0) 0))", "other than zero"),
        ("(assert (<= (/ Y_0 2 Y_1) 0))", "divide by a constant"),
        ("(assert (<= (abs Y_0) 0))", r"cannot read the term \(abs Y_0\)"),
        ("(assert (xor true false))", r"cannot read \(xor"),
        ("(assert (<= Y_0 0) (<= Y_1 0))", r"cannot read \(assert"),
        ("(assert (or))", r"cannot read \(or"),
        ("(vnnlib-version <2.0>)", "VNN-LIB 1.0"),
        ("(assert (<= Y_0 0)", "never closed"),
        ("(assert (<= Y_0 0)))", "too many"),
        ("(" * 300, "nest more than"),
        ("(assert (or (<= Y_0 0) (<= Y_1 0)))" * 40, "more than 100000 cases"),
        ("(assert (or (<= Y_0 0) (<= Y_1 0)))" * 16 + "(assert (<= Y_0 1))" * 99, "inequalities"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_property_is_refused(text, message):
    with pytest.raises(InputError, match=f"^p.vnnlib: .*{message}"):
        read(text)


def test_an_input_must_be_bounded_in_every_alternative():
    with pytest.raises(InputError, match="X_1 has no upper bound"):
        read("(assert (or (<= X_1 1) (<= Y_0 0)))", box="(assert (<= 0 X_0 1))(assert (>= X_1 0))")


def test_the_deepest_nesting_allowed_is_read():
    (region,) = read("(assert " + "(or (<= Y_0 0) (and (<= Y_1 0) " * 98 + "true" + "))" * 98 + ")")
    assert len(region.cases) == 99


def test_division_takes_any_number_of_divisors_from_the_left():
    text = "(declare-const X_0 Real)(declare-const Y_0 Real)(assert (<= -1 (/ X_0 2 -2) (/ 12 3 2)))"
    (region,) = read_vnnlib(text, "p", 1, 1)
    assert (region.lower.tolist(), region.upper.tolist()) == ([-8], [4])
