import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lapproof.vehicle.safety.supervisor import Inputs, SafetySettings, Stop, SupervisorState, advance

SETTINGS = SafetySettings(throttle=0.2, slow_throttle=0.1, max_throttle=0.3)
KINDS = ("fault", "device", "deadman", "operator", "inhibited")


def run(*ticks, settings=SETTINGS):
    """The state after each tick, given as (time, fields)."""
    states = [SupervisorState()]
    for now_s, fields in ticks:
        states.append(advance(states[-1], Inputs(now_s, **fields), settings))
    return states[1:]


ARM, FLAG = {"arm": True}, {"flagged": True}


def blocked(kind, **fields):
    return {"stops": (Stop(kind, ""),), **fields}


def test_it_starts_disarmed_and_reaches_speed_by_a_ramp():
    states = run((0, {}), (1, ARM), (1.5, {}), (2, {}), (9, {}))
    assert [state.throttle for state in states] == pytest.approx([0, 0.1, 0.15, 0.2, 0.2])


def test_an_incident_slows_at_once_and_speed_returns_by_the_ramp():
    states = run((0, ARM), (5, {}), (5.1, FLAG), (5.5, {}), (5.75, {}), (6.5, {}))
    assert [state.throttle for state in states[1:]] == pytest.approx([0.2, 0.1, 0.1, 0.125, 0.2])


def test_an_incident_that_lasts_stops_the_car_even_if_it_flickers():
    states = run((0, ARM), *((1 + tick / 8, {"flagged": tick % 2 == 0}) for tick in range(17)), (9, {}))
    assert [state.mode for state in states[-3:]] == ["slow", "stopped", "stopped"]


@pytest.mark.parametrize(
    ("script", "stopped_at"),
    [("hhhhh", 4), ("hhhh.hhh", 6), ("hhh...hhhhh", 10), ("h.h.h.h.h.h.h.h", None), ("hh.hh.hh.hh.hh", None)],
)
def test_a_missed_frame_delays_the_stop_for_a_hazard_and_does_not_start_it_afresh(script, stopped_at):
    ticks = [(1 + tick / 20, {**FLAG, "hazard": letter == "h"}) for tick, letter in enumerate(script)]
    states = run((0, ARM), *ticks)[1:]
    assert next((tick for tick, state in enumerate(states) if not state.armed), None) == stopped_at


def test_a_notice_slows_the_car_and_stops_it_only_if_the_monitor_cannot_tell_a_hazard():
    ticks = [1 + tick / 16 for tick in range(200)]
    graded = run((0, ARM), *((time_s, {**FLAG, "graded": True}) for time_s in ticks))
    assert {(state.mode, state.throttle) for state in graded[1:]} == {("slow", 0.1)}
    weak = run((0, ARM), *((time_s, FLAG) for time_s in ticks))
    assert [state.armed for state in weak[1:]].index(False) == 32


@pytest.mark.parametrize(("every", "stopped_at"), [(4, 132), (9, None)])
def test_among_notices_hazards_that_keep_coming_stop_the_car_and_stray_ones_do_not(every, stopped_at):
    hazards = [tick >= 100 and tick % every == 0 for tick in range(300)]
    ticks = [(1 + n / 16, {**FLAG, "graded": True, "hazard": hazard}) for n, hazard in enumerate(hazards)]
    states = run((0, ARM), *ticks)[1:]
    assert next((n for n, state in enumerate(states) if not state.armed), None) == stopped_at


def test_short_incidents_do_not_add_up():
    states = run((0, ARM), *((1 + tick * 0.3, {"flagged": tick % 3 == 0}) for tick in range(50)))
    assert all(state.armed for state in states)


@pytest.mark.parametrize(("response", "throttle"), [("log", 0.2), ("slow", 0.1), ("stop", 0)])
def test_the_response_to_an_incident_is_a_setting(response, throttle):
    settings = SETTINGS.model_copy(update={"on_incident": response})
    assert run((0, ARM), (5, FLAG), settings=settings)[-1].throttle == throttle


def test_a_person_is_capped_but_not_slowed_by_the_monitor():
    states = run((0, ARM), (1, {"stick": 5.0, **FLAG}), (9, {"stick": -0.5, **FLAG}))
    assert [(state.mode, state.throttle) for state in states[1:]] == [("manual", 0.3), ("manual", -0.15)]


@pytest.mark.parametrize("trouble", [*map(blocked, KINDS), {"steering": math.nan}, {"stick": math.inf}])
def test_every_stop_is_latched_until_the_car_is_armed_again(trouble):
    states = run((0, ARM), (1, trouble), (2, {}), (3, ARM))
    assert [(state.armed, state.arming) for state in states] == [(True, 1), (False, 1), (False, 1), (True, 2)]


@pytest.mark.parametrize(
    ("kind", "until_s", "arms"),
    [
        ("deadman", 60, True),
        ("device", 1, True),
        ("device", 3, False),
        ("fault", 0.1, False),
        ("operator", 0.1, False),
    ],
)
def test_a_request_to_arm_waits_only_for_the_dead_man_or_briefly_for_a_device(kind, until_s, arms):
    assert run((0, blocked(kind, **ARM)), (until_s, blocked(kind)), (until_s + 0.05, {}))[-1].armed == arms


TICKS = st.fixed_dictionaries(
    {
        "stops": st.sampled_from([()] * 10 + [(Stop(kind, ""),) for kind in KINDS]),
        "arm": st.booleans(),
        "steering": st.floats(),
        "stick": st.none() | st.floats(),
        "flagged": st.booleans(),
    }
)


@given(st.lists(TICKS, max_size=30))
def test_whatever_happens_the_command_is_capped_and_motion_was_asked_for(ticks):
    asked = False
    for fields, state in zip(
        ticks, run(*((index / 5, tick) for index, tick in enumerate(ticks))), strict=True
    ):
        asked |= fields["arm"]
        assert abs(state.throttle) <= 0.3
        assert abs(state.steering) <= 1
        assert state.armed or state.throttle == 0
        if state.armed:
            assert asked
            assert not fields["stops"]
            assert math.isfinite(fields["steering"])
        elif state.requested_s is None:
            asked = False
