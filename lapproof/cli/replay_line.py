"""A replay's progress and its monitor's state, on one line of a terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn
from rich.progress import Progress as ProgressDisplay

from lapproof.cli.terminal import progress_lines
from lapproof.progress import Progress
from lapproof.vehicle.loop import Watch
from lapproof.vehicle.pilot import Step
from lapproof.vehicle.recordings import Frame


@contextmanager
def replay_line() -> Iterator[tuple[Progress, list[Watch]]]:
    """Yield the callback for progress, and the watchers that keep the line up to date."""
    if not sys.stderr.isatty():
        yield progress_lines(), []
        return
    columns = BarColumn(12), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    with ProgressDisplay(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=5
    ) as line:
        task, flagged = line.add_task("", total=None), 0

        def watch(frame: Frame, step: Step | None, sent: Mapping[str, Any]) -> None:
            nonlocal flagged
            if step:
                flagged += step.flagged
                state = "+".join(step.alarms) or "inside"
                line.update(
                    task, description=f"frame {frame.number}, v {step.v:.2f}, {flagged} flagged, {state}"
                )

        def report(stage: str, done: int, total: int | None) -> None:
            line.update(task, completed=done, total=total)

        yield report, [watch]
