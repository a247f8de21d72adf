"""The supervisor: a pure state machine from what is happening to how fast the car may go."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from pydantic import Field, model_validator

from lapproof.settings import Settings

Mode = Literal["disarmed", "driving", "slow", "manual", "stopped"]
IncidentResponse = Literal["log", "slow", "stop"]
Span = tuple[float, float]
ROUNDING_S = 1e-6  # or four periods of 0.05 s could fall short of 0.2 s
DEVICE_WAIT_S = 2.0  # how long a request to arm waits for the camera or the actuator


class SafetySettings(Settings):
    """The [safety] table of a car file: how fast the car may go, and when it stops."""

    throttle: float = Field(gt=0, le=1)  # while the network drives
    slow_throttle: float = Field(ge=0, le=1)
    max_throttle: float = Field(gt=0, le=1)  # whoever drives, forward or back
    pilot_throttle: bool = False  # follow an imported pilot's own throttle, from 0 up to the first two
    on_incident: IncidentResponse = "slow"
    stop_after_s: float = Field(default=2.0, gt=0)
    blind_after_s: float = Field(default=0.2, gt=0)
    clear_after_s: float = Field(default=0.5, ge=0, le=60)
    ramp_s: float = Field(default=1.0, gt=0, le=60)
    timeout_s: float = Field(default=0.15, ge=0.1, le=1)

    @model_validator(mode="after")
    def _check(self) -> SafetySettings:
        if not self.slow_throttle <= self.throttle <= self.max_throttle:
            raise ValueError("slow_throttle, throttle and max_throttle must rise in that order")
        return self


class Stop(NamedTuple):
    """A reason not to move. `inhibited` rules out arming, and `end` is the planned end of a drive."""

    kind: Literal["fault", "device", "deadman", "operator", "incident", "inhibited", "end"]
    detail: str

    @property
    def is_failure(self) -> bool:
        """Whether the car itself failed, so that the log has it as a fault."""
        return self.kind in ("fault", "device")


@dataclass(frozen=True)
class Inputs:
    """What is happening at one tick."""

    now_s: float
    stops: tuple[Stop, ...] = ()
    arm: bool = False
    steering: float = 0.0  # of whoever is driving
    stick: float | None = None  # a person's throttle from -1 to 1, or None while the network drives
    flagged: bool = False
    hazard: bool = False  # flagged for something in the lane or a camera fault; otherwise it is a notice
    graded: bool = False  # whether the monitor can tell those two apart, so that a notice never stops the car
    cause: str = ""  # of the flag, in plain words
    throttle: float = 1.0  # the most that the network asks for. It can only slow the car


@dataclass(frozen=True)
class SupervisorState:
    """The supervisor's mode, the command in force, and what it remembers between ticks."""

    mode: Mode = "disarmed"
    arming: int = 0  # how many times the car has been armed
    steering: float = 0.0
    throttle: float = 0.0
    stop: Stop | None = None  # what stopped the car, or last kept it from being armed
    requested_s: float | None = None  # when a request to arm, still waiting, was made
    incident_s: Span | None = None  # the first and latest flagged frames of an open incident
    serious_s: Span | None = None  # the same for its frames that may stop the car: no graded notice does
    hazard_s: Span | None = None  # the time in hazard, less that clear of it since, and when that was counted
    slow_until_s: float = 0.0  # where the ramp back to speed starts

    @property
    def armed(self) -> bool:
        return self.mode not in ("disarmed", "stopped")


