"""What a log holds back, its replay holds back too."""

import math

import pytest
from tiny_drives import PERIOD_NS, log_of, proved_model
from tiny_model import grey, spotted

from lapproof.monitor.enlargement.enlarge import enlarge
from lapproof.monitor.log import segments
from lapproof.monitor.log.reader import Log
from lapproof.monitor.log.records import ImageRecord
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.recorder import LogSettings, Recorder
from lapproof.vehicle.recordings import open_recording
from lapproof.vehicle.replay import replay_log, replay_recording
from lapproof.vehicle.view.observers import Observers


def taken_in(model, log):
    return enlarge(model.bounds, model.backbone_digest, [log]).widening_frames[str(log)]


def test_a_mark_in_a_drive_by_hand_holds_back_the_frames_near_it(tmp_path):
    model, start_ns = proved_model(), 10**15
    with Recorder(None, tmp_path / "hand", LogSettings(record="all"), lossless=True) as recorder:
        for number in range(200):
            recorder.picture(
                spotted() if number in (5, 140) else grey(), number, start_ns + number * PERIOD_NS
            )
            if number == 180:
                recorder.event("mark", "", start_ns + number * PERIOD_NS)
    summary = replay_recording(Pilot(model), open_recording(tmp_path / "hand"), tmp_path / "again")
    assert [(event.frame, event.time_ns) for event in summary.events] == [(180, 180 * PERIOD_NS)]
    assert taken_in(model, tmp_path / "again") == [5]


@pytest.mark.parametrize("from_images", [False, True])
def test_the_frames_after_a_long_gap_are_held_back(tmp_path, monkeypatch, from_images):
    monkeypatch.setattr("lapproof.monitor.log.writer.CHUNK_BYTES", 1)  # a chunk for each record
    model = proved_model()
    log_of(model, tmp_path / "log", 300, {5: spotted(), 210: spotted(), 295: spotted()}, record="all")
    (segment,) = segments.list_segments(tmp_path / "log")
    content = segment.read_bytes()
    start, end = (content.index(b"\xa6number" + number) for number in (b"\x64", b"\xcc\xc8"))  # 100 and 200
    segment.write_bytes(content[:start] + bytes(end - start) + content[end:])
    if from_images:
        replay_recording(Pilot(model), open_recording(tmp_path / "log"), tmp_path / "again")
    else:
        replay_log(Pilot(model), Log(tmp_path / "log"), tmp_path / "again")
    assert taken_in(model, tmp_path / "again") == taken_in(model, tmp_path / "log") == [5, 295]


def replay(model, log, out, from_images):
    if from_images:
        return replay_recording(Pilot(model), open_recording(log), out)
    return replay_log(Pilot(model), Log(log), out)


@pytest.mark.parametrize("from_images", [False, True])
def test_stops_and_the_throttle_carry_over(tmp_path, from_images):
    model, events = proved_model(), {4: ("stop", "the dead-man was released"), 9: ("stop", "the last")}
    log_of(model, tmp_path / "log", 10, events=events, record="all", throttle=0.25)
    summary = replay(model, tmp_path / "log", tmp_path / "again", from_images)
    assert [(e.frame, e.time_ns, e.kind, e.detail) for e in summary.events] == [
        (number, number * PERIOD_NS, *event) for number, event in events.items()
    ]
    assert [frame.throttle for frame in Log(tmp_path / "again").frames()] == [0.25] * 10


def test_a_throttle_that_nobody_gave_is_unknown_and_frames_with_no_image_are_counted(tmp_path):
    model = proved_model()
    log_of(model, tmp_path / "log", 200, {100: spotted()})
    summary = replay(model, tmp_path / "log", tmp_path / "again", from_images=True)
    assert [math.isnan(frame.throttle) for frame in Log(tmp_path / "again").frames()] == [True] * 81
    assert summary.counts == {"frames_without_an_image": 119}


@pytest.mark.parametrize("from_images", [False, True])
def test_a_stopped_replay_keeps_all_that_belongs_to_its_frames(tmp_path, from_images):
    """Frame 70's image is written after frame 100's record, which is when the incident opens."""

    model, shown = proved_model(), []
    observers = Observers([lambda frame, *_: shown.append(frame.number)], interrupted=lambda: 70 in shown)
    log_of(model, tmp_path / "log", 200, {100: spotted()}, {70: ("stop", "theirs"), 71: ("stop", "later")})
    options = {"settings": LogSettings(record="all"), "observers": observers}
    source = open_recording(tmp_path / "log") if from_images else Log(tmp_path / "log")
    run = replay_recording if from_images else replay_log
    summary = run(Pilot(model), source, tmp_path / "again", **options)
    images = [item.frame for item in Log(tmp_path / "again").read(True) if isinstance(item, ImageRecord)]
    assert images == list(range(40, 71))
    assert {(e.frame, e.detail) for e in summary.events} == {
        (70, "theirs"),
        (70, "the operator stopped the replay"),
    }
    assert summary.counts["frames_after_the_stop"] == (50 if from_images else 129)
