"""The one loop. Car, simulator and replay differ only in frame source, actuator and clock."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lapproof.vehicle.model.preprocessing import Preprocessing
from lapproof.vehicle.pilot import Pilot, Step
from lapproof.vehicle.recorder import Recorder
from lapproof.vehicle.recordings import Frame

# Sends a frame's command, and returns the fields of its record that say what was sent.
Act = Callable[[Frame, "Step | None"], Mapping[str, Any]]
# Is shown a frame, its step and what was sent, once they are logged. On a car it must not wait.
Watch = Callable[[Frame, "Step | None", Mapping[str, Any]], None]
Clock = Callable[[], float]  # seconds, on the clock that stamped the frames


def run_loop(
    frames: Iterable[Frame],
    pilot: Pilot | None,
    act: Act,
    recorder: Recorder,
    clock: Clock | None = None,
    watch: Watch | None = None,
) -> None:
    """Drive until the frames run out. With no clock, as in a replay, a frame is new when it arrives.

    With no pilot a person drives, and the pictures are logged at the size that training takes.
    """
    for frame in frames:
        arrived_ns = time.perf_counter_ns()
        age_ns = round((clock() - frame.time_s) * 1e9) if clock else 0
        step = pilot.step(frame.image, frame.time_s, colours="bgr") if pilot else None
        sent = act(frame, step)
        fields = {"latency_ns": age_ns + time.perf_counter_ns() - arrived_ns, "label": frame.label, **sent}
        fields["generated"] = frame.generated
        time_ns = round(frame.time_s * 1e9)
        if step:
            recorder.frame(step, frame.number, time_ns, **fields)
        else:
            recorder.picture(Preprocessing().resize(frame.image), frame.number, time_ns, **fields)
        if watch:
            watch(frame, step, sent)


def unsupervised(actuate: Callable[[float, float], None], throttle: float) -> Act:
    """The network's steering at a fixed throttle, for where there is no real car."""

    def act(frame: Frame, step: Step | None) -> Mapping[str, Any]:
        steering, sent = (step.steering, throttle) if step and step.finite else (0.0, 0.0)
        actuate(steering, sent)
        return {"throttle": sent}

    return act
