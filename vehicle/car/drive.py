"""A drive on a real car: the loop, with camera, operator, supervisor and watchdog around it."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lapproof.errors import InputError
from lapproof.monitor.log.records import FAULT
from lapproof.staging import require_new
from lapproof.vehicle.cameras.camera import Camera
from lapproof.vehicle.car.settings import CarSettings
from lapproof.vehicle.controls.operator import Operator
from lapproof.vehicle.controls.operator_input import OperatorInput
from lapproof.vehicle.loop import run_loop
from lapproof.vehicle.model.model import Model
from lapproof.vehicle.pilot import Pilot, Step
from lapproof.vehicle.recorder import Recorder, nearest_folder, room_s
from lapproof.vehicle.recordings import Frame
from lapproof.vehicle.safety.controller import Controller, Observation, command_fields, unproved
from lapproof.vehicle.safety.signals import Signals, stopping_on_signals
from lapproof.vehicle.safety.supervisor import State, Stop
from lapproof.vehicle.safety.watchdog import Watchdog
from lapproof.vehicle.view.live import LiveView

IDLE_S = 0.02  # between looks at the operator, while there is no new frame
MIN_ROOM_S = 10  # of logging, for a drive to start
DROPPING_S = 1.0  # after its latest drop, a log counts as sound again


@dataclass(frozen=True)
class DriveOptions:
    """The log's header records these."""

    arm: bool = False
    no_deadman: bool = False
    allow_unproved: bool = False
    by_hand: bool = False  # a person drives; a model, if there is one, only watches
    seconds: float | None = None


@contextmanager
def prepare_drive(car: CarSettings, model: Model | None, out: Path, options: DriveOptions) -> Iterator[Drive]:
    """Open everything, the log last, so that a failure leaves nothing behind. For the main thread only."""
    require_new(out)
    _require_room(car, out)
    bar = _bar_to_arming(car, model, options)
    if bar and options.arm:
        raise InputError(f"will not arm: {bar.detail}.")
    camera = Camera(car.camera)
    with ExitStack() as stack:
        watchdog = stack.enter_context(Watchdog(car, car.safety.timeout_s))
        pilot = Pilot(model, car.waypoint, car.inference) if model else None
        stack.enter_context(camera)
        operator = Operator(
            car.operator, car, lambda: watchdog.status.telemetry, options.by_hand, options.no_deadman
        )
        stack.enter_context(closing(operator))
        signals = stack.enter_context(stopping_on_signals(watchdog))
        about = {
            "source": car.camera.source,
            "car": car.model_dump(),
            "deadman": operator.deadman,
            **vars(options),
        }
        recorder = stack.enter_context(Recorder(pilot, out, car.log, about))
        recorder.on_drop = lambda _: None  # the status line shows it; a tick must not wait for a terminal
        yield Drive(car, options, bar, pilot, camera, operator, watchdog, signals, recorder)


def _require_room(car: CarSettings, out: Path) -> None:
    if room_s(car.log, out, car.camera.fps) < MIN_ROOM_S:
        what = "frames" if car.log.record == "none" else "images"
        raise InputError(
            f"{nearest_folder(out)}: the disk is nearly full, so the log would drop its {what} within "
            f"{MIN_ROOM_S} s. Make room, or put the log on another disk."
        )


def _bar_to_arming(car: CarSettings, model: Model | None, options: DriveOptions) -> Stop | None:
    """What rules out arming for the whole drive."""
    deadman = car.operator.choose_deadman()
    if not options.by_hand:
        if model is None:
            raise InputError("no MODEL was given. Name a model's folder, or record by hand with --manual.")
        if not options.allow_unproved and (refusal := unproved(model, "--allow-unproved")):
            return Stop("barred", refusal)
    if deadman is None and not options.no_deadman:
        return Stop("barred", "there is no dead-man. Use a terminal or --gamepad, or pass --no-deadman")
    return None


