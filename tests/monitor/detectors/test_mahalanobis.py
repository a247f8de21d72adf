import numpy as np
import pytest
from made_drives import drive, observed

from lapproof.monitor.bounds import Bounds
from lapproof.monitor.box import Box
from lapproof.monitor.calibration import calibrate
from lapproof.monitor.detectors.detector import NewPoints, Origin, SyntheticFault
from lapproof.monitor.detectors.mahalanobis import THREADED_FROM, MahalanobisDetector
from lapproof.monitor.monitor import Monitor
from lapproof.monitor.thresholds import FalseAlarmTarget

ONE = np.float32([0.5])


def monitor_of(detector):
    boxes = Bounds(Box([0], [1]), Box(np.zeros(detector.size), np.ones(detector.size)))
    return Monitor(boxes.with_detectors(detector))


def fitted(points, faults=()):
    return calibrate(observed(points, faults), FalseAlarmTarget()).bounds.find(MahalanobisDetector)


def holds(detector, points):
    return detector.score(points) <= 0


@pytest.mark.parametrize(("neurons", "discriminants"), [(2, 0), (6, 2), (192, 3), (300, 0)])
def test_the_check_equals_the_definition(neurons, discriminants):
    rng = np.random.default_rng(neurons)
    shape = np.vstack(
        [
            rng.normal(size=(neurons, neurons)) / neurons,
            rng.normal(size=(discriminants, neurons)) / neurons**0.5,
        ]
    )
    detector = MahalanobisDetector(shape, rng.normal(size=(3, neurons)), [1, 0.6, 1.5])
    points = np.float32(detector.centres[rng.integers(3, size=60)] + rng.normal(size=(60, neurons)))
    monitor, inside = monitor_of(detector), []
    for point in points:
        placed = [shape @ (point - centre) for centre in detector.centres]
        ratio = min(
            np.divide([max([np.linalg.norm(y[:neurons]), *y[neurons:]]) for y in placed], detector.radii)
        )
        explanation = monitor.explain(ONE, point)
        assert explanation.score == pytest.approx(max(ratio - 1, -0.5), abs=1e-4)
        assert monitor.alarms(ONE, point) == (("early",) if ratio > 1 else ())
        assert (explanation.early is None) == (ratio <= 1)
        inside.append(ratio <= 1)
    assert 0 < sum(inside) < len(inside)
    assert detector.blocks[0].size < THREADED_FROM


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_number_that_is_not_finite_is_outside(bad):
    monitor = monitor_of(MahalanobisDetector(np.eye(3, 2), [[0, 0], [5, 5]], [1, 1]))
    explanation = monitor.explain(ONE, np.float32([0, bad]))
    assert monitor.alarms(ONE, np.float32([0, bad])) == ("early", "nan")
    assert (explanation.score, explanation.early.neurons.tolist()) == (np.inf, [1])


def test_a_broken_correlation_is_flagged_and_blamed_though_each_neuron_is_in_range():
    points = drive(np.random.default_rng(0), 2000)
    points[:, 30] = points[:, 19] + 0.05 * points[:, 30]
    bounds = calibrate(observed(points), FalseAlarmTarget()).bounds
    odd = np.zeros(16, np.float32)
    odd[[3, 14]] = 1, -1
    out = Monitor(bounds).explain(points[0, :16], odd).early
    amounts = dict(zip(out.neurons.tolist(), out.amounts, strict=True))
    assert bounds.early.contains(odd)
    assert amounts[3] > 0.5 > -0.5 > amounts[14]


def test_a_discriminant_finds_a_synthetic_fault_that_the_ellipsoid_lets_through():
    rng = np.random.default_rng(1)
    points, new, shift = drive(rng, 3000), drive(rng, 1000)[:, 16:], np.full(16, 1.3, np.float32)
    rows = np.arange(0, 3000, 20)
    unseen = SyntheticFault(rows, points[rows, 16:])  # changes nothing, and so gets no discriminant
    plain, capped = (
        fitted(points, faults) for faults in ((), (SyntheticFault(rows, points[rows, 16:] + shift), unseen))
    )
    assert len(capped.shape) == 17
    assert holds(capped, new + shift).mean() < 0.6 * holds(plain, new + shift).mean()
    assert holds(capped, new).mean() > 0.995


def test_an_accepted_condition_is_inside_and_what_lies_between_and_beyond_is_not():
    rng = np.random.default_rng(2)
    detector = fitted(drive(rng, 2000))
    dusk, again = (drive(rng, 1000)[:, 16:] + 10 for _ in range(2))
    wider = detector.enlarge(dusk)
    assert holds(wider, dusk * np.float32(1.0001)).all()
    assert holds(wider, again).mean() > 0.95
    assert not holds(wider, np.vstack([again - 5, again + 5])).any()
    assert not len(wider.select(NewPoints(dusk, [Origin("log", row) for row in range(1000)])).values)


def test_scattered_frames_are_all_held_by_a_limited_number_of_centres():
    points = np.random.default_rng(3).normal(0, 50, (500, 4)).astype(np.float32)
    wider = MahalanobisDetector(np.eye(4), np.zeros((1, 4)), [1]).enlarge(points)
    assert holds(wider, points).all()
    assert len(wider.radii) <= 33


def test_a_discriminant_ignores_what_a_harmless_change_shares_with_the_fault():
    points, rows = drive(np.random.default_rng(4), 3000), np.arange(0, 3000, 20)
    side_effect, fault = 5 * np.eye(16, dtype=np.float32)[:2]
    faulty = SyntheticFault(rows, points[rows, 16:] + side_effect + fault)
    harmless = SyntheticFault(rows, points[rows, 16:] + side_effect, harmless=True)
    alone, both = (fitted(points, faults).shape[16] for faults in ([faulty], [faulty, harmless]))
    assert alone[0] == pytest.approx(alone[1], rel=0.2)
    assert abs(both[0]) < 0.1 * both[1]
