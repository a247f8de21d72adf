"""The writer against slow, full and failing disks, a kill and a jumping clock."""

import errno
import itertools
import os
import subprocess
import sys
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from made_logs import PERIOD_NS, open_writer, record

from lapproof.errors import InputError
from lapproof.monitor.detectors.detector import Excursion
from lapproof.monitor.log import disk, writer
from lapproof.monitor.log.reader import Log
from lapproof.monitor.log.records import Event, ImageRecord
from lapproof.monitor.log.segments import Segment
from lapproof.monitor.log.summary import summarise

OUT = [2, 0, 0, 0]


def image(number):
    return ImageRecord(number, number * PERIOD_NS, "jpeg", b"pixels")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def hang_disk(log, monkeypatch):
    """Leave the writer stuck in a write, until the event returned is set."""
    stuck, release, write = threading.Event(), threading.Event(), Segment.write_chunk
    monkeypatch.setattr(Segment, "write_chunk", lambda *a: (stuck.set(), release.wait(60), write(*a)))
    log.put(Event(0, 0, "armed"))
    assert stuck.wait(30)
    return release


def test_every_field_comes_back(tmp_path):
    fields = {
        "v": 0.25,
        "waypoint": (56, 75),
        "steering": -0.5,
        "throttle": 0.125,
        "mode": "slow",
        "score": 1.0,
    }
    fields |= {"label": 0.75, "manual_steering": 0.5, "inference_ns": 5, "latency_ns": 7}
    excursion = Excursion(np.uint32([0, 3]), np.float32([1, np.nan]))
    sent = record(9, [2, 0, 0, np.nan], flatten_out=excursion, telemetry={"volts": np.float32(7.5)}, **fields)
    log = open_writer(tmp_path / "log")
    for item in (sent, Event(9, 1, "mark", "<b>"), lambda: image(9)):
        log.put(item)
    log.close()
    frame, *rest = Log(tmp_path / "log").read(images=True)
    assert {name: getattr(frame, name) for name in fields} == fields
    assert (frame.features.tobytes(), frame.early.tobytes()) == (
        sent.features.tobytes(),
        sent.early.tobytes(),
    )
    assert (frame.alarms, frame.outside_domain, frame.telemetry) == (("flatten", "nan"), True, {"volts": 7.5})
    assert frame.flatten_out.neurons.tolist() == [0, 3]
    assert frame.flatten_out.amounts.tobytes() == excursion.amounts.tobytes()
    assert rest == [Event(9, 1, "mark", "<b>"), image(9)]


def test_latency_quantiles(tmp_path):
    log = open_writer(tmp_path / "log")
    for number in range(200):
        log.put(record(number, latency_ns=(200 - number) * 10**6))
    log.close()
    assert vars(summarise(tmp_path / "log").latency_ms) == {"p50": 100, "p99": 198, "max": 200}


def test_a_hung_disk_drops_images_first_and_flagged_frames_last(tmp_path, monkeypatch):
    log = open_writer(tmp_path / "log")
    release = hang_disk(log, monkeypatch)
    for number in range(30_000):  # returns although no write does
        log.put(record(number, OUT) if number % 2 else record(number))
        log.put(image(number))
    assert "the disk is too slow" in log.latest_drop.detail
    release.set()
    wait_until(lambda: not log._waiting)
    log.put(record(30_000))
    log.close()
    summary = summarise(tmp_path / "log")
    clean = [frame.number for frame in Log(tmp_path / "log").frames() if not frame.alarms]
    assert 0 < summary.images < clean[-2] < summary.flagged[-1]
    assert summary.counts == {
        "dropped_images": 30_000 - summary.images,
        "dropped_frames": 15_001 - len(clean),
        "dropped_flagged_frames": 15_000 - len(summary.flagged),
    }
    assert [loss.after_frame for loss in summary.losses] == [summary.flagged[-1]]
    assert not summary.complete


def test_a_frame_does_not_wait_for_the_images_queued_before_it(tmp_path, monkeypatch):
    def slow_image():
        encoded.wait(60)
        return image(0)

    monkeypatch.setattr(writer, "CHUNK_BYTES", 1)
    log, encoded = open_writer(tmp_path / "log"), threading.Event()
    release = hang_disk(log, monkeypatch)
    for item in (record(0, OUT), slow_image, record(1, OUT), Event(1, PERIOD_NS, "mark")):
        log.put(item)
    release.set()
    wait_until(lambda: len(summarise(tmp_path / "log").events) == 2)
    assert summarise(tmp_path / "log").flagged == [0, 1]
    encoded.set()
    log.close()
    assert summarise(tmp_path / "log").images == 1


def test_closing_gives_up_on_a_disk_that_hangs(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "CLOSE_TIMEOUT_S", 0.05)
    log = open_writer(tmp_path / "log")
    release = hang_disk(log, monkeypatch)
    log.close()
    assert not summarise(tmp_path / "log").complete
    release.set()


