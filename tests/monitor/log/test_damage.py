"""A damaged log opens, gives every intact chunk and says what was lost."""

import io
import shutil
import struct
import zlib

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_logs import write_log
from mcap.reader import make_reader
from released import STORED_0_1

from lapproof.errors import InputError
from lapproof.monitor.log import disk, records, writer
from lapproof.monitor.log.reader import Log
from lapproof.monitor.log.summary import summarise

FRAMES = 40
FEATURES = dict(enumerate(np.random.default_rng(0).uniform(0, 1.1, (FRAMES, 4)).astype(np.float32)))


class Sample:
    """One segment. The mcap package's own reader says where its chunks are and what they hold."""

    def __init__(self, folder):
        self.folder, self.file = folder, folder / "segment-000000.mcap"
        self.content = self.file.read_bytes()
        indexes = make_reader(io.BytesIO(self.content)).get_summary().chunk_indexes
        self.spans = [(i.chunk_start_offset, i.chunk_start_offset + i.chunk_length) for i in indexes]
        self.sizes = [index.uncompressed_size for index in indexes]
        self.frames = [
            [number for number in range(FRAMES) if FEATURES[number].tobytes() in self.content[start:end]]
            for start, end in self.spans
        ]

    def read(self, content):
        self.file.write_bytes(content)
        frames = list(Log(self.folder).frames())
        assert all(frame.features.tobytes() == FEATURES[frame.number].tobytes() for frame in frames)
        return [frame.number for frame in frames], summarise(self.folder)

    def frames_where(self, keep):
        return [
            n for span, numbers in zip(self.spans, self.frames, strict=True) if keep(*span) for n in numbers
        ]


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage") / "log"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "CHUNK_BYTES", 800)
        write_log(folder, FRAMES, FEATURES)
    return Sample(folder)


def test_the_mcap_package_reads_a_whole_log(sample):
    messages = make_reader(io.BytesIO(sample.content), validate_crcs=True).iter_messages(topics=["/frame"])
    found = [(s.name, c.message_encoding, msgpack.unpackb(m.data)["features"]) for s, c, m in messages]
    assert found == [("lapproof.frame", "msgpack", FEATURES[n].tobytes()) for n in range(FRAMES)]
    assert len(sample.spans) > 5


@given(st.data(), st.sampled_from([0, 1, 4096]))
def test_cut_at_any_byte_and_padded_with_zeros(sample, data, zeros):
    edges = [end + step for _, end in sample.spans for step in (-1, 0)] + [len(sample.content) - 1]
    cut = data.draw(st.integers(0, len(sample.content) - 1) | st.sampled_from(edges))
    damaged = sample.content[:cut] + bytes(zeros)
    numbers, summary = sample.read(damaged)
    assert numbers == sample.frames_where(lambda start, end: damaged[start:end] == sample.content[start:end])
    assert not summary.complete
    assert summary.losses[-1].after_frame == (numbers[-1] if numbers else None)


@given(st.data(), st.integers(0, 7))
def test_a_flipped_bit_costs_at_most_its_own_chunk(sample, data, bit):
    heads = [start + offset for start, _ in sample.spans for offset in range(49)]
    place = data.draw(st.integers(0, len(sample.content) - 1) | st.sampled_from(heads))
    damaged = bytearray(sample.content)
    damaged[place] ^= 1 << bit
    numbers, summary = sample.read(damaged)
    assert numbers in (list(range(FRAMES)), sample.frames_where(lambda start, end: not start <= place < end))
    assert summary.header["source"] == "test"
    if len(numbers) < FRAMES:
        (loss,) = summary.losses
        assert not summary.complete
        assert loss.frames == FRAMES - len(numbers) or place >= sample.spans[-1][0]


@given(st.data(), st.binary(min_size=1, max_size=6))
def test_nonsense_under_a_valid_checksum_never_crashes_the_reader(sample, data, junk):
    index = data.draw(st.integers(1, len(sample.spans) - 1))
    end = sample.spans[index][1]
    start = end - sample.sizes[index]
    place = data.draw(st.integers(start, end - len(junk)))
    damaged = bytearray(sample.content)
    damaged[place : place + len(junk)] = junk
    struct.pack_into("<I", damaged, start - 16, zlib.crc32(damaged[start:end]))
    sample.file.write_bytes(damaged)
    try:
        frames = summarise(sample.folder).frames
    except InputError:  # the junk hit the log's id or version
        return
    assert frames >= FRAMES - sum(map(len, sample.frames[index:]))


def test_zeros_after_a_whole_log_lose_nothing(sample):
    numbers, summary = sample.read(sample.content + bytes(5000))
    assert (numbers, summary.complete) == (list(range(FRAMES)), True)


def test_a_missing_segment_is_counted_and_a_foreign_one_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_BYTES", 800)
    monkeypatch.setattr(disk, "SEGMENT_BYTES", 2000)
    write_log(tmp_path / "a", FRAMES)
    write_log(tmp_path / "b", 1)
    assert summarise(tmp_path / "a").complete
    middle = tmp_path / "a" / "segment-000002.mcap"
    held = len(list(make_reader(io.BytesIO(middle.read_bytes())).iter_messages(topics=["/frame"])))
    middle.unlink()
    summary = summarise(tmp_path / "a")
    assert (summary.frames, [loss.frames for loss in summary.losses]) == (FRAMES - held, [held])
    shutil.copy(tmp_path / "b" / "segment-000000.mcap", middle)
    with pytest.raises(InputError, match="belongs to another log"):
        summarise(tmp_path / "a")


def test_a_later_version_is_refused_and_unknown_keys_are_ignored(tmp_path, monkeypatch):
    def adding(**fields):
        return lambda record: msgpack.packb(msgpack.unpackb(records.pack(record)) | fields)

    monkeypatch.setattr(writer, "pack", adding(added_later=[1]))
    write_log(tmp_path / "extended", 3)
    assert summarise(tmp_path / "extended").frames == 3
    monkeypatch.setattr(writer, "pack", adding(version=2))
    write_log(tmp_path / "later", 3)
    with pytest.raises(InputError, match="Upgrade lapproof"):
        Log(tmp_path / "later")


def test_a_log_of_the_first_release_still_opens():
    """Never write this folder again: it stands for the logs that people already have."""
    folder = STORED_0_1 / "log"
    summary = summarise(folder)
    assert (summary.frames, summary.images, summary.complete, summary.flagged) == (3, 3, True, [1, 2])
    assert [each.causes for each in summary.incidents] == [("early", "flatten", "mark")]
    spotted = list(Log(folder).frames())[1]
    assert spotted.flatten_out.neurons.tolist() == [0, 16, 32]
    assert spotted.features[:2] == pytest.approx([1, 128 / 255])
    assert (spotted.throttle, spotted.mode, spotted.telemetry) == (0.25, "driving", {"volts": 7.5})


def test_a_folder_of_logs_says_how_to_name_them(tmp_path):
    write_log(tmp_path / "drive-0001", 1)
    with pytest.raises(InputError, match=r"a folder of logs.*/\*"):
        Log(tmp_path)
