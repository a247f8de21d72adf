"""Who drove a recorded frame. Only a person's steering is a label: under an autopilot the stick lies idle."""

from __future__ import annotations

import re

# DonkeyCar's modes are user, local_angle and local. The other words are for tables of other origins.
PERSON = re.compile(r"user|manual|human|teleop|joystick|rc", re.IGNORECASE)
AUTOPILOT = re.compile(r"local.*|auto.*|pilot|ai", re.IGNORECASE)
PILOT_STEERS_ONLY = "local_angle"


def person_steered(mode: str) -> bool:
    """A record with no mode is a person's. As in DonkeyCar, a mode that is unknown is an autopilot's."""
    return not mode or PERSON.fullmatch(mode) is not None


def throttle_sent(mode: str, users: float | None, pilots: float | None) -> float | None:
    return users if person_steered(mode) or mode.lower() == PILOT_STEERS_ONLY else pilots