def advance(state: SupervisorState, inputs: Inputs, settings: SafetySettings) -> SupervisorState:
    """The state after one tick. A stop is latched: only a new request to arm leaves it."""
    stops = inputs.stops
    if not all(map(math.isfinite, (inputs.steering, inputs.stick or 0.0, inputs.throttle))):
        stops = (*stops, Stop("fault", "the command is not a number"))
    if not state.armed:
        state = _try_arming(state, inputs, stops)
        if not state.armed:
            return state
    if stops:
        return _stopped(state, stops[0])
    now_s, steering = inputs.now_s, _clamp(inputs.steering)
    if inputs.stick is not None:
        throttle = _clamp(inputs.stick) * settings.max_throttle
        return SupervisorState("manual", state.arming, steering, throttle, slow_until_s=now_s)
    incident_s = _extended(state.incident_s, inputs.flagged, now_s, settings)
    if incident_s and settings.on_incident != "log":
        return _respond(state, inputs, settings, incident_s)
    fraction = min(1.0, (now_s - state.slow_until_s) / settings.ramp_s)
    throttle = min(settings.throttle, (1 - fraction) * settings.slow_throttle + fraction * settings.throttle)
    throttle = _as_asked(inputs, throttle)
    return SupervisorState("driving", state.arming, steering, throttle, slow_until_s=state.slow_until_s)


def _try_arming(state: SupervisorState, inputs: Inputs, stops: tuple[Stop, ...]) -> SupervisorState:
    requested_s = inputs.now_s if inputs.arm else state.requested_s
    if requested_s is None:
        return state
    if not stops:
        return SupervisorState("driving", state.arming + 1, slow_until_s=inputs.now_s)
    # A request waits for the dead-man, since taking hold of it is itself a person's decision to go.
    # After any other obstacle, the car must not set off by itself.
    awaited = ("deadman", "device") if inputs.now_s - requested_s < DEVICE_WAIT_S else ("deadman",)
    refusal = next((stop for stop in stops if stop.kind not in awaited), None)
    return replace(state, stop=refusal or stops[0], requested_s=None if refusal else requested_s)


def _extended(span: Span | None, flagged: bool, now_s: float, settings: SafetySettings) -> Span | None:
    """A span of flagged frames after one more frame, or None once it has been clear for long enough."""
    if flagged:
        return span[0] if span else now_s, now_s
    return span if span and now_s - span[1] < settings.clear_after_s else None


def _accumulated(hazard_s: Span | None, inputs: Inputs) -> Span | None:
    """The time in hazard after one more tick. A missed frame takes only its own time off."""
    if hazard_s is None:
        return (0.0, inputs.now_s) if inputs.hazard else None
    total_s, tick_s = hazard_s[0], inputs.now_s - hazard_s[1]
    if inputs.hazard:
        return total_s + tick_s, inputs.now_s
    return (total_s - tick_s, inputs.now_s) if total_s > tick_s + ROUNDING_S else None


def _respond(
    state: SupervisorState, inputs: Inputs, settings: SafetySettings, incident_s: Span
) -> SupervisorState:
    now_s, cause = inputs.now_s, f": {inputs.cause}" if inputs.cause else ""
    if settings.on_incident == "stop":
        return _stopped(state, Stop("incident", f"the monitor flagged a frame{cause}"))
    # Slowing is not enough for a car that cannot see, or has something in its way.
    hazard_s = _accumulated(state.hazard_s, inputs)
    if inputs.hazard and hazard_s and hazard_s[0] + ROUNDING_S >= settings.blind_after_s:
        return _stopped(state, Stop("incident", f"a hazard lasted {settings.blind_after_s:g} s{cause}"))
    serious = inputs.hazard or (inputs.flagged and not inputs.graded)
    serious_s = _extended(state.serious_s, serious, now_s, settings)
    if serious_s and serious_s[1] - serious_s[0] >= settings.stop_after_s:
        return _stopped(state, Stop("incident", f"an incident lasted {settings.stop_after_s:g} s{cause}"))
    slow = SupervisorState(
        "slow",
        state.arming,
        _clamp(inputs.steering),
        _as_asked(inputs, settings.slow_throttle),
        slow_until_s=now_s,
    )
    return replace(
        slow,
        incident_s=incident_s,
        serious_s=serious_s,
        hazard_s=hazard_s,
    )


def _stopped(state: SupervisorState, stop: Stop) -> SupervisorState:
    return SupervisorState("stopped", state.arming, stop=stop)


def _as_asked(inputs: Inputs, cap: float) -> float:
    return max(0.0, min(inputs.throttle, cap))


def _clamp(value: float) -> float:
    return max(-1.0, min(1.0, value))
