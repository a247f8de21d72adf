"""A replay's progress and its monitor's state, on one line of a terminal."""

from __future__ import annotations

from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn
from rich.progress import Progress as ProgressDisplay

from lapproof.monitor.wording import graded_cause
from lapproof.vehicle.pilot import Step


class ReplayLine:
    """Appears at the first frame, below whatever was printed before. Its text is made only when drawn."""

    def __init__(self) -> None:
        columns = BarColumn(12), TaskProgressColumn(), TextColumn("{task.fields[line]}", markup=False)
        self._display = ProgressDisplay(
            *columns,
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=5,
        )
        self._task = self._display.add_task("", total=None, line=self)
        self._latest: tuple[int, Step] | None = None
        self._flagged = 0

    def __str__(self) -> str:
        if self._latest is None:
            return ""
        number, step = self._latest
        state = graded_cause(step.alarms, step.cause) if step.flagged else "inside"
        return f"frame {number}, v {step.v:.2f}, {self._flagged} flagged, {state}"

    def on_step(self, number: int, step: Step) -> None:
        if self._latest is None:
            self._display.start()
        self._latest = number, step
        self._flagged += step.flagged

    def progress(self, stage: str, done: int, total: int | None) -> None:
        self._display.update(self._task, completed=done, total=total)

    def close(self) -> None:
        self._display.stop()
