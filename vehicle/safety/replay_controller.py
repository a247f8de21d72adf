"""The safety controller beside a replay, which it cannot stop: it says where a car would have stopped."""

from __future__ import annotations

import math

from lapproof.monitor.incidents import QUIET_NS
from lapproof.vehicle.pilot import Step
from lapproof.vehicle.recordings.recording import ASSUMED_PERIOD_S
from lapproof.vehicle.safety.controller import Controller, Observation, watching_settings
from lapproof.vehicle.safety.supervisor import SupervisorState

MAX_PERIOD_NS = 1_000_000_000  # a longer time between two frames is a pause, and not driving
_PAUSE_NS = round(ASSUMED_PERIOD_S * 1e9)  # what a pause counts as
# A recording's pauses say nothing about a camera, so no frame is ever stale.
_SETTINGS = watching_settings(timeout_s=math.inf)


class ReplayController:
    """A controller with the default safety settings, which starts armed and is armed again after an incident.

    An incident ends here as it does in a log's summary, but a notice that only slows the car counts as clean.
    Or on a new day, when notices never cease, the first stop would hide all the others.
    """

    def __init__(self) -> None:
        self._controller = _armed()
        self._driven_ns = 0  # the controller's clock, which leaves out pauses
        self._previous_ns: int | None = None
        self._flagged_ns: int | None = None  # the latest flagged frame of the open incident
        self._quiet = False  # whether a clean frame has come since then

    def tick(self, time_ns: int, step: Step) -> str | None:
        """The cause if the car would have stopped at this frame, or None."""
        if self._previous_ns is not None:
            period_ns = time_ns - self._previous_ns
            self._driven_ns += period_ns if 0 <= period_ns <= MAX_PERIOD_NS else _PAUSE_NS
        self._previous_ns = time_ns
        if self._quiet and self._flagged_ns is not None and time_ns - self._flagged_ns > QUIET_NS:
            self._controller, self._flagged_ns = _armed(), None
        self._quiet = not (step.hazard if step.graded else step.flagged)
        if not self._quiet:
            self._flagged_ns = time_ns
        if not self._controller.state.armed:
            return None
        state, _ = self._controller.tick(self._driven_ns / 1e9, Observation(step))
        return state.stop.detail if state.stop else None


def _armed() -> Controller:
    return Controller(_SETTINGS, SupervisorState("driving"))
