import numpy as np
import pytest
from made_logs import BACKBONE, BOUNDS, write_log

from lapproof.errors import InputError
from lapproof.monitor.bounds import Bounds
from lapproof.monitor.box import Box
from lapproof.monitor.detectors.mahalanobis import MahalanobisDetector
from lapproof.monitor.detectors.patterns import ActivationPatterns
from lapproof.monitor.enlargement.enlarge import enlarge
from lapproof.monitor.log import writer
from lapproof.monitor.log.summary import summarise
from lapproof.monitor.monitor import Monitor

EARLY_OUT = [2, 0.5]


def high(value, neuron=0):
    return [value if index == neuron else 0.5 for index in range(4)]


@pytest.fixture
def crash(tmp_path):
    """The early check fires at frame 200, so frames 140 to 260 are near trouble."""
    features = {10: high(1.5), 139: high(-1, 1), 170: high(5), 200: high(6, 2), 260: high(7), 300: high(1.25)}
    return tmp_path / "crash", write_log(tmp_path / "crash", 400, features, {200: EARLY_OUT})


def test_ordinary_frames_are_taken_in_and_those_near_trouble_held_back(crash):
    folder, log_id = crash
    result = enlarge(BOUNDS, BACKBONE, [folder])
    assert result.widening_frames == {str(folder): [10, 139, 300]}
    assert [(each.id, each.reason) for each in result.held_back] == [
        (f"{log_id}-170", f"within 3 s of incident {log_id}-200"),
        (f"{log_id}-200", "hazard: unlike any frame in training"),
        (f"{log_id}-260", f"within 3 s of incident {log_id}-200"),
    ]
    assert {each.id for each in result.held_back} < {each.id for each in summarise(folder).incidents}
    assert result.bounds.flatten.upper == pytest.approx([1.5, 1, 1, 1], abs=2e-3)
    assert result.bounds.flatten.lower == pytest.approx([0, -1, 0, 0], abs=2e-3)
    assert (result.widened_neurons, result.widened_early_neurons, result.frames_taken_in) == (2, 0, 3)
    assert (result.upper_set_by, result.lower_set_by) == ({0: (str(folder), 10)}, {1: (str(folder), 139)})


def test_accepting_trouble_widens_both_boxes_and_takes_in_that_incident_alone(crash):
    folder, log_id = crash
    result = enlarge(BOUNDS, BACKBONE, [folder], [f"{log_id}-200".upper()])
    listed = [[each.first for each in some] for some in (result.accepted, result.held_back, result.ordinary)]
    assert listed == [[200], [170, 260], [10, 139, 300]]
    assert result.bounds.flatten.upper == pytest.approx([1.5, 1, 6, 1], abs=2e-3)
    assert result.bounds.early.upper == pytest.approx([2, 1], abs=2e-3)


def test_accepting_a_neighbour_leaves_the_trouble_held_back(crash):
    folder, log_id = crash
    result = enlarge(BOUNDS, BACKBONE, [folder], [f"{log_id}-170"])
    assert [each.first for each in result.held_back] == [200, 260]
    assert result.widening_frames[str(folder)] == [10, 139, 170, 300]


@pytest.mark.parametrize(("kind", "held"), [("fault", [50]), ("mark", [50]), ("armed", [])])
def test_a_fault_or_a_mark_holds_back_the_seconds_before_it(tmp_path, kind, held):
    write_log(tmp_path / "log", 200, {50: high(2)}, events={100: kind})
    assert [each.first for each in enlarge(BOUNDS, BACKBONE, [tmp_path / "log"]).held_back] == held


def test_the_end_of_a_log_that_was_never_closed_is_held_back(tmp_path):
    write_log(tmp_path / "log", 200, {10: high(2), 150: high(3)}, complete=False)
    result = enlarge(BOUNDS, BACKBONE, [tmp_path / "log"])
    assert [(each.first, "lost" in each.reason) for each in result.held_back] == [(150, True)]
    assert result.frames_taken_in == 1


