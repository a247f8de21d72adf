import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_drives import drive

from lapproof.monitor.outliers import find_outliers, runs

WALL = np.float32([12] * 4 + [0] * 28)


def found_in(points, layers=(), times_s=None):
    times_s = np.arange(len(points)) / 20 if times_s is None else times_s
    outliers = find_outliers(points, layers, times_s)
    return runs(outliers.found, times_s), runs(outliers.left_out, times_s)


def laps(seed=0, frames=2000):
    return drive(np.random.default_rng(seed), frames, likeness=0.8)


@settings(max_examples=15)
@given(st.integers(0, 99), st.sets(st.integers(1, 8), max_size=4), st.integers(6, 40))
def test_each_hit_of_one_wall_is_found_and_3_s_around_it_left_out(seed, places, length):
    points, starts = laps(seed), [200 * place for place in sorted(places)]
    for start in starts:
        points[start : start + length] += WALL
    found, left_out = found_in(points, times_s=np.arange(2000) / 16)
    assert found == [(start, start + length - 1) for start in starts]
    assert left_out == [(start - 48, start + length + 47) for start in starts]


def test_a_car_that_stands_at_the_wall_for_most_of_the_recording_is_not_the_majority():
    points = laps(frames=3000)
    points[800:] = points[800] + WALL + 0.02 * points[800:]
    assert found_in(points)[0] == [(800, 2999)]


def test_a_car_that_is_parked_on_the_track_does_not_make_its_laps_outliers():
    points = laps(frames=3000)
    points[:2000] = points[2000] + 0.02 * points[:2000]
    assert found_in(points) == ([], [])


def test_half_a_minute_in_other_light_is_ordinary_and_a_crash_in_it_is_not():
    points = laps(frames=4000)
    points[1000:1600] += WALL[::-1]
    points[1300:1320] += WALL
    assert found_in(points)[0] == [(1300, 1319)]


@pytest.mark.parametrize("standing", [False, True])
def test_a_tunnel_on_every_lap_is_ordinary_but_not_a_wall_at_which_the_car_stands(standing):
    points = laps()
    for start in range(100, 2000, 300):
        points[start : start + 30] = WALL + (points[start] if standing else points[start : start + 30])
    assert len(found_in(points)[0]) == (7 if standing else 0)


def test_a_wall_that_the_car_backs_away_from_is_no_tunnel():
    points, reversing = laps(), np.zeros(2000, bool)
    for start in range(100, 2000, 300):
        points[start : start + 30] += WALL
        reversing[start + 15 : start + 30] = True
    tunnel, wall = (find_outliers(points, [], np.arange(2000) / 20, each) for each in (None, reversing))
    assert [(each.recurring.sum() >= 210, each.found.sum()) for each in (tunnel, wall)] == [
        (True, 0),
        (False, 210),
    ]


def test_at_four_frames_a_second_one_frame_of_wall_is_a_crash():
    points = laps(frames=500)
    points[200] += WALL
    assert found_in(points, times_s=np.arange(500) / 4)[1] == [(188, 212)]


def test_on_a_bare_floor_a_small_change_is_no_outlier():
    points = laps()
    points[500:520] += WALL
    assert (found_in(points)[0], found_in(0.03 * points)[0]) == ([(500, 519)], [])


def test_a_lone_glitch_costs_only_itself_and_the_margin_stops_at_a_pause():
    points, times_s = laps(), np.arange(2000) / 20 + 60 * (np.arange(2000) >= 1000)
    points[500] += WALL
    points[990:1000] += WALL
    assert found_in(points, times_s=times_s)[1] == [(500, 500), (930, 999)]


@pytest.mark.parametrize(("in_pictures", "expected"), [(0.0, []), (0.33, [(500, 519)])])
def test_a_layer_counts_only_where_the_pictures_are_unusual_too(in_pictures, expected):
    pictures, layer = laps(1), laps(2)
    pictures[500:520] += in_pictures * WALL
    layer[500:520] += WALL
    assert (found_in(pictures)[0], found_in(pictures, [layer])[0]) == ([], expected)


@pytest.mark.parametrize("points", [np.ones((200, 5)), np.eye(3), np.full((200, 5), np.nan), np.eye(40)])
def test_data_that_says_nothing_has_no_outliers(points):
    assert found_in(np.float32(points)) == ([], [])
