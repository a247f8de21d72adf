"""Labels from a bag's drive commands. In ROS left is positive; a label runs from 0 (left) to 1 (right)."""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from lapproof.vehicle.recordings.bags.messages import ACKERMANN, ACKERMANN_STAMPED, TWIST_STAMPED
from lapproof.vehicle.recordings.bags.storage import Topic

# A full stick gives 0.34 rad and 5 m/s in f1tenth_system's joy_teleop.yaml.
FULL_LOCK_RAD, FULL_SPEED_M_S = 0.34, 5.0
FULL_TURN_RAD_S = 1.0
OVERSHOOT, OVERSHOOT_QUANTILE = 1.25, 0.98  # a car that steers this far past the usual lock has another
MAX_AGE_NS = 500_000_000  # of the command that labels a frame
SAME_MOMENT_NS = 10_000_000  # a command that is received this soon after a frame goes with it
SET_BACK_NS = 10**9  # a smaller step back is of messages that were written out of order

_A_PERSONS = re.compile(r"teleop|joy|manual|human|key_?(vel|board)|(\b|_)rc(\b|_)", re.IGNORECASE)
_A_COMMAND = re.compile(r"cmd|command|drive(\b|_)|control|steer|nav_?vel", re.IGNORECASE)


class Command(NamedTuple):
    time_ns: int
    turn: float  # a steering angle in rad, or a yaw rate in rad/s
    speed_m_s: float


class _Timed(Protocol):
    @property
    def time_ns(self) -> int: ...


Timed = TypeVar("Timed", bound=_Timed)


def command_of(message: Any, time_ns: int) -> Command | None:
    """The command in a message of one of the `COMMANDS` types; None if it is damaged or not finite."""
    if message is None:
        return None
    if message.__msgtype__ in (ACKERMANN, ACKERMANN_STAMPED):
        drive = message.drive if message.__msgtype__ == ACKERMANN_STAMPED else message
        turn, speed = drive.steering_angle, drive.speed
    else:
        twist = message.twist if message.__msgtype__ == TWIST_STAMPED else message
        turn, speed = twist.angular.z, twist.linear.x
    return Command(time_ns, turn, speed) if math.isfinite(turn) and math.isfinite(speed) else None


def is_ackermann(topic: Topic) -> bool:
    return topic.type in (ACKERMANN, ACKERMANN_STAMPED)


def choose_topic(commands: Mapping[Topic, Sequence[Command]]) -> Topic | None:
    """The topic that steered. If a joystick's was recorded no other counts, since it may be an autopilot's.

    A twist that is not named like a command may be a measurement.
    """
    named = [topic for topic in commands if _A_PERSONS.search(topic.name)] or [
        topic for topic in commands if is_ackermann(topic) or _A_COMMAND.search(topic.name)
    ]
    driven = {
        topic: turns_in(commands[topic])
        for topic in sorted(named)
        if any(command.turn or command.speed_m_s for command in commands[topic])
    }
    return max(driven, key=lambda t: (driven[t] > 0, is_ackermann(t), driven[t]), default=None)


def turns_in(commands: Sequence[Command]) -> int:
    return sum(command.turn != 0 for command in commands)


def full_lock(topic: Topic, commands: Sequence[Command]) -> float:
    """The turn that is labelled 0 or 1: the usual one, unless the commands go well past it."""
    usual = FULL_LOCK_RAD if is_ackermann(topic) else FULL_TURN_RAD_S
    turns = [abs(command.turn) for command in commands if command.turn] or [0.0]
    largest = float(np.quantile(turns, OVERSHOOT_QUANTILE, method="lower"))
    return float(f"{largest:.3g}") if largest > OVERSHOOT * usual else usual


def clock_runs(items: Sequence[Timed]) -> list[list[Timed]]:
    """The stretches between the moments at which the clock was set back, each in order of time."""
    steps = enumerate(pairwise(item.time_ns for item in items), 1)
    cuts = [0, *(index for index, (before, now) in steps if now < before - SET_BACK_NS), len(items)]
    return [sorted(items[start:end], key=lambda item: item.time_ns) for start, end in pairwise(cuts)]


def commands_at(frames: Sequence[Sequence[_Timed]], commands: Sequence[Command]) -> list[Command | None]:
    """The command in force at each frame, if any. `frames` are in their `clock_runs`."""
    runs = clock_runs(commands)
    if len(runs) != len(frames):
        if _overlap(runs) or _overlap(frames):  # a time then names two moments
            return [None for run in frames for _ in run]
        runs = [sorted(commands)] * len(frames)
    found: list[Command | None] = []
    for frame_run, run in zip(frames, runs, strict=True):
        times_ns = [command.time_ns for command in run]
        for frame in frame_run:
            after = bisect_right(times_ns, frame.time_ns)
            near = [
                c
                for c in run[max(after - 1, 0) : after + 1]
                if -SAME_MOMENT_NS <= frame.time_ns - c.time_ns <= MAX_AGE_NS
            ]
            # On simulated time, whatever comes before the first tick is stamped 0.
            found.append(_nearest(near, frame.time_ns) if frame.time_ns else None)
    return found


def _nearest(commands: Sequence[Command], time_ns: int) -> Command | None:
    return min(commands, key=lambda command: abs(command.time_ns - time_ns), default=None)


def _overlap(runs: Sequence[Sequence[_Timed]]) -> bool:
    spans = sorted((run[0].time_ns, run[-1].time_ns) for run in runs if run)
    return any(start <= end for (_, end), (start, _) in pairwise(spans))


def label_of(command: Command | None, topic: Topic, lock: float, has_speeds: bool) -> float | None:
    """The label, unless the stick is idle, or a yaw rate in reverse leaves the wheels' side open."""
    if command is None or (has_speeds and not command.turn and not command.speed_m_s):
        return None
    if command.speed_m_s < 0 and not is_ackermann(topic):
        return None
    return min(max((1 - command.turn / lock) / 2, 0.0), 1.0)


def throttle_of(command: Command) -> float:
    return min(max(command.speed_m_s / FULL_SPEED_M_S, -1.0), 1.0)
