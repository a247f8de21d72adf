import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_drives import drive, observed

from lapproof.cli.text.models import monitor_lines
from lapproof.errors import InputError
from lapproof.monitor.calibration import calibrate
from lapproof.monitor.detectors.detector import Observations, SyntheticFault
from lapproof.monitor.detectors.patterns import ActivationPatterns
from lapproof.monitor.incidents import IncidentTracker
from lapproof.monitor.monitor import Monitor
from lapproof.monitor.thresholds import FalseAlarmBudget, FalseAlarmTarget, count_incidents, minutes_of


def alarms_of(bounds, points):
    monitor = Monitor(bounds)
    return [monitor.alarms(point[:16], point[16:]) for point in points]


def tracked(alarms, times_s):
    tracker = IncidentTracker("log")
    for number, (fired, time_s) in enumerate(zip(alarms, times_s, strict=True)):
        tracker.frame(number, round(time_s * 1e9), fired)
    return tracker.incidents


@pytest.mark.parametrize("likeness", [0, 0.9])
@pytest.mark.parametrize("rate", [2, 6])
def test_new_drives_raise_about_the_incidents_asked_for(likeness, rate):
    rng, incidents = np.random.default_rng(0), 0
    for _ in range(6):
        bounds = calibrate(
            observed(drive(rng, 2400, likeness)), FalseAlarmTarget(rate, false_alarm_rate=0.2)
        ).bounds
        incidents += len(tracked(alarms_of(bounds, drive(rng, 2400, likeness)), np.arange(2400) / 20))
    assert rate / 4 < incidents / 12 < 1.25 * rate


def test_the_share_of_frames_is_kept_whatever_the_rate_of_incidents():
    rng = np.random.default_rng(0)
    bounds = calibrate(observed(drive(rng, 4000, 0.5)), FalseAlarmTarget(1000, false_alarm_rate=0.04)).bounds
    assert 0.01 < np.mean(list(map(bool, alarms_of(bounds, drive(rng, 4000, 0.5))))) < 0.04


@settings(deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.booleans(), st.sampled_from([0, 0.25, 0.5, 1, 3])), min_size=1, max_size=30))
def test_incidents_are_counted_as_the_log_groups_them(frames):
    flags, times_s = [flag for flag, _ in frames], np.cumsum([gap for _, gap in frames])
    expected = tracked([("early",) if flag else () for flag in flags], times_s)
    assert count_incidents(np.flatnonzero(flags), times_s) == len(expected)


def test_neighbouring_peaks_spend_one_incident():
    scores = np.zeros(200)
    scores[[10, 11, 12, 100, 150]] = 9, 8, 7, 5, 3
    thresholds = [
        FalseAlarmBudget(count, 100, np.arange(200) / 20).threshold(scores) for count in (0.5, 1, 2, 3)
    ]
    assert thresholds == [9, 9, 5, 3]


def test_a_pause_is_not_driving():
    assert minutes_of(np.array([0, 0.5, 600, 600.5])) == pytest.approx(2 / 60)


def test_the_domain_holds_every_frame_given_and_dead_neurons_get_room():
    points = drive(np.random.default_rng(1), 300)
    points[:, [7, 20]] = 0
    bounds = calibrate(observed(points), FalseAlarmTarget()).bounds
    assert not any(alarms_of(bounds, points))
    assert bounds.flatten.width[7] > 0


def test_too_little_data_for_the_rate_is_reported():
    seen = observed(drive(np.random.default_rng(2), 1200))
    report = calibrate(seen, FalseAlarmTarget(0.5)).report
    assert (report.enough_data, report.minutes_needed) == (False, 4)
    assert calibrate(seen, FalseAlarmTarget(3)).report.enough_data
    assert not calibrate(seen, FalseAlarmTarget(3, false_alarm_rate=0.001)).report.enough_data


def test_a_crash_in_the_data_is_reported_and_does_not_blind_the_early_tap():
    points = drive(np.random.default_rng(3), 3000)
    points[700:720, 16] += 100
    result = calibrate(observed(points), FalseAlarmTarget())
    assert result.report.strange_frames >= 20
    for neuron in (16, 25):  # the crash's own direction, and another
        again = points[:50] + 20 * np.eye(32, dtype=np.float32)[neuron]
        assert alarms_of(result.bounds, again) == [("early",)] * 50


def test_clustered_boxes_flag_the_gap_that_one_box_covers():
    points = drive(np.random.default_rng(4), 1000)
    points[::2, :16] += 40
    one, two = (calibrate(observed(points), FalseAlarmTarget(boxes=count)).bounds for count in (1, 2))
    between = points[1:2] + np.float32([20] * 16 + [0] * 16)
    assert (alarms_of(one, between), alarms_of(two, between)) == ([()], [("flatten",)])
    assert not any("flatten" in alarms for alarms in alarms_of(two, points))
    assert len(two.domain) == 2


def test_patterns_flag_a_new_set_of_neurons_that_are_each_in_range():
    rng = np.random.default_rng(5)
    points = drive(rng, 1000)
    points[:, :16] = (np.arange(1000) % 2)[:, None] * rng.uniform(1, 2, (1000, 16))
    mixed = points[1:2] * np.float32([1, 0] * 8 + [1] * 16)
    plain, patterned = (
        calibrate(observed(points), FalseAlarmTarget(patterns=on)).bounds for on in (False, True)
    )
    assert (alarms_of(plain, mixed), alarms_of(patterned, mixed)) == ([()], [("pattern",)])
    assert patterned.find(ActivationPatterns).distance(mixed[0, :16]) == 8


def test_identical_frames():
    points = np.ones((10, 32), np.float32)
    bounds = calibrate(observed(points), FalseAlarmTarget(boxes=3)).bounds
    assert alarms_of(bounds, [points[0] + 1e-4, points[0] + 1]) == [(), ("flatten", "early")]


@pytest.mark.parametrize(("value", "frames", "message"), [(np.nan, 9, "NaN"), (1, 1, "single frame")])
def test_bad_input_is_refused(value, frames, message):
    with pytest.raises(InputError, match=message):
        calibrate(
            Observations(np.full((frames, 3), value, np.float32), None, np.arange(frames)), FalseAlarmTarget()
        )


@pytest.mark.parametrize(("shift", "found"), [(0, 0), (10, 1)])
def test_the_report_says_how_many_synthetic_faults_are_flagged(shift, found):
    points, rows = drive(np.random.default_rng(6), 500), np.arange(0, 500, 10)
    report = calibrate(
        observed(points, [SyntheticFault(rows, points[rows, 16:] + shift)]), FalseAlarmTarget()
    ).report
    assert report.rehearsed_flagged == found
    assert any("WARNING" in line for line in monitor_lines(report)) == (not found)
