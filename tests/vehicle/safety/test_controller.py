import math
from dataclasses import replace

import pytest
from tiny_model import grey, spotted, tiny_model

from lapproof.vehicle.controls.operator_input import OperatorInput
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.safety.controller import Controller, Observation, command_fields
from lapproof.vehicle.safety.supervisor import SafetySettings, Stop

SETTINGS = SafetySettings(throttle=0.2, slow_throttle=0.1, max_throttle=0.4, on_incident="stop")
CLEAN, FLAGGED = (Pilot(tiny_model()).step(image) for image in (grey(), spotted()))
NAN = Pilot(tiny_model(gain=math.nan)).step(grey())
END = Stop("end", "the time was up")


def driving(by_hand=False):
    controller = Controller(SETTINGS, by_hand=by_hand)
    assert controller.tick(0, Observation(CLEAN), OperatorInput(arm=True))[1] == [("armed", "")]
    return controller


@pytest.mark.parametrize(
    ("tick", "event"),
    [
        ({"seen": Observation(NAN)}, ("fault", "the network gave NaN or infinity")),
        ({"seen": Observation(CLEAN, 0.15)}, ("fault", "no fresh frame for 150 ms: the loop is too slow")),
        (
            {"seen": Observation(CLEAN, math.nan, False)},
            ("fault", "no fresh frame for 150 ms: the camera is silent"),
        ),
        ({"now_s": 0.2}, ("fault", "the loop stood still for 200 ms")),
        ({"seen": Observation(FLAGGED)}, ("stop", "the monitor flagged a frame: outside the proof's domain")),
        ({"stops": [END]}, ("stop", "the time was up")),
        ({"stops": [END], "operator": OperatorInput(stop=True)}, ("stop", "the operator stopped the car")),
        ({"stops": [END, Stop("deadman", "let go")]}, ("stop", "let go")),
        ({"stops": [END, Stop("device", "unplugged")]}, ("fault", "unplugged")),
    ],
)
def test_each_stop_is_latched_and_logged_once_by_its_worst_cause(tick, event):
    controller, tick = driving(), {"now_s": 0.05, "seen": Observation(CLEAN), **tick}
    assert controller.tick(**tick)[1] == [event]
    assert controller.tick(**tick)[1] == []
    state, events = controller.tick(tick["now_s"] + 0.05, Observation(CLEAN))
    assert (state.mode, state.throttle, events) == ("stopped", 0, [])


@pytest.mark.parametrize(
    ("step", "asked", "follows", "sent"),
    [
        (CLEAN, 0.15, True, ("driving", 0.15)),
        (CLEAN, 0.9, True, ("driving", 0.2)),
        (CLEAN, -0.5, True, ("driving", 0)),
        (FLAGGED, 0.15, True, ("slow", 0.1)),
        (FLAGGED, 0.05, True, ("slow", 0.05)),
        (CLEAN, math.nan, True, ("stopped", 0)),
        (CLEAN, math.inf, True, ("stopped", 0)),
        (CLEAN, None, True, ("stopped", 0)),
        (CLEAN, 0.15, False, ("driving", 0.2)),
        (CLEAN, math.nan, False, ("driving", 0.2)),
    ],
)
def test_a_pilots_own_throttle_is_followed_only_if_asked_and_only_under_the_caps(step, asked, follows, sent):
    changes = {"pilot_throttle": follows, "on_incident": "slow", "ramp_s": 0.01}
    controller = Controller(SETTINGS.model_copy(update=changes))
    state, _ = controller.tick(0, Observation(replace(CLEAN, throttle=0.9)), OperatorInput(arm=True))
    assert state.throttle == 0.1  # the ramp is a cap too
    state, _ = controller.tick(0.05, Observation(replace(step, throttle=asked)))
    assert (state.mode, state.throttle) == sent


def test_a_stop_on_the_very_frame_of_arming_is_logged():
    _, events = Controller(SETTINGS).tick(0, Observation(FLAGGED), OperatorInput(arm=True))
    assert events == [("armed", ""), ("stop", "the monitor flagged a frame: outside the proof's domain")]


def test_each_takeover_is_logged_and_goes_no_faster_than_the_network():
    controller, taking = driving(), OperatorInput(override=True, stick=1)
    ticks = [controller.tick(0.05, Observation(CLEAN), w) for w in (taking, taking, OperatorInput(), taking)]
    took_over = [("stop", "the operator took over")]
    assert [events for _, events in ticks] == [took_over, [], [], took_over]
    assert ticks[0][0].throttle == pytest.approx(0.2)


def test_a_person_who_drives_is_not_stopped_by_a_network_that_only_watches():
    state, events = driving(by_hand=True).tick(0.05, Observation(NAN), OperatorInput(stick=1))
    assert (state.throttle, events) == (0.4, [])


def test_a_car_that_stands_logs_each_failure_once_for_as_long_as_it_lasts():
    controller = Controller(SETTINGS)
    script = [["a"], ["a"], ["b"], ["a"], [], ["a"]]
    ticks = [
        controller.tick(0, Observation(None), stops=[Stop("device", t) for t in each]) for each in script
    ]
    assert [[event.detail for event in events] for _, events in ticks] == [["a"], [], ["b"], [], [], ["a"]]


def test_a_stop_between_ticks_cancels_a_request_to_arm():
    controller = Controller(SETTINGS)
    controller.request_arming(0)
    assert controller.stop(Stop("operator", "no")) == []
    assert not controller.tick(0.05, Observation(CLEAN))[0].armed


def test_only_a_persons_steering_while_going_forward_is_an_example():
    cases = [(0.2, "manual"), (0, "manual"), (-0.2, "manual"), (0.2, "driving")]
    assert [command_fields(0.5, *case)["manual_steering"] for case in cases] == [0.5, None, None, None]


def test_the_stop_button_is_logged_once_even_if_the_monitor_was_quicker():
    controller = driving()
    controller.tick(0.05, Observation(FLAGGED))
    presses = [
        controller.tick(now_s, Observation(FLAGGED), OperatorInput(stop=True))[1] for now_s in (0.1, 0.15)
    ]
    assert presses == [[("stop", "the operator stopped the car")], []]


def test_a_press_from_a_hang_does_not_arm_but_a_request_made_now_does():
    pressed, asked = Controller(SETTINGS), Controller(SETTINGS)
    for controller in (pressed, asked):
        controller.tick(0, Observation(CLEAN))
    states = [pressed.tick(now_s, Observation(CLEAN), OperatorInput(arm=True))[0] for now_s in (8, 8.05, 8.1)]
    assert [(state.armed, state.requested_s) for state in states] == [(False, None)] * 2 + [(True, None)]
    asked.request_arming(8)
    assert [asked.tick(now_s, Observation(CLEAN))[0].armed for now_s in (8, 8.05)] == [False, True]
