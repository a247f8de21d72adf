"""The frame watcher, for a loop that is not ours: it runs each new frame through the model, and logs it."""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Iterable

from lapproof.monitor.log.records import FAULT
from lapproof.vehicle.loop import Clock
from lapproof.vehicle.pilot import Pilot, Step
from lapproof.vehicle.recorder import Recorder
from lapproof.vehicle.safety.controller import ControlEvent, Observation, command_fields
from lapproof.vehicle.safety.supervisor import Stop
from lapproof.vehicle.user_frames import Colours, UserFrame, as_frame

REMEMBERED_FRAMES = 32  # a stuck driver may go round its ring of buffers, and V4L2 allows this many

logger = logging.getLogger("lapproof")


class FrameWatcher:
    """Tells new frames from old by their content, since such a loop offers both, with no time on them."""

    def __init__(self, pilot: Pilot, log: Recorder, colours: Colours | None, clock: Clock) -> None:
        self._pilot, self._log, self._colours, self._clock = pilot, log, colours, clock
        self._seen: deque[int] = deque(maxlen=REMEMBERED_FRAMES)
        self._is_new = False
        self._seen_s = -math.inf
        self.step: Step | None = None  # of the latest new frame
        self.alive = False  # whether the image has ever changed; the first one may be of any age
        log.on_drop = logger.warning

    def look(self, image: UserFrame | None) -> None:
        """Run the model if the image is new. Raises InputError for what is no frame, or the model's error."""
        now_s, self._is_new = self._clock(), False
        frame = as_frame(image, self._colours)
        # One camera refills its array, and another part may copy a frame that is old.
        if (content := hash(frame.tobytes())) not in self._seen:
            self.step = self._pilot.step(frame, now_s, colours="bgr" if self._colours else None)
            self.alive = bool(self._seen)
            self._is_new, self._seen_s = True, now_s
            self._seen.append(content)

    def observation(self, now_s: float) -> Observation:
        if not self.alive:
            return Observation(self.step, math.inf, is_new=False)
        problem = "the model is too slow" if self._is_new else "the camera is silent or frozen"
        return Observation(self.step, now_s - self._seen_s, self._is_new, problem)

    def log_frame(self, steering: float, throttle: float, mode: str) -> None:
        """Log the frame with the command that was sent, if the latest look found a new one."""
        if self._is_new and self.step:
            self._is_new = False
            latency_s = self._clock() - self._seen_s
            sent = command_fields(steering, throttle, mode)
            self._log.frame(self.step, time_ns=round(self._seen_s * 1e9), latency_ns=latency_s * 1e9, **sent)

    def log_events(self, events: Iterable[ControlEvent]) -> None:
        """Log the events and warn of faults. Send the command first: a stalled terminal blocks a warning."""
        events = list(events)
        for event in events:
            self._log.event(*event, round(self._clock() * 1e9))
        for event in events:
            if event.kind == FAULT:
                logger.warning("fault: %s", event.detail)


def fault_of(error: BaseException) -> Stop:
    return Stop("fault", str(error) or repr(error))