def test_damage_that_hides_a_crash_does_not_free_its_lead_up(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_BYTES", 1)
    write_log(tmp_path / "log", 300, {10: high(2), 170: high(3)}, {200: [12345, 0.5]})
    (segment,) = (tmp_path / "log").iterdir()
    segment.write_bytes(segment.read_bytes().replace(np.float32(12345).tobytes(), b"junk"))
    assert summarise(tmp_path / "log").flagged == [10, 170]
    assert [each.first for each in enlarge(BOUNDS, BACKBONE, [tmp_path / "log"]).held_back] == [170]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_non_finite_frames_are_never_taken_in(tmp_path, bad):
    write_log(tmp_path / "log", 20, {3: [bad, 9, 0, 0], 4: high(2, 3), 5: high(8)}, {5: [bad, 0]})
    result = enlarge(BOUNDS, BACKBONE, [tmp_path / "log"], accept_all=True)
    assert result.bounds.flatten.upper == pytest.approx([1, 1, 1, 2], abs=2e-3)
    assert result.widened_early_neurons == 0


def test_accepting_all_gives_the_least_box_with_room_for_rounding(tmp_path):
    rng = np.random.default_rng(0)
    points = rng.normal(0.5, 0.2, (2, 300, 6)).astype(np.float32)
    for name, drive in zip("ab", points, strict=True):
        write_log(tmp_path / name, 300, dict(enumerate(drive[:, :4])), dict(enumerate(drive[:, 4:])))
    logs = [tmp_path / "a", tmp_path / "b"]
    result = enlarge(BOUNDS, BACKBONE, [*logs, logs[0]], accept_all=True)
    every = points.reshape(-1, 6)
    assert result.bounds.flatten.upper == pytest.approx(np.maximum(every.max(0)[:4], 1), abs=2e-3)
    assert result.bounds.early.lower == pytest.approx(np.minimum(every.min(0)[4:], 0), abs=2e-3)
    assert result.frames_taken_in == ((every < 0) | (every > 1)).any(axis=1).sum()
    for neuron, origin in result.upper_set_by.items():
        log, frame = divmod(int(every[:, neuron].argmax()), 300)
        assert origin == (str(logs[log]), frame)
    for rounding in (-1e-5, 1e-5):
        assert result.bounds.flatten.holds(every[:, :4] + rounding).all()
    again = enlarge(result.bounds, BACKBONE, logs)
    assert (again.widened_neurons, again.held_back, again.frames_taken_in) == (0, [], 0)


def test_frames_are_judged_by_the_bounds_given_and_not_by_the_logs_flags(tmp_path):
    write_log(tmp_path / "log", 200, {10: high(1.5), 100: high(0.9, 1)})
    other = Bounds(Box([0] * 4, [2, 0.8, 1, 1]), BOUNDS.early)
    assert enlarge(other, BACKBONE, [tmp_path / "log"]).widening_frames == {str(tmp_path / "log"): [100]}


def test_a_crash_stays_trouble_after_the_early_box_has_grown(crash):
    grown = Bounds(BOUNDS.flatten, Box([0, 0], [3, 3]))
    assert [each.first for each in enlarge(grown, BACKBONE, [crash[0]]).held_back] == [170, 200, 260]


def test_wrong_logs_and_ids_are_refused(crash, tmp_path):
    folder, log_id = crash
    with pytest.raises(InputError, match="another backbone"):
        enlarge(BOUNDS, "c" * 64, [folder])
    with pytest.raises(InputError, match=f"No incident '{log_id}-201'"):
        enlarge(BOUNDS, BACKBONE, [folder], [f"{log_id}-201"])
    with pytest.raises(InputError, match="other neurons"):
        enlarge(Bounds(Box([0], [1]), None), BACKBONE, [folder])
    with pytest.raises(InputError, match="is a folder of logs"):
        enlarge(BOUNDS, BACKBONE, [tmp_path])


def test_ordinary_frames_keep_their_buffer_but_not_those_near_trouble(tmp_path):
    buffered = Bounds(BOUNDS.flatten, BOUNDS.early, buffer=np.full(4, 0.2))
    features = {10: high(0.9), 20: high(0.8, 1), 150: high(0.95, 2), 250: high(0.95, 2), 290: high(-1, 3)}
    write_log(tmp_path / "log", 400, features, {200: EARLY_OUT})
    result = enlarge(buffered, BACKBONE, [tmp_path / "log"])
    assert result.widening_frames == {str(tmp_path / "log"): [10, 290]}
    assert result.bounds.flatten.upper == pytest.approx([1.1, 1, 1, 1], abs=2e-3)
    assert result.bounds.flatten.lower == pytest.approx([0, 0, 0, -1.2], abs=2e-3)
    assert enlarge(result.bounds, BACKBONE, [tmp_path / "log"]).frames_taken_in == 0
    everything = enlarge(buffered, BACKBONE, [tmp_path / "log"], accept_all=True)
    assert everything.bounds.flatten.upper[2] == pytest.approx(1.15, abs=2e-3)


def test_a_frame_widens_only_the_nearest_box_of_a_union(tmp_path):
    union = BOUNDS.with_domain([BOUNDS.flatten, Box([5, 0, 0, 0], [6, 1, 1, 1])])
    write_log(tmp_path / "log", 50, {10: high(4.5)})
    result = enlarge(union, BACKBONE, [tmp_path / "log"])
    ranges = [(box.lower[0], box.upper[0]) for box in result.bounds.domain]
    assert ranges == [(0, 1), pytest.approx((4.5, 6), abs=2e-3)]
    assert result.widened_neurons == 1


def test_a_new_pattern_is_ordinary_and_the_mahalanobis_detector_waits_for_acceptance(tmp_path):
    patterns = ActivationPatterns(np.full(4, 0.6), [[0]], tolerance=1)
    bounds = BOUNDS.with_detectors(MahalanobisDetector(5 * np.eye(2), [[0.5, 0.5]], [1]), patterns)
    write_log(tmp_path / "log", 200, {10: [0.9] * 4}, {150: [0.9, 0.9]})
    frame = np.full(4, 0.9, np.float32), np.full(2, 0.9, np.float32)
    wider = [enlarge(bounds, BACKBONE, [tmp_path / "log"], accept_all=on).bounds for on in (False, True)]
    assert [Monitor(each).alarms(*frame) for each in (bounds, *wider)] == [
        ("early", "pattern"),
        ("early",),
        (),
    ]


def test_a_log_with_nothing_readable_is_refused(crash):
    (segment,) = crash[0].iterdir()
    segment.write_bytes(segment.read_bytes()[:30])
    with pytest.raises(InputError, match="no part of this log"):
        enlarge(BOUNDS, BACKBONE, [crash[0]])
