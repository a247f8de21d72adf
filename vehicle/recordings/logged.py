"""The images of a drive log, labelled with the steering of a person who drove."""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path

from monitor.check import EARLY, FROZEN, NON_FINITE
from monitor.errors import InputError
from monitor.incidents import LEAD_UP_NS
from monitor.log.reader import Log
from monitor.log.records import TROUBLE, Event, FrameRecord, ImageRecord
from vehicle.recordings.image_files import decode_image
from vehicle.recordings.recording import Frame, Recording

REMEMBERED_LABELS = 1024  # an image follows its frame's record by at most an incident's lead-up


class LoggedImages(Recording):
    def __init__(self, path: Path) -> None:
        self._log = Log(path)
        self._trouble_ns: list[int] = []
        self._generated: dict[int, str] = {}
        images = [(record.time_ns, label is not None) for record, label in self._images(self._trouble_ns)]
        self._trouble_ns.sort()
        labelled = [has_label and not self._is_troubled(time_ns) for time_ns, has_label in images]
        if not labelled:
            raise InputError(f"{path}: this log holds no images. Record with '--record all'.")
        self._count = len(labelled)
        super().__init__(path, "log", "steering" if any(labelled) else None)
        if troubled := sum(self._is_troubled(time_ns) for time_ns, _ in images):
            self.notes.append(
                f"frames near a mark, fault or camera alarm, from which nothing is learnt: {troubled}"
            )

    def __len__(self) -> int:
        return self._count

    def _read(self) -> Iterator[Frame | None]:
        start_ns = None
        for record, label in self._images([]):
            start_ns = record.time_ns if start_ns is None else start_ns
            image = decode_image(record.data)
            time_s, troubled = (record.time_ns - start_ns) / 1e9, self._is_troubled(record.time_ns)
            label, generated = None if troubled else label, self._generated.get(record.frame)
            yield None if image is None else Frame(record.frame, image, time_s, label, troubled, generated)

    def _is_troubled(self, time_ns: int) -> bool:
        first = bisect_left(self._trouble_ns, time_ns - LEAD_UP_NS)
        return first < len(self._trouble_ns) and self._trouble_ns[first] <= time_ns + LEAD_UP_NS

    def _images(self, trouble_ns: list[int]) -> Iterator[tuple[ImageRecord, float | None]]:
        """Adds the time of each mark, fault and camera alarm to `trouble_ns`."""
        labels: OrderedDict[int, float] = OrderedDict()
        for item in self._log.read(images=True):
            if isinstance(item, ImageRecord):
                yield item, labels.get(item.frame)
            elif isinstance(item, Event) and item.kind in TROUBLE:
                trouble_ns.append(item.time_ns)
            elif isinstance(item, FrameRecord):
                if item.generated:
                    self._generated[item.number] = item.generated
                if item.manual_steering is None:  # a person who steers vouches for a strange scene
                    trouble_ns += [item.time_ns] * bool({EARLY, FROZEN, NON_FINITE} & set(item.alarms))
                elif abs(item.manual_steering) <= 1:
                    labels[item.number] = (item.manual_steering + 1) / 2
                    if len(labels) > REMEMBERED_LABELS:
                        labels.popitem(last=False)
