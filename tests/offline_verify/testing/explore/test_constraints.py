import contextlib

import numpy as np
from explored import within_limits
from hypothesis import given
from hypothesis import strategies as st

from lapproof.offline_verify.testing.explore.constraints import WALKS
from lapproof.offline_verify.testing.explore.options import PICTURE_CONSTRAINTS, ExploreOptions

shares = st.floats(0.001, 1)


def candidates(name, seed, options, gradient, steps=8):
    walk, made = WALKS[name](seed, gradient(), options, np.random.default_rng(0)), []
    with contextlib.suppress(StopIteration):
        for step in range(steps):
            made.append(walk.send(gradient() if step else None))
    return made


@given(
    st.integers(1, 130),
    st.integers(1, 130),
    st.integers(1, 255),
    shares,
    shares,
    st.integers(1, 255),
    st.sampled_from([0, 1e-20, 1, 1e20]),
)
def test_no_gradient_takes_a_picture_past_its_limit(height, width, brightness, rectangle, dirt, step, size):
    random = np.random.default_rng(height)
    seed = random.integers(0, 256, (height, width, 3), np.uint8)
    limits, original = {"brightness": brightness, "rectangle": rectangle, "dirt": dirt}, seed.copy()
    for name in PICTURE_CONSTRAINTS:
        options = ExploreOptions(step=step, **limits)
        for made in candidates(
            name, seed, options, lambda: (size * random.normal(size=seed.shape)).astype("f4")
        ):
            assert within_limits(name, original, made, **limits)
    assert np.array_equal(seed, original)


def test_each_change_climbs_a_linear_objective_to_its_limit():
    seed, gradient = np.full((120, 160, 3), 100, np.uint8), np.full((120, 160, 3), 0.01, np.float32)
    gradient[60:, 80:] = -1  # darkening the lower right quarter pays

    def last(name):
        return candidates(name, seed, ExploreOptions(), lambda: gradient, steps=12)[-1].astype(int) - seed

    assert (candidates("lighting", seed, ExploreOptions(), lambda: gradient)[0] == 60).all()
    assert 0.048 * seed.size < (last("rectangle")[60:, 80:] == -100).sum() <= 0.05 * seed.size
    assert last("dirt")[60:, 80:].sum() / last("dirt").sum() > 0.7  # a quarter, if they were thrown blindly


def test_features_are_only_added_where_allowed_and_the_best_first():
    seed, gradient = np.float32([0, 1, 0, 0, 0.5, 0]), np.float32([1, -9, 3, 8, 9, 2])
    made = candidates("features", seed, ExploreOptions(added=2, addable=(0, 1, 2, 5)), lambda: gradient)
    assert [each.tolist() for each in made] == [[0, 1, 1, 0, 0.5, 0], [0, 1, 1, 0, 0.5, 1]]
