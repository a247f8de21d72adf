"""Samples of the whole car: closed-loop runs on the simulator."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from lapproof.offline_verify.testing.sampling.camera import Disturbance, pilot_for
from lapproof.offline_verify.workers import Workers
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.replay import SIMULATOR_THROTTLE
from lapproof.vehicle.safety.controller import Controller, Observation
from lapproof.vehicle.safety.supervisor import SafetySettings, State
from lapproof.vehicle.simulator import Simulation
from lapproof.vehicle.simulator.bicycle import TOP_SPEED_M_S, CarState
from lapproof.vehicle.simulator.track import make_track
from lapproof.vehicle.steering import SteeringLaw

START_OFFSET_M = 0.03
START_HEADING_RAD = 0.05
_SLOW_SHARE = 0.5  # of the throttle, during an incident
_AT_REST_M_S = 0.01


@dataclass(frozen=True)
class Course:
    track: int = 0
    laps: float = 1.0
    response: Literal["log", "slow", "stop"] = "slow"  # to a flagged frame; "log" is none at all


@dataclass(frozen=True)
class Run:
    worst_m: float  # the furthest from the centre line; infinite if the car left its lane or got nowhere
    stopped: bool  # by the supervisor, short of the end
    flagged: bool


def drive_many(
    pilot: Pilot, course: Course, disturbance: Disturbance, seeds: Iterable[int], workers: Workers
) -> Iterator[Run]:
    """A run for each seed, in their order."""
    return workers.map(_drive_seeded, seeds, pilot_for(workers, pilot), course, disturbance)


def _drive_seeded(seed: int, pilot: Pilot, course: Course, disturbance: Disturbance) -> Run:
    return drive_once(pilot, course, disturbance, np.random.default_rng(seed))


def drive_once(pilot: Pilot, course: Course, disturbance: Disturbance, random: np.random.Generator) -> Run:
    """From a random place on the track. The light changes once, at a random time in the first half.

    A run shares no state with the one before, and draws the same numbers whatever the response is.
    """
    throttle = SIMULATOR_THROTTLE
    settings = SafetySettings(
        throttle=throttle,
        slow_throttle=_SLOW_SHARE * throttle,
        max_throttle=throttle,
        on_incident=course.response,
    )
    simulation, usual_s = _start(course, disturbance, random)
    steer, state = SteeringLaw(pilot.model.label_kind, pilot.steering_settings), State("driving")
    controller = Controller(settings, state)
    end, worst_m, flagged = simulation.laps + course.laps, abs(simulation.cross_track_m), False
    while simulation.laps < end and (state.armed or simulation.car.speed_m_s > _AT_REST_M_S):
        if state.armed:
            step = pilot.step(
                disturbance.with_noise(pilot.model.preprocessing.resize(simulation.frame()), random),
                simulation.time_s,
                colours="bgr",
            )
            state, _ = controller.tick(simulation.time_s, Observation(replace(step, steering=steer(step.v))))
            flagged |= step.flagged
        simulation.step(state.steering, state.throttle)
        worst_m = max(worst_m, abs(simulation.cross_track_m))
        if not simulation.in_lane or simulation.time_s > 2 * usual_s / _SLOW_SHARE + 5:
            return Run(math.inf, not state.armed, flagged)
    return Run(worst_m, not state.armed, flagged)


def _start(course: Course, disturbance: Disturbance, random: np.random.Generator) -> tuple[Simulation, float]:
    """The car at rest near the centre line, and how long the course takes at full speed."""
    usual_s = course.laps * make_track(course.track).length_m / (SIMULATOR_THROTTLE * TOP_SPEED_M_S)
    schedule = {random.uniform(0, usual_s / 2): disturbance.light(random)}
    simulation = Simulation(course.track, int(random.integers(2**32)), schedule)
    place = int(random.integers(len(simulation.track.centre)))
    (x_m, y_m), (east, north) = simulation.track.centre[place], simulation.track.direction(place)
    offset_m, turn_rad = random.uniform(-1, 1, 2) * (START_OFFSET_M, START_HEADING_RAD)
    simulation.car = CarState(
        x_m + offset_m * north, y_m - offset_m * east, math.atan2(north, east) + turn_rad
    )
    simulation.step(0.0, 0.0)  # so that `laps` counts from here
    return simulation, usual_s
