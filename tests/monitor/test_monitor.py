import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_logs import BOUNDS

from lapproof.monitor.bounds import Bounds
from lapproof.monitor.box import Box
from lapproof.monitor.incidents import IncidentTracker
from lapproof.monitor.monitor import Monitor

MIDDLE = np.full(2, 0.5, np.float32)
values = st.one_of(st.floats(width=32), st.floats(0, 1, width=32), st.sampled_from([0.0, 1.0]))


@given(st.lists(values, min_size=4, max_size=4), st.lists(values, min_size=2, max_size=2))
def test_alarms_and_neurons_agree_with_plain_comparisons(features, early):
    out = [[i for i, value in enumerate(tap) if not 0 <= value <= 1] for tap in (features, early)]
    finite = all(map(math.isfinite, features + early))
    fires = {"flatten": out[0], "early": out[1], "nan": not finite}
    expected = tuple(alarm for alarm in fires if fires[alarm])
    point = np.float32(features), np.float32(early)
    assert Monitor(BOUNDS).alarms(*point) == expected
    explanation = Monitor(BOUNDS).explain(*point)
    assert [e.neurons.tolist() if e else [] for e in (explanation.flatten, explanation.early)] == out
    assert (explanation.score > 0) == bool(expected)


def test_amounts_are_signed_distances_past_the_bound():
    explanation = Monitor(BOUNDS).explain(np.float32([-0.25, 1, 3, 0]), MIDDLE)
    assert explanation.flatten.amounts.tolist() == [-0.25, 2]
    assert explanation.score == 2


def test_a_neuron_of_zero_width_has_a_finite_score():
    monitor = Monitor(Bounds(Box([0, 0], [0, 4]), None))
    assert monitor.alarms(np.float32([0, 2]), None) == ()
    assert monitor.explain(np.float32([0.5, 2]), None).score == pytest.approx(0.5)


def test_a_missing_early_tap_is_an_alarm():
    assert Monitor(BOUNDS).alarms(np.zeros(4, np.float32), None) == ("early",)


def spans(flagged, frames=200, period_ns=50_000_000):
    tracker = IncidentTracker("log")
    for number in range(frames):
        tracker.frame(number, number * period_ns, ("flatten",) if number in flagged else ())
    return [(each.id, each.first, each.last, each.flagged) for each in tracker.incidents]


def test_flags_within_a_second_are_one_incident():
    assert spans({10, 11, 31, 52}) == [("log-10", 10, 31, 3), ("log-52", 52, 52, 1)]


def test_a_run_of_flagged_stills_is_one_incident_however_far_apart():
    assert spans({3, 4, 5, 7}, period_ns=10**10) == [("log-3", 3, 5, 3), ("log-7", 7, 7, 1)]


def test_two_faults_at_one_frame_cannot_share_an_id():
    tracker = IncidentTracker("log")
    tracker.frame(0, 0, ())
    tracker.trouble(0, 10**9, "fault")
    tracker.trouble(0, 10**10, "mark")
    assert [(each.id, each.causes) for each in tracker.incidents] == [("log-0", ("fault", "mark"))]
