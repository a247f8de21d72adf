"""Stopping a car that a killed program left driving."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass

from lapproof.errors import InputError
from lapproof.files import PathName
from lapproof.serialise import Serialisable
from lapproof.vehicle.car.settings import load_car
from lapproof.vehicle.safety.watchdog import stop_abandoned

logger = logging.getLogger("lapproof")


@dataclass(frozen=True)
class StopSent(Serialisable):
    """A stop that went out, and that no other program can be seen to overrule."""

    port: str


def stop_car(
    car: PathName, *, port: PathName | None = None, on_hazard: Callable[[str], None] = logger.warning
) -> StopSent:
    """Send neutral to a car whose drive has gone, as `lapproof stop` does.

    Args:
        car: A car file, or a preset's name.
        port: Replaces the car file's serial port or I2C bus.
        on_hazard: Is given a warning if the actuator would later set off by itself.

    Returns:
        The port to which the stop was sent. If none could be, or another program can overrule it,
        `InputError` is raised.

    Example:
        stop_car("f1tenth", port="/dev/ttyACM0")
    """
    settings = load_car(car, port=port)
    port = settings.actuator.port
    done = stop_abandoned(settings)
    if done.hazard:
        on_hazard(hazard_warning(done.hazard, done.keepalive))
    if done.unsent:
        raise InputError(f"{port}: no stop was sent: {done.unsent}. Switch the car off by hand.")
    if done.rival:
        raise InputError(f"{port}: a stop was sent, but {done.rival}. End it, or switch the car off.")
    return StopSent(port)


def hazard_warning(hazard: str, keepalive: int | None) -> str:
    """The text for an actuator's hazard, with the pid of the process that keeps it at neutral."""
    if not keepalive:
        return f"{hazard}."
    return (
        f"{hazard}. Until then a background process (pid {keepalive}) sends it neutral, "
        "but not while another program has the port open."
    )