def test_a_lossless_writer_waits_for_a_slow_disk(tmp_path, monkeypatch):
    log = open_writer(tmp_path / "log", lossless=True)
    threading.Timer(0.3, hang_disk(log, monkeypatch).set).start()
    for number in range(1000):
        log.put(record(number))
        log.put(image(number))
    log.close()
    summary = summarise(tmp_path / "log")
    assert (summary.frames, summary.images, summary.complete, summary.counts) == (1000, 1000, True, {})


@pytest.mark.parametrize(
    ("free_mb", "kept"), [(400, (1, 2, 1)), (200, (0, 2, 1)), (120, (0, 1, 1)), (99, (0, 0, 0))]
)
def test_a_filling_disk_sheds_in_order_and_keeps_its_reserve(tmp_path, monkeypatch, free_mb, kept):
    log = open_writer(tmp_path / "log")
    monkeypatch.setattr(disk.Disk, "free_bytes", lambda _: free_mb << 20)
    for item in (record(0), record(1, OUT), image(1)):
        log.put(item)
    log.close()
    summary = summarise(tmp_path / "log")
    assert (summary.images, summary.frames, len(summary.flagged)) == kept
    assert sum(summary.counts.values()) == 3 - summary.images - summary.frames
    assert summary.complete == (kept == (1, 2, 1))
    what = {400: None, 200: "images"}.get(free_mb, "records")
    assert (log.latest_drop and log.latest_drop.detail) == (
        what and f"the log is dropping {what}: the disk is nearly full"
    )


def test_a_full_disk_is_refused_at_the_start_and_fails_a_lossless_log(tmp_path, monkeypatch):
    log = open_writer(tmp_path / "replay", lossless=True)
    log.put(record(0))
    monkeypatch.setattr(disk.Disk, "free_bytes", lambda _: 1 << 20)
    with pytest.raises(OSError, match="No space"):
        log.close()
    with pytest.raises(InputError, match="Make room"):
        open_writer(tmp_path / "drive")


def test_after_a_failed_write_the_log_goes_on_in_a_new_segment(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "I/O error")

    monkeypatch.setattr(writer, "RETRY_S", 0)
    log = open_writer(tmp_path / "log")
    with monkeypatch.context() as broken:
        broken.setattr(Segment, "write_chunk", fail)
        log.put(record(0, OUT))
        wait_until(lambda: log.counts.get("write_errors"))
    log.put(record(1, OUT))
    log.close()
    summary = summarise(tmp_path / "log")
    assert (summary.flagged, summary.complete) == ([1], False)
    assert "a write failed (I/O error)" in log.latest_drop.detail
    assert summary.counts == {"write_errors": 1, "dropped_flagged_frames": 1}


def test_a_record_that_cannot_be_encoded_costs_only_itself(tmp_path):
    log = open_writer(tmp_path / "log")
    for item in (record(0), lambda: 1 / 0, record(1)):
        log.put(item)
    log.close()
    assert (summarise(tmp_path / "log").frames, log.counts) == (2, {"dropped_images": 1})


def test_a_slow_fsync_holds_up_no_chunk_and_every_file_is_synced(tmp_path, monkeypatch):
    release, synced = threading.Event(), set()
    monkeypatch.setattr(disk, "sync", lambda path: (release.wait(60), synced.add(path)))
    log = open_writer(tmp_path / "log")
    for number in range(2):
        log.put(record(number))
        wait_until(lambda number=number: summarise(tmp_path / "log").frames > number)
    release.set()
    log.close()
    assert synced >= {tmp_path, tmp_path / "log", *(tmp_path / "log").iterdir()}


def test_a_wall_clock_that_jumps_changes_nothing(tmp_path, monkeypatch):
    jumps = itertools.cycle([1_700_000_000 * 10**9, -5, 13 * 10**9, 4_000_000_000 * 10**9])
    monkeypatch.setattr(time, "time_ns", lambda: next(jumps))
    monkeypatch.setattr(writer, "CHUNK_BYTES", 1)
    log = open_writer(tmp_path / "log")
    for number in range(21):
        log.put(replace(record(number), alarms=("flatten",) * (number % 10 == 0)))
    log.close()
    summary = summarise(tmp_path / "log")
    assert (summary.complete, summary.duration_s, len(summary.incidents)) == (True, 1.0, 1)


KILLED = """
import os, signal, sys, time
from pathlib import Path
from made_logs import open_writer, record
log = open_writer(Path(sys.argv[1]))
for number in range(int(sys.argv[2])):
    log.put(record(number))
    time.sleep(0.05)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_kill_loses_at_most_half_a_second(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    drives = {
        frames: subprocess.Popen(
            [sys.executable, "-c", KILLED, tmp_path / str(frames), str(frames)], env=environment
        )
        for frames in (0, 13, 22, 31)
    }
    for frames, process in drives.items():
        assert process.wait(120) == -9
        numbers = [frame.number for frame in Log(tmp_path / str(frames)).frames()]
        assert numbers == list(range(len(numbers)))
        assert frames - len(numbers) <= 10
        assert not summarise(tmp_path / str(frames)).complete
