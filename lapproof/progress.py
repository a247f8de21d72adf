"""Progress, on standard error: bars on a terminal, and a plain line now and then anywhere else."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vehicle.progress import Report

LINE_EVERY_S = 5.0


@contextmanager
def progress_bars() -> Iterator[Report]:
    """Yield a callback that keeps a bar for each stage it is told of. The bars go when the work is done."""
    if not sys.stderr.isatty():
        yield progress_lines()
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

    tasks: dict[str, TaskID] = {}
    stages = TextColumn("{task.description}", markup=False)  # a stage may hold a user's file name
    columns = stages, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=4
    ) as bars:

        def report(stage: str, done: int, total: int | None) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage, total=total)
            bars.update(tasks[stage], completed=done, total=total)

        yield report


def progress_lines(clock: Callable[[], float] = time.monotonic) -> Report:
    """For a pipe, a journal or a notebook. Short work prints nothing."""
    said_s = clock()

    def report(stage: str, done: int, total: int | None) -> None:
        nonlocal said_s
        if clock() - said_s >= LINE_EVERY_S:
            said_s = clock()
            print(f"{stage}: {done}" + (f" of {total}" if total else ""), file=sys.stderr, flush=True)

    return report
