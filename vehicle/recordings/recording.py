"""What every format is read into, and which of its frames carry a label."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lapproof.errors import InputError
from lapproof.vehicle.model.model import LabelKind
from lapproof.vehicle.model.preprocessing import Image

ASSUMED_PERIOD_S = 0.05  # between frames whose times are missing or run backwards
MAX_FRAMES = 2_000_000  # that a tub or a table may list: 27 hours at 20 a second
MAX_PIXELS = 1 << 26  # OpenCV takes its cap for images from the environment, where the command line puts it

# Who drove, by a record's mode. DonkeyCar's are user, local_angle and local; the rest are of other tables.
PERSON = re.compile(r"user|manual|human|teleop|joystick|rc", re.IGNORECASE)
AUTOPILOT = re.compile(r"local.*|auto.*|pilot|ai", re.IGNORECASE)
PILOT_STEERS_ONLY = "local_angle"


@dataclass(frozen=True, eq=False)
class Frame:
    """One image of a camera or a recording, and what was recorded with it."""

    number: int  # from 0 in the recording's own order; deleted and damaged frames leave gaps
    image: Image
    time_s: float  # on a clock that never runs backwards; a recording's starts at 0
    label: float | None = None  # v, from 0 (left) to 1 (right)
    troubled: bool = False  # near a fault or the operator's mark, so nothing is to be learnt from it
    generated: str | None = None  # the mark of an image that `explore` made
    throttle: float | None = None  # from -1 to 1, if it was recorded
    deleted: bool = False  # by its owner, from a tub that was opened with `keep_deleted`

    @property
    def time_ns(self) -> int:
        return round(self.time_s * 1e9)


class Recording(ABC):
    """Frames in the order they were taken. It can be iterated any number of times."""

    def __init__(self, path: Path, format_name: str, label_kind: LabelKind | None) -> None:
        self.path = path
        self.format_name = format_name
        self.label_kind = label_kind
        self.notes: list[str] = []  # what had to be assumed, for the user to read
        self.damaged = 0  # frames that the latest pass skipped
        self.counts: dict[str, int] = {}  # of whatever else is left out or missing, named as in a log

    @abstractmethod
    def __len__(self) -> int:
        """How many frames the recording lists. Some may turn out to be damaged."""

    @abstractmethod
    def _read(self) -> Iterator[Frame | None]:
        """Each frame, or None for a damaged one."""

    def __iter__(self) -> Iterator[Frame]:
        self.damaged = intact = 0
        for frame in self._read():
            if frame is None:
                self.damaged += 1
            else:
                intact += 1
                yield frame
        if not intact:
            raise InputError(
                f"{self.path}: none of its frames can be read: they are missing, damaged or over "
                f"{MAX_PIXELS // 10**6} megapixels. Copy the recording again."
            )


def person_steered(mode: str) -> bool:
    """Whether the mode is a person's, as an empty one is. As in DonkeyCar, an unknown one is not."""
    return not mode or PERSON.fullmatch(mode) is not None


def throttle_sent(mode: str, users: float | None, pilots: float | None) -> float | None:
    """The throttle that drove the car in this mode: the user's or the autopilot's."""
    return users if person_steered(mode) or mode.lower() == PILOT_STEERS_ONLY else pilots
