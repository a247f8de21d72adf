"""How far a problem's searches have come: for a progress bar, and for a verdict if they are cut off."""

from __future__ import annotations

import math

from offline_verify.outcome import Unknown
from offline_verify.problem import Problem, Region
from offline_verify.solver.search import Search
from vehicle.progress import Report


class Standing:
    """Give `note` to `Effort.watch`."""

    def __init__(self, problem: Problem, report: Report) -> None:
        self._problem, self._report = problem, report
        self._floors = dict.fromkeys(problem.regions, -math.inf)
        self._closed: dict[Region, float] = {}
        self._closed_in_all, self._closest, self._method = 0.0, math.inf, "search"

    def note(self, search: Search) -> None:
        region = search.region
        if region not in self._floors or search.problem.network is not self._problem.network:
            return  # a link, a margin or some other problem that was derived from this one
        self._floors[region] = max(self._floors[region], search.floor)
        self._closest, self._method = min(self._closest, search.closest), search.method
        closed = max(tree.closed_share for tree in search.trees)
        self._closed_in_all += closed - self._closed.get(region, 0.0)
        self._closed[region] = closed
        self._report("Per cent closed", int(100 * self._closed_in_all / len(self._floors)), 100)

    def timed_out(self) -> Unknown:
        margins = min(self._floors.values(), default=-math.inf), self._closest
        known = (margin if math.isfinite(margin) else None for margin in margins)
        return Unknown("the time limit was reached", self._method, True, *known)
