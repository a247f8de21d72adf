"""Grouping flagged frames, faults and marks into incidents."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

from lapproof.monitor.monitor import is_hazard
from lapproof.monitor.wording import PICTURE_ALARMS, Grade, alarms_in_words, in_words

QUIET_NS = 1_000_000_000  # clean frames for this long end an incident
LEAD_UP_NS = 3_000_000_000  # before trouble, what is held back from the domain and kept as images


@dataclass(frozen=True)
class Incident:
    """A run of flagged frames, faults and marks, with no long quiet between them."""

    id: str  # the log's id and the first frame, as in "k7qd2x-1040"
    first: int
    last: int
    start_ns: int
    end_ns: int
    flagged: int  # frames
    causes: tuple[str, ...]  # the frames' alarms, and "fault" or "mark"
    hazards: int = 0  # those of its flagged frames to stop for
    cause: str = ""  # in plain words: the commonest among its hazards, or else among its notices

    @property
    def grade(self) -> Grade | None:
        """That of its gravest frame, or None if no frame was flagged."""
        return ("hazard" if self.hazards else "notice") if self.flagged else None

    @property
    def story(self) -> str:
        """Its `cause`, and all that this does not speak for, such as a frozen camera or a mark."""
        others = [in_words(name) for name in self.causes if name not in PICTURE_ALARMS]
        return "; ".join(dict.fromkeys(filter(None, [self.cause, *others])))

    @property
    def graded_story(self) -> str:
        """The same after its grade, as in "hazard: out of focus; the operator marked it"."""
        return f"{self.grade}: {self.story}" if self.grade else self.story


class IncidentTracker:
    """The incidents of the frames and events that it is given, in order. `IncidentScan` feeds it a log."""

    def __init__(self, log_id: str) -> None:
        self.incidents: list[Incident] = []
        self._log_id = log_id
        self._quiet = False  # whether a clean frame has come since the last alarm
        self._causes: Counter[tuple[bool, str]] = Counter()  # the latest incident's, by whether a hazard
        self._leading = (False, 0, "")  # of those: whether it is a hazard, its count, and its words

    def frame(
        self, number: int, time_ns: int, alarms: Collection[str], cause: str | None = None
    ) -> str | None:
        """Add a frame, with its `cause` if known. Returns its incident's id, or None if it is clean."""
        if not alarms:
            self._quiet = True
            return None
        name = self._add(number, time_ns, alarms, flagged=1)
        hazard, words = is_hazard(alarms), cause or alarms_in_words(alarms)
        self._causes[hazard, words] += 1
        self._leading = max(self._leading, (hazard, self._causes[hazard, words], words), key=lambda r: r[:2])
        latest = self.incidents[-1]
        self.incidents[-1] = replace(latest, hazards=latest.hazards + hazard, cause=self._leading[2])
        return name

    def trouble(self, number: int, time_ns: int, cause: str) -> str:
        """Add a cause that is no alarm. Returns its incident's id."""
        return self._add(number, time_ns, (cause,), flagged=0)

    def _add(self, number: int, time_ns: int, causes: Collection[str], flagged: int) -> str:
        latest = self.incidents[-1] if self.incidents else None
        if latest is None or (self._quiet and number > latest.last and time_ns - latest.end_ns > QUIET_NS):
            latest = Incident(f"{self._log_id}-{number}", number, number, time_ns, time_ns, 0, ())
            self.incidents.append(latest)
            self._causes, self._leading = Counter(), (False, 0, "")
        self.incidents[-1] = replace(
            latest,
            last=max(latest.last, number),
            end_ns=max(latest.end_ns, time_ns),
            flagged=latest.flagged + flagged,
            causes=tuple(sorted({*latest.causes, *causes})),
        )
        self._quiet = False
        return latest.id
