import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lapproof.errors import InputError
from lapproof.offline_verify.testing.sampling.set_file import read_set
from lapproof.offline_verify.testing.sampling.sets import (
    Ball,
    Combination,
    Polytope,
    caveats,
    signed_distances,
)

SQUARE = Polytope([[1, 0], [-2, 0], [0, 3], [0, -1]], [1, 2, 3, 1])


def measure(shape, *points):
    return signed_distances(shape, np.array(points, float)).tolist()


def by_every_set_of_faces(rows, limits, points):
    best = np.full(len(points), np.inf)
    for count in range(1, rows.shape[1] + 1):
        for faces in map(list, itertools.combinations(range(len(rows)), count)):
            moves = (points @ rows[faces].T - limits[faces]) @ np.linalg.pinv(rows[faces]).T
            feasible = ((points - moves) @ rows.T <= limits + 1e-9).all(axis=1)
            best = np.where(feasible, np.minimum(best, np.linalg.norm(moves, axis=1)), best)
    return best


@given(st.integers(0, 10**6), st.integers(1, 4), st.integers(1, 8), st.booleans())
def test_the_distance_outside_a_polytope_is_the_true_one(seed, dimensions, faces, degenerate):
    random = np.random.default_rng(seed)
    rows, slack = random.normal(size=(faces, dimensions)), random.random(faces)
    if degenerate:  # repeated and opposite faces, many through one corner
        rows, slack = np.rint(rows), np.rint(slack)
        rows[~rows.any(axis=1), 0] = 1
    limits, points = (
        rows @ random.integers(-2, 3, dimensions) + slack,
        4 * random.normal(size=(60, dimensions)),
    )
    points = points[(points @ rows.T > limits).any(axis=1)]
    found = signed_distances(Polytope(rows, limits), points)
    assert found == pytest.approx(by_every_set_of_faces(rows, limits, points), rel=1e-7, abs=1e-9)


@pytest.mark.parametrize("size", [0, 1e-5, 0.3, 1e5])
def test_a_high_norm_neither_underflows_nor_overflows(size):
    assert measure(Ball(0, 1e-6, 1000), (size, -size)) == pytest.approx([size * 2**0.001 - 1e-6])


def test_a_square_by_hand():
    assert measure(SQUARE, (0, 0.25), (1, 0), (3, 0), (4, 5)) == pytest.approx([-0.75, 0, 2, 5])
    assert measure(SQUARE, (3e12, 4e12)) == pytest.approx([5e12])


def test_a_class_holds_the_logits_in_which_it_wins():
    found = measure(Polytope.of_class(1, 3), (0, 2, 1), (1, 0, -5), (3, 0, 3))
    assert found == pytest.approx([-(0.5**0.5), 0.5**0.5, 6**0.5])


def test_balls_measure_in_their_own_norm():
    assert [measure(Ball([1, 1], 2, norm), (4, 5))[0] for norm in (1, 2, np.inf)] == [5, 3, 2]


def test_combinations_hold_the_right_points_and_own_up_to_bounds():
    ball, points = Ball([1, 0], 1), [(0.5, 0), (1.5, 0), (-0.5, 0), (3, 0), (0, 0)]
    expected = {"union": [1, 1, 1, 0, 1], "intersection": [1, 0, 0, 0, 1], "difference": [0, 0, 1, 0, 0]}
    for operation, inside in expected.items():
        shape = Combination(operation, [SQUARE, ball])
        assert [distance <= 0 for distance in measure(shape, *points)] == inside
        assert operation in caveats(shape)[0]
    assert not caveats(SQUARE)


def test_points_that_are_not_finite_are_outside():
    assert measure(Polytope([[1, 0]], [0]), (-np.inf, 0), (np.nan, 0), (-1, np.inf)) == [np.inf] * 3


def test_a_file_nests_sets(tmp_path):
    (tmp_path / "set.toml").write_text(
        "difference = [{ union = [{ ball = { centre = 0, radius = 2, norm = inf } },"
        "{ polytope = { rows = [[-1, 0]], limits = [-5] } }] }, { ball = { centre = [0, 0], radius = 1 } }]"
    )
    assert measure(read_set(tmp_path / "set.toml"), (0, 0), (1.75, 1.75), (3, 0), (6, 0)) == [1, -0.25, 1, -1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("polytope = { rows = [[1], [-1]], limits = [0, -1] }", "empty"),
        ("polytope = { rows = [[0, 0]], limits = [1] }", "zeros"),
        ("polytope = { rows = [[1, 0], [1]], limits = [1, 1] }", "one length"),
        ("ball = { centre = 0, radius = 1, norm = nan }", "norm"),
        (
            "union = [{ball = {centre = [0, 0], radius = 1}}, {ball = {centre = [0, 0, 0], radius = 1}}]",
            "dimension",
        ),
        ("", "exactly one"),
    ],
)
def test_a_bad_set_is_refused(tmp_path, text, cause):
    (tmp_path / "set.toml").write_text(text)
    with pytest.raises(InputError, match=rf"set\.toml.*{cause}"):
        read_set(tmp_path / "set.toml")


def test_points_may_be_lists_but_need_a_row_each_and_an_operation_must_exist():
    assert signed_distances(Ball(0, 1), [[0, 0], [3, 4]]).tolist() == [-1, 4]
    with pytest.raises(InputError, match="a row for each"):
        signed_distances(Ball(0, 1), [3, 4])
    with pytest.raises(InputError, match="no operation 'or'"):
        Combination("or", [SQUARE, SQUARE])
