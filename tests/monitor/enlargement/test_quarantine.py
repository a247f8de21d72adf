"""What may be taken into the bounds near trouble, and on whose word. Frames are 0.05 s apart."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_logs import BACKBONE, BOUNDS, write_log

from lapproof.errors import InputError
from lapproof.monitor.bounds import Bounds
from lapproof.monitor.enlargement.enlarge import enlarge, still_flagged

OUT, DUSK = [2, 0.5, 0.5, 0.5], [2, 0.5]
BY_OPERATOR = "stop: the operator stopped the car"
BY_MONITOR = "stop: an incident lasted 2 s"
REPORTED = ["mark", "fault", BY_OPERATOR, "stop: no dead-man: hold RB", "stop: ended by SIGINT"]


def taken(folder, bounds=BOUNDS, **options):
    return enlarge(bounds, BACKBONE, [folder], **options).widening_frames[str(folder)]


def dusk_drive(folder, event):
    """One incident of 300 frames, with the event at frame 200."""
    return write_log(
        folder, 300, dict.fromkeys(range(300), OUT), dict.fromkeys(range(300), DUSK), {200: event}
    )


@pytest.mark.parametrize("event", [*REPORTED, BY_MONITOR, "stop: the monitor flagged a frame"])
def test_what_led_up_to_a_stop_is_held_back(tmp_path, event):
    write_log(tmp_path / "log", 300, dict.fromkeys([10, *range(100, 141)], OUT), events={140: event})
    assert taken(tmp_path / "log") == [10]


@pytest.mark.parametrize(
    "event",
    [
        "stop: the time was up",
        "stop: the recording ended",
        "armed",
        "would stop: an incident lasted 2 s",
        "would stop: any",
    ],
)
def test_a_planned_end_or_a_stop_that_was_not_made_is_no_trouble(tmp_path, event):
    write_log(tmp_path / "log", 141, {130: OUT}, events={140: event})
    assert taken(tmp_path / "log") == [130]


@pytest.mark.parametrize(("bounds", "sees_crashes"), [(Bounds(BOUNDS.flatten, None), True), (BOUNDS, False)])
def test_without_an_early_check_that_sees_crashes_every_incident_is_trouble(tmp_path, bounds, sees_crashes):
    bounds, in_buffer = Bounds(bounds.flatten, bounds.early, buffer=np.full(4, 0.2)), [0.9, 0.5, 0.5, 0.5]
    name = write_log(tmp_path / "log", 300, {10: in_buffer, 150: in_buffer, 200: OUT})
    assert taken(tmp_path / "log", bounds, sees_crashes=sees_crashes) == [10]
    assert taken(tmp_path / "log", bounds, sees_crashes=sees_crashes, accept=[f"{name}-200"]) == [10, 200]


@pytest.mark.parametrize("event", REPORTED)
@pytest.mark.parametrize("everything", [False, True])
def test_accepting_leaves_out_the_seconds_around_what_was_reported(tmp_path, event, everything):
    name = dusk_drive(tmp_path / "log", event)
    result = enlarge(BOUNDS, BACKBONE, [tmp_path / "log"], [] if everything else [f"{name}-0"], everything)
    assert result.widening_frames[str(tmp_path / "log")] == [*range(140), *range(261, 300)]
    assert [(each.first, each.last, each.frames) for each in result.accepted] == [
        (0, 139, 140),
        (261, 299, 39),
    ]
    (held,) = result.held_back
    assert (held.id, held.first, held.last, held.reason[-12:]) == (f"{name}-0", 140, 260, "at frame 200")


@pytest.mark.parametrize("marked", [200, 290, 399])
def test_a_wall_stays_out_for_as_long_as_the_car_stands_at_it(tmp_path, marked):
    features = 2 + np.random.default_rng(0).random((600, 4))
    features[200:400] = 9 + 0.01 * features[200:400]
    write_log(
        tmp_path / "log", 600, dict(enumerate(features)), dict.fromkeys(range(600), DUSK), {marked: "mark"}
    )
    assert taken(tmp_path / "log", accept_all=True) == [*range(140), *range(460, 600)]


def test_ids_and_ranges_may_be_listed_with_commas(tmp_path):
    name = write_log(
        tmp_path / "log", 300, dict.fromkeys(range(0, 300, 50), OUT), dict.fromkeys(range(0, 300, 50), DUSK)
    )
    assert taken(tmp_path / "log", accept=[f"{name}-0, {name}-50,", "log:140-160,250"]) == [0, 50, 150, 250]


def test_an_incident_that_the_monitor_stopped_for_can_be_accepted_whole(tmp_path):
    name = dusk_drive(tmp_path / "log", BY_MONITOR)
    assert taken(tmp_path / "log", accept=[f"{name}-0"]) == [*range(300)]


@pytest.mark.parametrize(
    "word", ["log:190-210", "{path}:190-210", "{id}:190\u2013210", " {ID}-0: 190 - 210 "]
)
def test_a_range_takes_in_part_of_an_incident_and_overrules_a_mark(tmp_path, word):
    name = dusk_drive(tmp_path / "log", "mark")
    word = word.format(path=tmp_path / "log", id=name, ID=name.upper())
    result = enlarge(BOUNDS, BACKBONE, [tmp_path / "log"], [word])
    assert result.widening_frames[str(tmp_path / "log")] == [*range(190, 211)]
    assert [each.reason for each in result.accepted] == ["within 3 s of the mark at frame 200"]
    assert [(each.first, each.last) for each in result.held_back] == [(0, 189), (211, 299)]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("drive:1-2", "Several logs are named 'drive'"),
        ("other:1-2", "No log 'other'"),
        ("{a}:9-3", "first frame is after the last"),
        ("{a}:50-60", "has frames 0 to 19, and none from 50 to 60"),
        ("1-2", "No incident '1-2'.*FOLDER:FIRST-LAST"),
    ],
)
def test_a_range_that_names_nothing_or_two_things_is_refused(tmp_path, word, message):
    folders = [tmp_path / day / "drive" for day in "ab"]
    for folder in folders:
        folder.parent.mkdir()
        write_log(folder, 20)
    with pytest.raises(InputError, match=message):
        enlarge(BOUNDS, BACKBONE, folders, [word.format(a=folders[0])])


def test_held_back_incidents_that_go_quiet_are_counted(tmp_path):
    early = {10: [3, 0.5], 100: [2, 0.5], 101: [2.5, 0.5], 200: [2, 0.5], 201: [0.5, 9]}
    name = write_log(tmp_path / "log", 300, early=early)
    result = enlarge(BOUNDS, BACKBONE, [tmp_path / "log"], [f"{name}-10"])
    assert [(each.first, each.flagged) for each in result.held_back] == [(100, 2), (200, 2)]
    assert still_flagged(result.held_back, result.bounds) == [0, 1]


@settings(max_examples=40)
@given(
    st.dictionaries(st.integers(0, 299), st.booleans(), max_size=12),
    st.dictionaries(st.integers(0, 299), st.sampled_from([*REPORTED, BY_MONITOR]), max_size=3),
    st.booleans(),
)
def test_no_frame_near_a_reported_event_is_ever_taken_in_and_all_are_accounted_for(new, events, everything):
    moving = dict(enumerate(np.random.default_rng(0).random((300, 4))))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "log"
        write_log(folder, 300, moving | dict.fromkeys(new, OUT), {k: DUSK for k in new if new[k]}, events)
        ids = [each.id for each in enlarge(BOUNDS, BACKBONE, [folder]).held_back]
        result = enlarge(BOUNDS, BACKBONE, [folder], [] if everything else ids, everything)
    reported = [frame for frame, event in events.items() if event != BY_MONITOR]
    clear = [frame for frame in sorted(new) if all(abs(frame - other) > 60 for other in reported)]
    assert result.widening_frames[str(folder)] == clear
    assert sum(each.frames for each in result.accepted + result.ordinary) == len(clear)
    assert sum(each.frames for each in result.held_back) == len(new) - len(clear)
