"""`Guard`: the safety controller and a watchdog for a notebook, or any loop of the user's own."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from types import TracebackType
from typing import Concatenate, ParamSpec, TypeVar

from lapproof.errors import InputError
from lapproof.files import PathName
from lapproof.monitor.log.records import FAULT
from lapproof.vehicle.frame_watcher import FrameWatcher, fault_of, logger
from lapproof.vehicle.pilot import Pilot, Step
from lapproof.vehicle.recorder import LogSettings, Recorder
from lapproof.vehicle.safety.controller import BY_OPERATOR, ControlEvent, Controller, unproved
from lapproof.vehicle.safety.supervisor import DEVICE_WAIT_S, Mode, SafetySettings, Stop, SupervisorState
from lapproof.vehicle.safety.watchdog_thread import WatchdogThread
from lapproof.vehicle.user_frames import Colours, UserFrame, require_colours

Send = Callable[[float, float], object]  # takes steering and throttle, each from -1 to 1
SEND_WAIT_S = 0.1  # for another thread's call of `send`, after which a stop is sent beside it
HANDLER_WAIT_S = 0.5  # for a signal handler's stop, which the code that it interrupts may be holding up
WAIT_LOOK_S = 0.02

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _interruptible(method: Callable[Concatenate[Guard, _P], _R]) -> Callable[Concatenate[Guard, _P], _R]:
    """A method that a signal handler may interrupt anywhere. It then finishes what the handler deferred."""

    @wraps(method)
    def call(guard: Guard, /, *arguments: _P.args, **options: _P.kwargs) -> _R:
        if (thread := threading.get_ident()) in guard._inside:
            return method(guard, *arguments, **options)
        try:
            guard._inside.add(thread)
            return method(guard, *arguments, **options)
        finally:
            guard._inside.discard(thread)
            if guard._close_pending and not guard._closed:
                guard.close()
            elif cause := guard._pending:
                guard._halt(cause)

    return call


class Guard:
    """Drives a car through `send(steering, throttle)`, and stops it without the loop's help.

    The car starts disarmed, and every stop lasts until `arm` is called again. Frames and stops are logged
    in the next of `logs/drive-0001`, `drive-0002` and so on. Any thread may use it, and a signal
    handler may call `arm`, `stop` and `close`.

        with Guard(pilot, "logs", safety, send) as guard:
            guard.arm()
            for image in frames:
                guard.step(image)
    """

    def __init__(
        self,
        pilot: Pilot,
        logs: PathName,
        safety: SafetySettings,
        send: Send,
        *,
        allow_unproved: bool = False,
        log_settings: LogSettings | None = None,
        colours: Colours | None = None,
    ) -> None:
        require_proof(pilot, allow_unproved)
        if colours is not None:
            require_colours(colours)
        send(0.0, 0.0)  # one that fails must do so now, and not when the car has to stop
        about = {"source": "guard", "safety": safety.model_dump(), "allow_unproved": allow_unproved}
        self.log = Recorder.next_in(pilot, logs, log_settings, about)
        self._frames = FrameWatcher(pilot, self.log, colours, time.monotonic)
        self._controller, self._send = Controller(safety), send
        self._watchdog = WatchdogThread(self._halt)
        self._deciding = threading.RLock()  # never held while the network or `send` runs
        self._stepping, self._sending = threading.RLock(), threading.RLock()
        self._unlogged: list[ControlEvent] = []
        self._closed = self._send_failed = self._close_pending = False
        self._inside: set[int] = set()  # the threads that are in a call of ours
        # A stop that interrupted such a call. Until it is applied, zeros are sent.
        self._pending: Stop | None = None

    def __repr__(self) -> str:
        return f"<Guard: {self.mode}{f', {self.reason}' if self.reason else ''}>"

    @property
    def mode(self) -> Mode:
        """One of "disarmed", "driving", "slow" and "stopped"."""
        return self._controller.state.mode

    @property
    def reason(self) -> str | None:
        """What stopped the car or kept it from being armed, or None."""
        stop = self._controller.state.stop
        return stop.detail if stop else None

    @_interruptible
    def arm(self) -> None:
        """Set off at the next fresh frame, if one comes within 2 s. Call it only at a person's request."""
        with self._deciding:
            if self._closed:
                raise InputError("This guard is closed. Make a new one.")
            if not self._controller.state.armed:
                self._controller.request_arming(time.monotonic())
                self._watchdog.feed(DEVICE_WAIT_S)

    @_interruptible
    def step(self, image: UserFrame | None) -> Step | None:
        """Run the model on a frame, send the command and log both. Any error stops the car, and is raised.

        Returns the step of the newest frame, or None once the guard is closed.
        """
        try:
            with self._stepping:
                return None if self._closed else self._step(image)
        except BaseException as error:
            self._halt(_cause(error))
            raise

    def stop(self) -> None:
        """Stop the car now."""
        cause = Stop("operator", BY_OPERATOR)
        if threading.get_ident() in self._inside:
            self._defer(cause)
        else:
            self._halt(cause)

    def wait(self) -> str | None:
        """Block while the car is armed or about to be, and return `reason`. An interrupt stops the car."""
        try:
            while _is_active(self._controller.state):
                time.sleep(WAIT_LOOK_S)
        except BaseException as error:
            self._halt(_cause(error))
            raise
        return self.reason

    def close(self) -> None:
        """Stop the car and close the log. Later frames are ignored."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Guard:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        cause = _cause(error) if error else Stop("operator", "the guard was closed")
        if threading.get_ident() in self._inside:
            self._close_pending = True
            self._defer(cause)
        elif not self._closed:
            self._close(cause, kind, error, trace)

    @_interruptible
    def _close(
        self,
        cause: Stop,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        try:
            self._halt(cause, closing=True)
            self.log.__exit__(kind, error, trace)
        finally:
            self._watchdog.close()

    def _defer(self, cause: Stop) -> None:
        """Send zeros from a signal handler, and leave the rest of the stop to the call that it interrupted.

        That call may be changing the state, or hold a lock of the log or of the user's `send`. The zeros
        cannot wait for it, since the handler may end the program.
        """

        def send() -> None:
            with suppress(Exception):  # `_halt` tries again, and logs a failure
                self._send_command()

        if not self._closed:
            self._pending = cause
            sending = threading.Thread(target=send, daemon=True)
            sending.start()
            sending.join(HANDLER_WAIT_S)

    def _apply_pending(self) -> None:
        if cause := self._pending:
            self._unlogged += self._controller.stop(cause)
            self._pending = None

    def _step(self, image: UserFrame | None) -> Step | None:
        self._frames.look(image)
        with self._deciding:
            if self._closed:
                return None
            now_s, before = time.monotonic(), self._controller.state
            seen = self._frames.observation(now_s)
            stops = filter(None, [self._watchdog.ending])
            self._unlogged += self._controller.tick(now_s, seen, stops=stops)[1]
            self._apply_pending()
            if (state := self._controller.state).armed:
                self._watchdog.feed(self._controller.settings.timeout_s)
        self._send_command()
        self._rest_if_stopped()
        if not self._closed:
            self._frames.log_frame(state.steering, state.throttle, state.mode)
            self._report(before, state)
        return self._frames.step

    @_interruptible
    def _halt(self, cause: Stop, closing: bool = False) -> bool:
        """Stop the car, and return whether the stop went out. If not, the watchdog tries again."""
        with self._deciding:
            before, is_pending = self._controller.state, cause is self._pending
            self._apply_pending()
            if self._closed and not self._send_failed:  # a newer guard may have the car by now
                return True
            if not is_pending:
                self._unlogged += self._controller.stop(cause)
            state, was_closed = self._controller.state, self._closed
            self._closed |= closing
        failed_before, self._send_failed = self._send_failed, True
        try:
            self._send_command()
            self._send_failed = False
            self._rest_if_stopped()
        except Exception as error:
            if not failed_before:
                self._unlogged.append(ControlEvent(FAULT, f"the stop could not be sent: {error!r}"))
        if not was_closed:
            self._report(before, state)
        return not self._send_failed

    def _send_command(self) -> None:
        """Call `send` until the command in force has gone out last, as a stop may overtake a slow call."""
        our_turn, sent = self._sending.acquire(timeout=SEND_WAIT_S), None
        try:
            while (command := self._command()) != sent:
                self._send(*command)
                sent = command
        finally:
            if our_turn:
                self._sending.release()

    def _command(self) -> tuple[float, float]:
        pending, state = self._pending, self._controller.state  # in this order, as it is cleared last
        return (0.0, 0.0) if pending else (state.steering, state.throttle)

    def _rest_if_stopped(self) -> None:
        with self._deciding:
            if not _is_active(self._controller.state):
                self._watchdog.rest()

    def _report(self, before: SupervisorState, state: SupervisorState) -> None:
        with self._deciding:
            events, self._unlogged = self._unlogged, []
        self._frames.log_events(events)
        if state.stop and _is_active(before) and not _is_active(state) and not self._closed:
            logger.warning("stopped: %s. To drive on, call arm().", state.stop.detail)


def require_proof(pilot: Pilot, allow_unproved: bool) -> None:
    if not allow_unproved and (refusal := unproved(pilot.model, "allow_unproved=True")):
        raise InputError(f"Will not drive: {refusal}.")


def _is_active(state: SupervisorState) -> bool:
    return state.armed or state.requested_s is not None


def _cause(error: BaseException) -> Stop:
    if isinstance(error, Exception):
        return fault_of(error)
    return Stop("operator", "the program was interrupted")
