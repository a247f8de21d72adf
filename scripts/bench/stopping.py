"""Does the monitor stop a simulated car on the track when its camera fails, and leave clean laps alone?

    python scripts/bench/stopping.py [MODEL]    # by default the demo's model

Each run starts at a random place, with its own sensor noise. A fault is drawn, and a time for it. Only the
draws that take the unmonitored car out of its lane count.
"""

import argparse
import math
from collections import Counter
from pathlib import Path

import numpy as np

from lapproof.offline_verify.continuous.demo import SHIPPED_MODEL, TRACK
from lapproof.offline_verify.corruptions import FAULTS
from lapproof.vehicle.pilot import Pilot
from lapproof.vehicle.replay import SIMULATOR_THROTTLE
from lapproof.vehicle.safety.controller import Controller, Observation
from lapproof.vehicle.safety.supervisor import SafetySettings, SupervisorState
from lapproof.vehicle.simulator import Simulation
from lapproof.vehicle.simulator.bicycle import CarState

SLOW_FRACTION = 0.75  # of the throttle, as in the Donkey Car's preset
WATCHED_S = 10  # after the fault


def drive(pilot, seed, response, fault=None):
    """Returns "left" the lane, "stopped" in it, or "finished"."""
    random, simulation = np.random.default_rng(seed), Simulation(TRACK, seed)
    place = random.integers(len(simulation.track.centre))
    east, north = simulation.track.direction(place)
    x_m, y_m = simulation.track.centre[place] + random.uniform(-0.03, 0.03, 2)
    simulation.car = CarState(x_m, y_m, math.atan2(north, east) + random.uniform(-0.05, 0.05))
    simulation.step(0, 0)
    throttle, fault_s, end = SIMULATOR_THROTTLE, random.uniform(1, 4), simulation.laps + 1
    settings = SafetySettings(
        throttle=throttle, slow_throttle=SLOW_FRACTION * throttle, max_throttle=throttle, **response
    )
    controller, image = Controller(settings, SupervisorState("driving")), None
    while simulation.time_s < fault_s + WATCHED_S if fault else simulation.laps < end:
        if not fault or simulation.time_s < fault_s:
            image = simulation.frame()
        elif fault != "frozen":  # with the same seed each time, a patch or dirt stays where it is
            image = FAULTS[fault](
                simulation.frame(), np.random.default_rng(seed) if fault != "noise" else random
            )
        step = pilot.step(image, simulation.time_s)
        state, _ = controller.tick(simulation.time_s, Observation(step))
        simulation.step(state.steering, state.throttle)
        if not simulation.in_lane:
            return "left"
        if not state.armed and simulation.car.speed_m_s < 0.01:
            return "stopped"
    return "finished"


def harmful_faults(pilot, runs):
    kinds, found, seed = [*FAULTS, "frozen"], [], 0
    while len(found) < runs:
        seed += 1
        if drive(pilot, seed, {"on_incident": "log"}, fault := kinds[seed % len(kinds)]) == "left":
            found.append((seed, fault))
    print(f"{runs} of {seed} faults took the unmonitored car off: {dict(Counter(f for _, f in found))}")
    return found


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, nargs="?", default=SHIPPED_MODEL)
    parser.add_argument("--runs", type=int, default=50)
    arguments = parser.parse_args()
    pilot, runs = Pilot.load(arguments.model), arguments.runs
    harmful = harmful_faults(pilot, runs)
    for name, response in (("default settings", {}), ('on_incident = "stop"', {"on_incident": "stop"})):
        missed = Counter(fault for seed, fault in harmful if drive(pilot, seed, response, fault) != "stopped")
        clean = sum(drive(pilot, 10_000 + run, response) == "finished" for run in range(runs))
        print(
            f"{name}: {runs - missed.total()} of {runs} stopped on the track (missed: {dict(missed)}); "
            f"{clean} of {runs} clean laps finished with no stop"
        )


if __name__ == "__main__":
    main()
