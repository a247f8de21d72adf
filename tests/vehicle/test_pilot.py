import math

import numpy as np
import pytest
from tiny_model import WEIGHTS, grey, head, spotted, tiny_model

from lapproof.errors import InputError
from lapproof.monitor.log.reader import Log
from lapproof.monitor.log.records import ImageRecord
from lapproof.monitor.log.summary import summarise
from lapproof.vehicle.model.folder import save_model
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.recorder import LogSettings, Recorder
from lapproof.vehicle.recordings import open_recording
from lapproof.vehicle.steering import SteeringLaw, SteeringSettings

PERIOD_NS = 50_000_000


def test_a_frame_of_any_size_gives_the_hand_computed_step(tmp_path):
    save_model(tiny_model(), tmp_path / "model")
    frame = np.full((480, 640, 3), 102, np.uint8)
    frame[:, 320:] = 153
    step = Pilot.load(str(tmp_path / "model")).step(frame)
    assert (step.v, step.steering) == pytest.approx((0.7, 0.75 * 0.4), abs=1e-5)
    assert (step.waypoint, step.flagged, step.in_domain) == ((156, 75), False, True)


def test_each_box_raises_its_own_alarm():
    pilot = Pilot(tiny_model())
    assert [pilot.step(frame).alarms for frame in (spotted(), grey(170), grey(0))] == [
        ("flatten",),
        ("early",),
        ("flatten", "early"),
    ]
    assert Pilot(tiny_model(early=False)).step(grey(170)).alarms == ()


@pytest.mark.parametrize("broken", [{"gain": math.nan}, {"gain": math.inf}, {"head": head(WEIGHTS * np.nan)}])
def test_nan_is_flagged_and_steers_straight(broken):
    step = Pilot(tiny_model(**broken)).step(grey())
    assert (step.flagged, step.finite, step.steering, step.waypoint) == (True, False, 0, None)


def test_a_step_keeps_its_values_when_the_next_one_runs():
    pilot, frame = Pilot(tiny_model()), grey(51)
    first = pilot.step(frame)
    frame[:] = 255
    pilot.step(frame)
    assert first.taps.features == pytest.approx(0.2)
    assert first.taps.early == pytest.approx(0.2)
    assert (first.image == 51).all()


def test_steering_laws():
    assert SteeringLaw("steering", SteeringSettings(gain=5, bias=0.5))(0.25) == -0.5
    assert SteeringLaw("waypoint", SteeringSettings(bias=0.1))(0.25) == pytest.approx(-0.275)
    assert SteeringLaw("waypoint", SteeringSettings(gain=3))(0.0) == -1
    jetbot = SteeringLaw("waypoint", SteeringSettings(law="jetbot", damping=0.1))
    angle = math.atan(0.5 / ((0.5 + 37 / 112) / 2))
    assert [jetbot(0.5), jetbot(0.75), jetbot(0.75)] == pytest.approx([0, 0.3 * angle, 0.2 * angle])


def kept_images(folder):
    return [item.frame for item in Log(folder).read(images=True) if isinstance(item, ImageRecord)]


@pytest.mark.parametrize(
    ("record", "expected"),
    [("incidents", [*range(40, 121), *range(190, 271)]), ("all", [*range(300)]), ("none", [])],
)
def test_images_are_kept_around_flags_and_marks(tmp_path, record, expected):
    pilot = Pilot(tiny_model())
    with Recorder(pilot, tmp_path / "log", LogSettings(record=record), lossless=True) as recorder:
        for number in range(300):
            recorder.frame(pilot.step(spotted() if number == 100 else grey()), time_ns=number * PERIOD_NS)
            if number == 250:
                recorder.event("mark", time_ns=number * PERIOD_NS)
    assert kept_images(tmp_path / "log") == expected
    flagged = list(Log(tmp_path / "log").frames())[100]
    assert flagged.flatten_out.neurons.tolist() == [0, 16, 32]
    assert flagged.flatten_out.amounts == pytest.approx(0.3)


def test_an_event_is_stamped_on_the_frames_own_clock(tmp_path):
    pilot = Pilot(tiny_model())
    with Recorder(pilot, tmp_path / "log") as recorder:
        recorder.frame(pilot.step(grey()), 7, time_ns=10**18)
        recorder.event("mark")
    (event,) = summarise(tmp_path / "log").events
    assert (event.frame, event.time_ns // 10**12) == (7, 10**6)


def test_a_drive_with_no_model_is_a_labelled_recording(tmp_path):
    with Recorder(None, tmp_path / "log", LogSettings(record="all", image_format="png")) as recorder:
        for number, steering in enumerate([-0.5, None, 1.0]):
            recorder.picture(grey(number), number, (9 + number) * PERIOD_NS, manual_steering=steering)
    recording = open_recording(tmp_path / "log")
    assert (recording.label_kind, len(recording)) == ("steering", 3)
    found = [(frame.label, frame.time_s, frame.image.max()) for frame in recording]
    assert found == [(0.25, 0, 0), (None, 0.05, 1), (1, 0.1, 2)]


def test_a_crash_in_the_callers_loop_leaves_an_incomplete_log(tmp_path):
    pilot = Pilot(tiny_model())
    with pytest.raises(InputError), Recorder(pilot, tmp_path / "log") as recorder:  # noqa: PT012
        recorder.frame(pilot.step(grey()))
        pilot.step(None)
    summary = summarise(tmp_path / "log")
    assert (summary.frames, summary.complete) == (1, False)


def test_a_recorder_overwrites_nothing_and_leaves_nothing_when_refused(tmp_path):
    with pytest.raises(InputError, match="already exists"):
        Recorder(None, tmp_path)
    with pytest.raises(InputError, match="Make room"):
        Recorder(None, tmp_path / "log", LogSettings(reserve_mb=10**12))
    assert not list(tmp_path.iterdir())


def test_a_callers_own_kinds_of_number_are_stored_as_plain_ones(tmp_path):
    pilot = Pilot(tiny_model())
    with Recorder(pilot, tmp_path / "log") as recorder:
        recorder.frame(
            pilot.step(grey()), np.int64(3), 1.5e9, throttle=np.array(0.25), latency_ns=2e6, steering=None
        )
        recorder.event("fault", OSError("unplugged"))
    (frame,) = Log(tmp_path / "log").frames()
    assert (frame.number, frame.time_ns, frame.throttle, frame.latency_ns) == (
        3,
        1_500_000_000,
        0.25,
        2_000_000,
    )
    assert summarise(tmp_path / "log").events[0].detail == "unplugged"
