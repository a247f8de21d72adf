"""Who stopped the car, from the detail of a `stop` event. See docs/formats/log.md."""

from __future__ import annotations

from typing import Literal

from monitor.log.records import STOP, Event

BY_MONITOR = ("an incident lasted", "the monitor flagged")
AS_PLANNED = ("the recording ended", "the time was up")


def stopped_by(event: Event) -> Literal["monitor", "person"] | None:
    """None for another kind of event or a planned end. A stop of unknown cause counts as a person's."""
    if event.kind != STOP or event.detail in AS_PLANNED:
        return None
    return "monitor" if event.detail.startswith(BY_MONITOR) else "person"