@dataclass
class Drive:
    """Only `run` changes it. Another thread may read `state`, `step`, `frames` and `warnings`."""

    car: CarSettings
    options: DriveOptions
    bar: Stop | None
    pilot: Pilot | None
    camera: Camera
    operator: Operator
    watchdog: Watchdog
    signals: Signals
    recorder: Recorder

    def __post_init__(self) -> None:
        self._controller = Controller(self.car.safety, State(stop=self.bar), self.options.by_hand)
        self.step: Step | None = None
        self.frames = 0
        self._started_s = math.inf
        self._ending: Stop | None = None
        self._dropped = 0
        self._view: LiveView | None = None

    @property
    def state(self) -> State:
        return self._controller.state

    @property
    def warnings(self) -> list[str]:
        """What the operator should know now, beyond the mode and the cause of a stop."""
        drop, stop = self.recorder.writer.latest_drop, self.state.stop
        texts = (self.operator.warning, self.watchdog.status.problem, drop and drop.detail)
        return [text for text in texts if text and not (stop and stop.detail == text)]

    def run(self, view: LiveView | None = None) -> None:
        """Drive until a signal, the quit key, the end of a recording or the time limit."""
        self._started_s, self._view = time.monotonic(), view
        if view:
            view.mode = self._mode
        try:
            watch = view.show if view else None
            run_loop(self._frames(), self.pilot, self._act, self.recorder, time.monotonic, watch)
        except BaseException as error:
            self.watchdog.stop()  # before the log is closed, which may wait for the disk
            self.recorder.event(FAULT, f"the loop failed: {error!r}")
            raise
        self.recorder.event("end", self._ending.detail if self._ending else "")

    def _mode(self) -> tuple[str, str]:
        state = self.state
        return state.mode, state.stop.detail if state.stop else "; ".join(self.warnings)

    def _frames(self) -> Iterator[Frame]:
        while self._ending is None:
            left_s = self.car.safety.timeout_s - self.camera.silence_s(time.monotonic())
            if frame := self.camera.take(left_s if 0 < left_s < IDLE_S else IDLE_S):
                yield frame
            else:
                self._tick(None)

    def _act(self, frame: Frame, step: Step | None) -> Mapping[str, Any]:
        self.step, self.frames = step, self.frames + 1
        state = self._tick(frame)
        if self.camera.is_behind(frame):
            self.recorder.writer.count("late_ticks")
        if dropped := self.camera.dropped - self._dropped:
            self._dropped += dropped
            self.recorder.writer.count("camera_dropped_frames", dropped)
        sent = command_fields(state.steering, state.throttle, state.mode)
        return {**sent, "telemetry": self.watchdog.status.telemetry or None}

    def _tick(self, frame: Frame | None) -> State:
        """Only a new frame renews the watchdog's order. A stop needs none."""
        now_s = time.monotonic()
        wishes = self._wishes(now_s)
        if self.options.arm and frame is not None and self.frames == 1:
            self._controller.request_arming(now_s)
        self._ending = self._ending or self._reason_to_end(now_s, wishes)
        age_s = now_s - frame.time_s if frame else self.camera.silence_s(now_s)
        seen = Observation(self.step, age_s, frame is not None, self.camera.problem)
        state, events = self._controller.tick(now_s, seen, wishes, self._stops(now_s))
        if not state.armed:
            self.watchdog.stop()
        elif frame:
            self.watchdog.drive(state.arming, state.steering, state.throttle)
        for event in events:
            self.recorder.event(*event)
        return state

    def _wishes(self, now_s: float) -> OperatorInput:
        wishes = self.operator.poll(now_s, self.state.armed)
        if self._view and self.frames:  # an earlier stop waits for the frame on which --arm would set off
            return self._view.add_buttons(wishes)
        return wishes

    def _reason_to_end(self, now_s: float, wishes: OperatorInput) -> Stop | None:
        if self.signals.ending:
            return Stop("operator", f"ended by {self.signals.ending}")
        if wishes.quit:
            return Stop("operator", "the operator quit")
        if self.camera.ended:
            return Stop("end", "the recording ended")
        if now_s - self._started_s >= (self.options.seconds or math.inf):
            return Stop("end", "the time was up")
        return None

    def _stops(self, now_s: float) -> Iterator[Stop]:
        yield from filter(None, (self._ending, self.bar, self.operator.absence))
        if self.signals.paused:
            self.signals.paused = False
            yield Stop("operator", "lapproof was suspended")
        status, drop = self.watchdog.status, self.recorder.writer.latest_drop
        if status.problem:
            yield Stop("device", status.problem)
        if self.state.armed and status.ended >= self.state.arming:
            yield Stop("fault", status.cause)
        # Laps by hand are driven for the log alone. The network needs no disk to be safe, and drives on.
        if self.options.by_hand and drop and now_s - drop.time_s < DROPPING_S:
            yield Stop("device", drop.detail)
