"""The images of a drive log, labelled with the steering of a person who drove."""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from lapproof.errors import InputError
from lapproof.monitor.incidents import LEAD_UP_NS
from lapproof.monitor.log.reader import Item, Log, Loss
from lapproof.monitor.log.records import TROUBLE, Event, FrameRecord, ImageRecord, stopped_by
from lapproof.monitor.log.writer import IMAGES
from lapproof.vehicle.recordings.decoding import decode_image
from lapproof.vehicle.recordings.recording import LOST, Frame, Recording

REMEMBERED_LABELS = 1024  # an image follows its frame's record by at most an incident's lead-up


class LoggedImages(Recording):
    """A log as a recording. A frame near a mark, fault, stop or camera alarm loses its label."""

    def __init__(self, path: Path) -> None:
        self._log = Log(path)
        self._trouble_ns: list[int] = []  # marks, faults and camera alarms
        self._stops_ns: list[int] = []
        self._generated: dict[int, str] = {}
        self._records = self._losses = 0
        images = [(record.frame, record.time_ns, label) for record, label in self._images(self._note)]
        self._trouble_ns.sort()
        self._stops_ns.sort()
        if not images:
            raise InputError(f"{path}: this log holds no images. {self._remedy()}")
        troubled = [self._is_troubled(time_ns, label) for _, time_ns, label in images]
        labelled = any(
            label is not None and not near for (_, _, label), near in zip(images, troubled, strict=True)
        )
        self._numbers = [number for number, _, _ in images]
        super().__init__(path, "log", "steering" if labelled else None)
        if any(troubled):
            self.notes.append(
                f"frames near a mark, fault, stop or camera alarm, from which nothing is learnt: "
                f"{sum(troubled)}"
            )
        if dropped := self._log.counts.get(IMAGES.counter):
            self.notes.append(f"images that were dropped as it was recorded: {dropped}")
        self.count("frames_without_an_image", max(self._records - len(images), 0))
        self.count(LOST, self._losses)

    def __len__(self) -> int:
        return len(self._numbers)

    def _keep(self, span: range) -> None:
        self._numbers = [number for number in self._numbers if number in span]

    def _read(self) -> Iterator[Frame | None]:
        start_ns = None
        for record, label in self._images():
            start_ns = record.time_ns if start_ns is None else start_ns
            if record.frame not in self.span:
                continue
            image = decode_image(record.data)
            time_s = (record.time_ns - start_ns) / 1e9
            troubled = self._is_troubled(record.time_ns, label)
            label = None if troubled else label
            generated = self._generated.get(record.frame)
            yield None if image is None else Frame(record.frame, image, time_s, label, troubled, generated)

    def _remedy(self) -> str:
        if dropped := self._log.counts.get(IMAGES.counter):
            return f"All {dropped} were dropped: the disk was too full or slow. Make room and record again."
        return "Record with '--record all'."

    def _is_troubled(self, time_ns: int, label: float | None) -> bool:
        # A person who drives on after a stop shows the way back, which is worth learning.
        earlier_ns = time_ns - LEAD_UP_NS
        return _any_between(self._trouble_ns, earlier_ns, time_ns + LEAD_UP_NS) or _any_between(
            self._stops_ns, earlier_ns if label is None else time_ns + 1, time_ns + LEAD_UP_NS
        )

    def _note(self, item: Item) -> None:
        if isinstance(item, Event) and item.kind in TROUBLE:
            self._trouble_ns.append(item.time_ns)
        elif isinstance(item, Event) and stopped_by(item):
            self._stops_ns.append(item.time_ns)
        elif isinstance(item, Loss):
            self._losses += 1
        elif isinstance(item, FrameRecord):
            self._records += 1
            if item.generated:
                self._generated[item.number] = item.generated
            # A person who steers vouches for a strange scene.
            if item.manual_steering is None and item.hazard:
                self._trouble_ns.append(item.time_ns)

    def _images(
        self, note: Callable[[Item], None] | None = None
    ) -> Iterator[tuple[ImageRecord, float | None]]:
        """Each image and its label. `note` is shown every record."""
        labels: OrderedDict[int, float] = OrderedDict()
        for item in self._log.read(images=True):
            if note:
                note(item)
            if isinstance(item, ImageRecord):
                yield item, labels.get(item.frame)
            elif (
                isinstance(item, FrameRecord)
                and item.manual_steering is not None
                and abs(item.manual_steering) <= 1
            ):
                labels[item.number] = (item.manual_steering + 1) / 2
                if len(labels) > REMEMBERED_LABELS:
                    labels.popitem(last=False)


def _any_between(times_ns: Sequence[int], start_ns: int, end_ns: int) -> bool:
    first = bisect_left(times_ns, start_ns)
    return first < len(times_ns) and times_ns[first] <= end_ns
