"""The times of frames, as programs and spreadsheets write them into a table's column."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timezone
from itertools import groupby, pairwise

from lapproof.tables import parse_grouped

TIME_OF_DAY = re.compile(r"\b(\d\d?):(\d\d):(\d\d(?:[.,]\d+)?)\s*([ap]m)?", re.IGNORECASE)
SHORTEST_STEP_S = 1e-3  # between frames. A column with shorter ones counts days, as a spreadsheet does
PACE_ROWS = 32  # over which those steps are averaged, since frames may be stamped in bursts
DAY_S = 86_400


def clocks_s(cells: Sequence[str]) -> list[float | None]:
    """A column's times in seconds. Numbers are in the unit that puts most frames from 1 ms to 5 s apart."""
    clocks = _spread([parse_grouped(cell) for cell in cells])
    if set(clocks) == {None}:
        dates = [date_s(cell, None) for cell in cells]
        is_iso = all(date is not None for date, cell in zip(dates, cells, strict=True) if cell)
        return _spread(dates if is_iso else [_time_of_day_s(cell) for cell in cells])
    step = _usual_step(clocks, 1)
    per_s = next((unit for unit in (1, 1e3, 1e6) if step < 5 * unit), 1e9)
    if max(step, _usual_step(clocks, min(math.ceil(len(clocks) / 4), PACE_ROWS))) < SHORTEST_STEP_S:
        per_s = 1 / DAY_S
    return [None if clock is None else clock / per_s for clock in clocks]


def _usual_step(clocks: Sequence[float | None], rows: int) -> float:
    """The median, over every stretch of so many rows in which the clock advances, of its mean step."""
    pairs = zip(clocks, clocks[rows:], strict=False)
    steps = [(now - before) / rows for before, now in pairs if before is not None and now is not None]
    return statistics.median([step for step in steps if step > 0] or [1])


def _spread(clocks: list[float | None]) -> list[float | None]:
    """The times, with equal ones spread over the clock's least step, as if it had not been rounded."""
    runs = [(clock, len(list(run))) for clock, run in groupby(clocks)]
    times = (clock for clock, _ in runs if clock is not None)
    tick = min((later - clock for clock, later in pairwise(times) if later > clock), default=0.0)
    spread: list[float | None] = []
    for (clock, count), (later, _) in pairwise([*runs, (None, 0)]):
        if clock is None or later is None or later < clock:
            spread += [clock] * count
        else:
            spread += [clock + tick * index / count for index in range(count)]
    return spread


def date_s(text: str, pattern: str | None) -> float | None:
    """Seconds since 1970 of a date in this `strptime` pattern, or with no pattern of an ISO date."""
    with suppress(ValueError):
        date = datetime.strptime(text, pattern) if pattern else datetime.fromisoformat(text.removesuffix("Z"))
        return date.replace(tzinfo=date.tzinfo or timezone.utc).timestamp()
    return None


def _time_of_day_s(text: str) -> float | None:
    """Seconds since midnight. The date is ignored: 01/02 is ambiguous, and only the steps matter."""
    if not (time := TIME_OF_DAY.search(text)):
        return None
    hours = int(time[1])
    if time[4]:
        hours = hours % 12 + (12 if time[4].lower() == "pm" else 0)
    return 3600 * hours + 60 * int(time[2]) + float(time[3].replace(",", "."))
