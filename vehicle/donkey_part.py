"""Parts for DonkeyCar's vehicle loop. They go after its DriveMode, and import nothing of DonkeyCar's."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from monitor.errors import InputError
from monitor.log.records import FAULT
from monitor.paths import PathName
from vehicle.pilot import Pilot, Step
from vehicle.recorder import LogSettings, Recorder
from vehicle.safety.supervisor import Inputs, SafetySettings, State, Stop, advance
from vehicle.user_frames import Colours, UserFrame, as_frame, require_colours

BY_HAND, STEERING_ONLY, AUTOPILOT = "user", "local_angle", "local"  # the values of 'user/mode'
REMEMBERED_FRAMES = 32  # a stuck driver may go round its ring of buffers, and V4L2 allows this many

Clock = Callable[[], float]
_logger = logging.getLogger("lapproof")


class _OurThrottle(float):
    """The loop hands an output back as the next input, unless an earlier part has written over it."""


class _Lookout:
    """Runs each new frame through the model, and logs it. The loop offers old ones too, and None."""

    def __init__(self, pilot: Pilot, log: Recorder, colours: Colours, timeout_s: float, clock: Clock) -> None:
        self._pilot, self._log, self._colours = pilot, log, colours
        self._timeout_s, self._clock = timeout_s, clock
        self._seen: deque[int] = deque(maxlen=REMEMBERED_FRAMES)
        self._is_new = False
        self._seen_s = -math.inf
        self._error: str | None = None
        self._reported: str | None = None
        self.step: Step | None = None  # of the latest new frame
        self.alive = False  # whether the picture has ever changed; the first one may be of any age

    def look(self, image: UserFrame | None) -> None:
        now_s, self._is_new, self._error = self._clock(), False, None
        if image is None:
            return
        try:
            frame = as_frame(image, self._colours)
            # By content: one camera refills its array, and another part may copy a frame that is old.
            if (content := hash(frame.tobytes())) not in self._seen:
                self.step = self._pilot.step(frame, now_s, colours="bgr")
                self.alive, self._is_new, self._seen_s = bool(self._seen), True, now_s
                self._seen.append(content)
        except Exception as error:  # it would end the loop, and some of DonkeyCar's actuators then drive on
            self._error = str(error) or repr(error)

    def trouble(self, now_s: float) -> Stop | None:
        if self._error:
            return Stop("fault", self._error)
        if self.alive and now_s - self._seen_s < self._timeout_s:
            return None
        cause = "the model is too slow" if self._is_new and self.alive else "the camera is silent or frozen"
        return Stop("device", f"no fresh frame for {self._timeout_s * 1000:.0f} ms: {cause}")

    def record(self, steering: float, throttle: float, mode: str, trouble: Stop | None) -> None:
        if self._is_new and self.step:
            self._log.frame(
                self.step,
                time_ns=round(self._seen_s * 1e9),
                steering=steering,
                throttle=throttle,
                mode=mode,
                latency_ns=(self._clock() - self._seen_s) * 1e9,
                # Steering at a standstill or in reverse is no example to learn from.
                manual_steering=steering if mode == "manual" and throttle > 0 else None,
            )
        detail = trouble.detail if trouble and (self.alive or self._error) else None
        if detail and not self._reported:
            self.note(FAULT, detail)
        self._reported = detail

    def note(self, kind: str, detail: str = "") -> None:
        self._log.event(kind, detail, round(self._clock() * 1e9))
        if kind == FAULT:
            _logger.warning("fault: %s", detail)


class DonkeyMonitor:
    """Watches and logs while a person or another pilot drives. It never changes a command.

    Inputs: 'cam/image_array', 'user/mode', 'steering', 'throttle'. Output: 'pilot/flagged'.
    """

    def __init__(
        self,
        pilot: Pilot,
        logs: PathName,
        *,
        timeout_s: float = 0.5,
        log_settings: LogSettings | None = None,
        colours: Colours = "rgb",
        clock: Clock = time.monotonic,
    ) -> None:
        require_colours(colours)
        self.log = Recorder.next_in(pilot, logs, log_settings, {"source": "donkeycar", "by_hand": True})
        self._lookout, self._clock = _Lookout(pilot, self.log, colours, timeout_s, clock), clock

    def run(self, image: UserFrame | None, mode: str | None, steering: Any, throttle: Any) -> bool:
        """Whether the latest frame was flagged, or there is no fresh one."""
        self._lookout.look(image)
        step, trouble = self._lookout.step, self._lookout.trouble(self._clock())
        driver = "manual" if mode == BY_HAND else "own pilot"
        self._lookout.record(_number(steering), _number(throttle), driver, trouble)
        return trouble is not None or step is None or step.flagged

    def shutdown(self) -> None:
        self.log.close(wait=False)  # parts are shut down in order, and the throttle's turn comes after ours


class DonkeyPilot:
    """Drives under the supervisor in the modes 'local' and 'local_angle', and logs in every mode.

    Inputs: 'cam/image_array', 'user/mode', 'steering', 'throttle'. Outputs: 'steering', 'throttle'.
    Leaving the mode 'user' arms it, and is the only way out of a stop.
    """

    def __init__(
        self,
        pilot: Pilot,
        logs: PathName,
        safety: SafetySettings,
        *,
        arm: bool = False,
        allow_unproved: bool = False,
        log_settings: LogSettings | None = None,
        colours: Colours = "rgb",
        clock: Clock = time.monotonic,
    ) -> None:
        if (problem := pilot.model.proof_problem()) and not allow_unproved:
            raise InputError(
                f"The model is not proved, since {problem}. Run 'lapproof verify' on it, or pass "
                "allow_unproved=True."
            )
        require_colours(colours)
        about = {"source": "donkeycar", "safety": safety.model_dump(), "allow_unproved": allow_unproved}
        self.log = Recorder.next_in(pilot, logs, log_settings, about)
        self.state = State()
        self._lookout = _Lookout(pilot, self.log, colours, safety.timeout_s, clock)
        self._safety, self._clock, self._arm_at_start = safety, clock, arm
        self._mode: str | None = None
        self._ticked_s = math.inf
        self._ended = False

    def run(
        self, image: UserFrame | None, mode: str | None, steering: Any, throttle: Any
    ) -> tuple[float, float]:
        """Never None, on which the loop would keep whatever was in its memory."""
        self._lookout.look(image)
        now_s, before = self._clock(), self.state
        trouble = self._lookout.trouble(now_s)
        if mode == BY_HAND:
            self.state, self._arm_at_start = State(arming=before.arming), False
            command, driver = (_number(steering), _number(throttle)), "manual"
        else:
            self.state = advance(before, self._inputs(now_s, mode, trouble), self._safety)
            command = self.state.steering, _OurThrottle(self._throttle(mode, throttle))
            driver = self.state.mode
        self._mode, self._ticked_s = mode, now_s
        self._lookout.record(*command, driver, trouble)
        self._note_changes(before, trouble)
        return command

    def shutdown(self) -> None:
        self._ended = True
        self.log.close(wait=False)

    def _inputs(self, now_s: float, mode: str | None, trouble: Stop | None) -> Inputs:
        arm, step = self._mode == BY_HAND, self._lookout.step
        if self._arm_at_start and self._lookout.alive:
            arm, self._arm_at_start = True, False
        stops = tuple(self._stops(now_s, mode, trouble))
        if step is None:
            return Inputs(now_s, stops, arm)
        return Inputs(now_s, stops, arm, step.steering, flagged=step.flagged, blind=step.blind)

    def _stops(self, now_s: float, mode: str | None, trouble: Stop | None) -> Iterator[Stop]:
        if self._ended:
            yield Stop("barred", "the part has been shut down")
        if mode not in (AUTOPILOT, STEERING_ONLY):
            yield Stop("operator", f"{mode!r} is no driving mode")
        if trouble:
            yield trouble
        if self._lookout.step and not self._lookout.step.finite:
            yield Stop("fault", "the network gave NaN or infinity")
        if now_s - self._ticked_s >= self._safety.timeout_s:
            yield Stop("device", f"the loop stood still for {(now_s - self._ticked_s) * 1000:.0f} ms")

    def _throttle(self, mode: str | None, persons: Any) -> float:
        if mode != STEERING_ONLY or not self.state.armed:
            return self.state.throttle
        forward = self._safety.slow_throttle if self.state.mode == "slow" else self._safety.max_throttle
        return max(-self._safety.max_throttle, min(forward, _number(persons)))

    def _note_changes(self, before: State, trouble: Stop | None) -> None:
        state, stop = self.state, self.state.stop
        if state.armed and not before.armed:
            self._lookout.note("armed")
        if before.armed and not state.armed and not (stop and stop == trouble):  # that one is logged already
            kind = FAULT if stop and stop.kind in ("fault", "device") else "stop"
            self._lookout.note(kind, stop.detail if stop else "the operator took over")
        if stop and state.requested_s is None and (stop != before.stop or before.requested_s is not None):
            _logger.warning("stopped: %s. To arm, switch to the mode 'user' and back.", stop.detail)


def _number(value: Any) -> float:
    """A key that no part has written is None, or holds what we sent. Neither is a person's command."""
    try:
        return float(value) if math.isfinite(value) and not isinstance(value, _OurThrottle) else 0.0
    except TypeError:
        return 0.0
