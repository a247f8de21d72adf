"""Those who watch a replay. With a live page it runs in real time, and can be marked and stopped."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

from lapproof.monitor.log.records import MARK, STOP
from lapproof.vehicle.controls.operator_input import OperatorInput
from lapproof.vehicle.loop import Watch
from lapproof.vehicle.pilot import Step
from lapproof.vehicle.recorder import Recorder
from lapproof.vehicle.recordings import Frame
from lapproof.vehicle.view.live import LiveView

LONGEST_PAUSE_S = 0.5  # a recording of stills may have hours between two


class Observers:
    def __init__(self, watchers: Sequence[Watch] = (), view: LiveView | None = None) -> None:
        self.view = view
        self.begun = False  # a frame has been logged, so there may be marks to lose
        self.interrupted = False  # a signal handler sets this, to end the replay as the page's Stop does
        self._watchers = watchers
        self._previous_s: float | None = None
        self._due_s = time.monotonic()
        if view:
            view.mode = lambda: ("replay", "")

    def watch(self, frame: Frame, step: Step | None, sent: Mapping[str, Any]) -> None:
        for watcher in self._watchers:
            watcher(frame, step, sent)
        if self.view:
            if self._previous_s is not None:
                self._due_s += min(frame.time_s - self._previous_s, LONGEST_PAUSE_S)
            self._previous_s, self._due_s = frame.time_s, max(self._due_s, time.monotonic())
            time.sleep(max(self._due_s - time.monotonic(), 0))
            self.view.show(frame, step, sent)

    def stops(self, recorder: Recorder, time_ns: int) -> bool:
        """Whether the replay ends with the frame just logged. Logs any mark or stop at that frame's time."""
        self.begun = True
        wishes = OperatorInput(stop=self.interrupted)
        if self.view:
            wishes = self.view.add_buttons(wishes)
        if wishes.mark:
            recorder.event(MARK, "by the operator", time_ns)
        if wishes.stop:
            recorder.event(STOP, "the operator stopped the replay", time_ns)
        return wishes.stop
