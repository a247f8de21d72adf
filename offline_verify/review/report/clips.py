"""Each incident's pictures, within a budget of bytes for the whole report."""

from __future__ import annotations

import base64
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lapproof.monitor.log.reader import Log
from lapproof.monitor.log.records import ImageRecord
from lapproof.offline_verify.review.drive_table import Column, DriveTable
from lapproof.offline_verify.review.report.activation_map import ActivationMap, painted
from lapproof.offline_verify.review.report.incidents import Finding
from lapproof.vehicle.model.preprocessing import Image
from lapproof.vehicle.recordings.decoding import decode_image
from lapproof.vehicle.view.overlay import jpeg, with_waypoint

SIZE = (224, 224)
QUALITY = 72
BEFORE_S, AFTER_S = 1.5, 0.75
MAX_CLIPS = 150
MAX_FRAMES = 48  # in one clip; a longer incident is shown as a time-lapse
ALL_FRAMES = 1500
ALL_BYTES = 12_000_000  # of the strips, before base64 adds a third


@dataclass(frozen=True)
class Clip:
    strip: str  # the frames side by side, as a data URL
    frames: list[tuple[int, float, bool]]  # each one's number and time, and whether it is in the incident
    worst: int  # the position of the finding's frame
    heat: str | None


def make_clips(
    findings: Sequence[Finding], pictured: Mapping[DriveTable, Sequence[int]], heat: ActivationMap | None
) -> dict[Finding, Clip]:
    """Clips for as many of `findings` as fit, from the first on."""
    times_s = {
        drive: np.where(np.isin(drive.numbers, numbers), drive.times_s, np.nan)
        for drive, numbers in pictured.items()
        if numbers
    }
    candidates = ((each, _near(each, times_s[each.drive])) for each in findings if each.drive in times_s)
    near = dict(itertools.islice((each for each in candidates if each[1]), MAX_CLIPS))
    clips = {}
    for drive in pictured:
        plans = {
            each: _thinned(near[each], each.frame, min(MAX_FRAMES, ALL_FRAMES // len(near)))
            for each in near
            if each.drive is drive
        }
        stored = _read(drive, {number for plan in plans.values() for number in plan})
        for finding, plan in plans.items():
            images = {n: image for n in plan if (image := decode_image(stored[n])) is not None}
            if images:
                clips[finding] = _clip(finding, images, heat, ALL_BYTES // len(near))
    return clips


def _near(finding: Finding, times_s: Column) -> list[int]:
    """`times_s` is NaN for the frames that have no image."""
    drive, incident = finding.drive, finding.incident
    start_s, end_s = ((time_ns - drive.start_ns) / 1e9 for time_ns in (incident.start_ns, incident.end_ns))
    return [int(n) for n in drive.numbers[(times_s >= start_s - BEFORE_S) & (times_s <= end_s + AFTER_S)]]


def _thinned(numbers: Sequence[int], keep: int, most: int) -> list[int]:
    spread = np.linspace(0, len(numbers) - 1, min(most, len(numbers))).round().astype(int)
    picked = [numbers[position] for position in spread]
    if keep in numbers:
        picked[int(np.abs(np.array(picked) - keep).argmin())] = keep
    return picked


def _read(drive: DriveTable, wanted: set[int]) -> dict[int, bytes]:
    items = Log(drive.folder).read(images=True) if wanted else ()
    return {item.frame: item.data for item in items if isinstance(item, ImageRecord) and item.frame in wanted}


def _clip(finding: Finding, images: Mapping[int, Image], heat: ActivationMap | None, most_bytes: int) -> Clip:
    drive, incident = finding.drive, finding.incident
    rows = {number: drive.rows(number, number).start for number in images}
    drawn = {n: with_waypoint(image, drive.measures["v"][rows[n]], SIZE) for n, image in images.items()}
    numbers = list(images)
    while len(strip := jpeg(np.hstack([drawn[n] for n in numbers]), QUALITY)) > most_bytes and numbers[1:]:
        numbers = _thinned(numbers, finding.frame, len(numbers) * 2 // 3)
    glow = None
    if heat and finding.neurons and finding.frame in images:
        plain = with_waypoint(images[finding.frame], None, SIZE)
        if (found := heat(images[finding.frame], finding.neurons, SIZE)) is not None:
            glow = jpeg_url(jpeg(painted(plain, found), QUALITY))
    return Clip(
        strip=jpeg_url(strip),
        frames=[
            (n, round(float(drive.times_s[rows[n]]), 2), incident.first <= n <= incident.last)
            for n in numbers
        ],
        worst=int(np.abs(np.array(numbers) - finding.frame).argmin()),
        heat=glow,
    )


def jpeg_url(content: bytes) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(content).decode()
