import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_model import grey, spotted, tiny_model

from lapproof.monitor.incidents import IncidentTracker
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.safety.replay_controller import ReplayController

STEPS = {
    ".": Pilot(tiny_model()).step(grey()),
    "f": Pilot(tiny_model()).step(spotted()),  # flagged
    "b": Pilot(tiny_model()).step(grey(0)),  # a camera fault
    "n": Pilot(tiny_model(gain=math.nan)).step(grey()),
}
STEPS["o"] = replace(STEPS["f"], graded=True)  # only a notice
LASTED, BLIND = (
    "an incident lasted 2 s: outside the proof's domain",
    "a hazard lasted 0.2 s: the picture is blank",
)
NAN = "the network gave NaN or infinity"


def stops(script, period_s=1 / 16):
    """The cause at each frame that has one. A sixteenth of a second is exact in binary."""
    controller = ReplayController()
    causes = [controller.tick(round(n * period_s * 1e9), STEPS[letter]) for n, letter in enumerate(script)]
    return {number: cause for number, cause in enumerate(causes) if cause}


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("." * 100, {}),
        ("f" * 32 + "." * 40, {}),
        ("f" * 200, {32: LASTED}),
        ("..bbbb..", {}),
        ("..bbbbb.", {6: BLIND}),
        ("o" * 200, {}),
        ("b" * 5 + "o" * 30 + "b" * 5, {4: BLIND, 39: BLIND}),
        ("nnnn", {0: NAN}),
        ("n" + "." * 15 + "n", {0: NAN}),  # a second apart, so one incident
        ("n" + "." * 16 + "n", {0: NAN, 17: NAN}),
        ("b" * 9 + "." * 30 + "f" * 40, {4: BLIND, 71: LASTED}),
    ],
)
def test_an_incident_stops_the_car_once_and_by_the_default_settings(script, expected):
    assert stops(script) == expected


@pytest.mark.parametrize("period_s", [0, 0.5, 3600, -1])
def test_stills_and_pauses_are_no_stale_camera(period_s):
    assert stops("..." + "f." + "...", period_s) == {}


def test_a_slow_recording_keeps_its_times_but_a_pause_does_not_make_an_incident_long():
    assert stops("f" * 10, period_s=0.5) == {4: LASTED}
    assert stops("f" * 10, period_s=3600) == {}
    assert stops("f" * 50, period_s=3600) == {40: LASTED}


@given(st.lists(st.tuples(st.sampled_from("...fbn"), st.sampled_from([0, 50, 400, 1000, 5000])), max_size=80))
def test_each_incident_of_the_log_has_one_stop_at_most_and_has_one_if_it_holds_a_nan(script):
    controller, tracker, time_ns, stopped = ReplayController(), IncidentTracker("log"), 0, []
    for number, (letter, period_ms) in enumerate(script):
        time_ns += period_ms * 10**6
        tracker.frame(number, time_ns, STEPS[letter].alarms)
        if controller.tick(time_ns, STEPS[letter]):
            stopped.append(tracker.incidents[-1].id)
    assert len(stopped) == len(set(stopped))
    assert {incident.id for incident in tracker.incidents if "nan" in incident.causes} <= set(stopped)
