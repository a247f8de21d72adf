"""Input past each limit of docs/limits.md is refused with a message. The readers' own tests hold the rest."""

import dataclasses
import gzip
import hashlib
import io
import json
import os
import resource
import shutil
import struct
import sys
import threading
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

import cv2
import msgpack
import numpy as np
import onnx
import pytest
import user_networks
from made_logs import record, write_log
from mcap.reader import make_reader
from mcap.writer import CompressionType, Writer
from onnx_graphs import Builder
from released import STORED_0_1

from lapproof.cli.main import main
from lapproof.monitor.log.summary import summarise
from lapproof.monitor.log.writer import LogWriter
from lapproof.offline_verify.solver.bab import Budget, solve
from lapproof.offline_verify.spec.formats.load import load_problem
from lapproof.vehicle.model import folder as model_folder
from lapproof.vehicle.model.proof_envelope import MAGIC

PROOFS = STORED_0_1 / "proofs"
SEGMENT = "log/segment-000000.mcap"
REPLAY, VERIFY = "replay model {} --out out", "verify model --properties {} --out out"
REUSE = "check net.onnx tight.vnnlib --reuse {}"
IMPORT, SAMPLE = "import {} --data stills --out out", "sample --outputs numbers.csv --set {}"


@pytest.fixture
def here(tmp_path, monkeypatch):
    shutil.copytree(PROOFS, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    write_log(tmp_path / "log", 3)
    for folder in ("tub", "old-tub", "selection", "stills"):
        Path(folder).mkdir()
    Path("tub/catalog_0.catalog").write_text('{"_index": 0, "cam/image_array": "0.png"}')
    Path("stills/0.ppm").write_bytes(b"P6 1 1 255 abc")
    Path("numbers.csv").write_text("0\n" * 1000)
    return tmp_path


@pytest.fixture
def refusal(here, capsys):
    def run(command, name="", content=None):
        if content is not None:
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        assert main(command.format(name).split()) == 2
        message = capsys.readouterr().err
        assert len(message) < 1000
        assert not Path("out").exists()
        return message

    return run


SIZES = {  # a file, the command that reads it, and its limit in MB
    "a.onnx": ("check {} tight.vnnlib", 256),
    "a.nnet": ("check {} tight.vnnlib", 64),
    "a.vnnlib": ("check net.onnx {}", 64),
    "a.proof": (REUSE, 2048),
    "a.toml": (VERIFY, 1),
    "set.toml": (SAMPLE, 1),
    "car.toml": ("stop --car {}", 1),
    "b.onnx": (IMPORT, 1024),
    "a.pth": (IMPORT, 1024),
    "a.csv": (REPLAY, 256),
    "outputs.csv": ("sample --outputs {} --ball 0 1", 1024),
    "instances.csv": ("check {}", 16),
    "list": ("sample --outputs numbers.csv --ball @{} 1", 64),
    "a.json": ("report log --results {} --out out.html", 16),
    SEGMENT: ("inspect log", 256),
    "tub/catalog_0.catalog": (REPLAY.format("tub"), 256),
    "old-tub/record_0.json": (REPLAY.format("old-tub"), 1),
    "selection/selection.json": ("label selection", 16),
    "selection/explore.json": (REPLAY.format("selection"), 512),
    "model/model.json": ("history model", 256),
    "model/properties.toml": ("history model", 1),
}
MODEL_FILES = {"backbone.onnx": 2, "head.onnx": 2, "bounds.npz": 2, "examples.npz": 8, "proof.bin": 2}  # GB


@pytest.mark.parametrize("name", SIZES)
def test_a_huge_file(refusal, name):
    command, megabytes = SIZES[name]
    with open(name, "wb") as file:
        file.truncate((megabytes << 20) + 1)  # sparse
    size = f"{megabytes} MB" if megabytes < 1024 else f"{megabytes >> 10} GB"
    assert f"{name}: larger than {size}" in refusal(command, name)


@pytest.mark.parametrize("name", MODEL_FILES)
def test_a_huge_file_in_a_model(refusal, name):
    os.truncate(f"model/{name}", (MODEL_FILES[name] << 30) + 1)
    assert f"model/{name}: larger than {MODEL_FILES[name]} GB" in refusal("history model")


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.parametrize("name", ["backbone.onnx", "proof.bin"])
def test_a_models_file_that_does_not_fit_in_memory_is_named(cli, here, name):
    os.truncate(f"model/{name}", 2 << 30)
    done = cli("history", "model", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2 << 30,) * 2))
    assert (done.returncode, f"model/{name}: out of memory" in done.stderr) == (2, True)


def test_no_model_is_written_that_could_not_be_opened(refusal, monkeypatch):
    monkeypatch.setitem(model_folder.MAX_BYTES, "proof.bin", 100)
    Path("model/proof.bin").unlink()
    assert "out/proof.bin: would be" in refusal("verify model --out out --workers 1")


@pytest.mark.parametrize("name", SIZES)
def test_a_pipe_that_nobody_writes(refusal, here, name):
    def release():  # or a failure would hang the suite
        with suppress(OSError):
            os.close(os.open(here / name, os.O_WRONLY | os.O_NONBLOCK))

    Path(name).unlink(missing_ok=True)
    os.mkfifo(name)
    timer = threading.Timer(60, release)
    timer.start()
    try:
        message = refusal(SIZES[name][0], name)
    finally:
        timer.cancel()
    assert any(words in message for words in ("is a pipe", "no such", "it has no", "holds no frames"))


def test_a_device(refusal):
    assert "is a pipe or a device" in refusal("check net.onnx {}", os.devnull)


TEXTS = {
    "nested TOML arrays": (VERIFY, "a.toml", "a = " + "[" * 100_000, "nests too deep"),
    "nested TOML tables": (VERIFY, "a.toml", "a = " + "{b = " * 100_000, "nests too deep"),
    "a dotted key": (VERIFY, "a.toml", "a" + '."b"' * 32 + " = 1", "more than 32 parts"),
    "a long key": (VERIFY, "a.toml", "a" * 500_000 + " = 1", "unknown setting"),
    "properties": (
        VERIFY,
        "a.toml",
        "[[property]]\nname = 'a'\nrequire = {below = 1}\n" * 101,
        "at most 100",
    ),
    "faces": (SAMPLE, "a.toml", f"polytope = {{rows = {[[1]] * 2001}, limits = {[1] * 2001}}}", "2000 rows"),
    "nested sets": (SAMPLE, "a.toml", "union = [" + "{union = [" * 300 + "]}" * 300 + "]", "a.toml"),
    "brackets": ("check net.onnx {}", "a.vnnlib", "(" * 1_000_000, "nest more than 200"),
    "a declared layer": (
        "check {} tight.vnnlib",
        "a.nnet",
        "2,1,1,1\n1,2e9,1\n0\n0\n1\n0,0\n1,1",
        "the limit",
    ),
    "fields": ("check {} tight.vnnlib", "a.onnx", "\x08\x01" * 1_000_001, "1,000,000 fields"),
    "a nested manifest": ("history model", "model/model.json", "[" * 100_000, "damaged"),
    "a nested result": ("report log --results {} --out out.html", "a.json", "[" * 100_000, "not the JSON"),
    "a nested selection": ("label selection", "selection/selection.json", "[" * 100_000, "damaged"),
    "a nested record": (
        REPLAY.format("tub"),
        "tub/catalog_0.catalog",
        "[" * 100_000,
        "no line of its catalogs",
    ),
    "a long line": (REPLAY, "a.csv", "," * 2_000_000, "line 1 is over 1 MB"),
    "a long cell": (REPLAY, "a.csv", "a" * 200_000, "line 1 cannot be read"),
    "cells": (REPLAY, "a.csv", "a," * 5000 + "\n0.png,0\n" + "0.png\n" * 5000, "20,000,000 cells"),
    "instances": ("check {}", "a.csv", "net.onnx,tight.vnnlib\n" * 100_001, "to 100,000"),
}


@pytest.mark.parametrize("kind", TEXTS)
def test_text_past_a_limit(refusal, kind):
    command, name, text, message = TEXTS[kind]
    assert message in refusal(command, name, text)


@pytest.mark.parametrize(("module", "name"), [("table", "a.csv"), ("donkey", "tub/catalog_0.catalog")])
def test_too_many_frames(refusal, monkeypatch, module, name):
    monkeypatch.setattr(f"lapproof.vehicle.recordings.{module}.MAX_FRAMES", 10)
    assert "more than 10 " in refusal(REPLAY.format(name.split("/")[0]), name, "0.png\n" * 11)


def test_a_box_with_more_cases_than_memory_allows(refusal):
    b = Builder([1, 4])
    Path("a.onnx").write_bytes(
        b.model(b("MatMul", b("Relu", b("MatMul", "x", np.ones((4, 4000)))), [[1.0]] * 4000))
    )
    text = Path("tight.vnnlib").read_text() + "(assert (or (<= Y_0 1) (<= Y_0 2)))" * 13
    assert "memory allows" in refusal("check a.onnx {}", "a.vnnlib", text)


@pytest.mark.parametrize(
    ("shape", "message"), [((4, 33), "2 to 32 logits"), ((70_000, 30), "2,000,000 weights")]
)
def test_a_network_too_large_for_robust(refusal, shape, message):
    b = Builder([1, shape[0]])
    command = "robust {} --lower 0 --upper 1 --eps 0.1 --confidence 0.9 --workers 1"
    assert message in refusal(command, "a.onnx", b.model(b("MatMul", "x", np.ones(shape))))


@pytest.mark.parametrize(
    ("shape", "flags", "message"),
    [
        ((1, 3, 4097, 8), "", "4096 pixels"),
        ((1025, 3, 8, 8), "", "no picture"),
        ((1, 3, 256, 256), "--layer wide", "131072 neurons"),
        ((1, 3, 2, 2), "--early-layer wide", "2048 channels"),
    ],
)
def test_a_network_too_large_to_import(refusal, shape, flags, message):
    b, channels = user_networks.Net(shape), 2049 if shape[2] == 2 else 3
    pooled = b("GlobalAveragePool", b.conv(b.conv("x", 3, channels, 1, "wide"), channels, 3))
    assert message in refusal(f"{IMPORT} {flags}", "a.onnx", b.model(b.head(b("Flatten", pooled), 3)))


def test_many_tensors_that_name_the_same_external_weights(refusal, monkeypatch):
    monkeypatch.setattr("lapproof.offline_verify.spec.formats.onnx_file.MAX_BYTES", 500)
    model = onnx.load("net.onnx")
    onnx.save(model, "a.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    os.truncate("weights", 400)
    for tensor in model.graph.initializer:
        del tensor.external_data[1:]
    assert "MB of weights" in refusal("check {} tight.vnnlib", "a.onnx", model.SerializeToString())


@pytest.mark.parametrize(
    "flags",
    [
        "replay model sim --out out --laps 20001",
        "replay model sim --out out --frames 10000001",
        "replay model sim --out out --threads 257",
        f"replay model sim --out out --seed {2**63}",
        "check net.onnx tight.vnnlib --timeout 1.1e8",
        "check net.onnx tight.vnnlib --workers 257",
        "calibrate model tub --out out --boxes 65",
        "evaluate model tub --samples 5001",
        "explore model --seeds tub --out out --count 100001",
        "explore model --seeds tub --out out --steps 10001",
        "explore model --seeds tub --out out --added 10001",
        "explore model --seeds tub --out out --batch 257",
        "export log --out out --select 2001",
        "import net.onnx --data tub --out out --size 4097 1",
        "sample --model model --simulate --ball 0 1 --laps 1e9",
    ],
)
def test_a_huge_flag(refusal, flags):
    assert f"--{flags.split('--')[-1].split()[0]}: must be" in refusal(flags)


def test_too_many_samples_or_logs(refusal):
    assert "50,000,000" in refusal("sample --network net.onnx --normal 0 1 --ball 0 1 --samples 50000001")
    logs = [shutil.copytree("log", f"log{number}") for number in range(201)]
    assert "a report takes 200" in refusal(f"report {' '.join(logs)} --out out.html")


def test_too_many_networks_to_explore(refusal):
    pytest.importorskip("torch")
    assert "16 is the limit" in refusal(f"explore {'model ' * 17} --seeds tub --out out")


def test_a_gzip_bomb(refusal):
    assert "more than 64 MB" in refusal(
        "check net.onnx {}", "a.vnnlib.gz", gzip.compress(bytes(1 << 20)) * 5000
    )


def zipped(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("held_out.labels.npy", content)
    return buffer.getvalue()


def declaring(size):
    content = bytearray(zipped(bytes(100)))
    struct.pack_into("<I", content, content.rindex(b"PK\1\2") + 24, size)
    return bytes(content)


def huge_array():
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2**50,)})
    return zipped(header.getvalue())


@pytest.mark.parametrize(
    ("content", "message"),
    [(declaring(2**31), "would unpack to 2048 MB"), (huge_array(), "examples.npz: out of memory")],
    ids=["zip", "npy"],
)
def test_a_zip_bomb_in_a_model(refusal, content, message):
    manifest = json.loads(Path("model/model.json").read_text())
    manifest["files"]["examples.npz"] = hashlib.sha256(content).hexdigest()
    Path("model/model.json").write_text(json.dumps(manifest))
    assert message in refusal("history model", "model/examples.npz", content)


def test_a_zip_bomb_as_weights(refusal):
    assert "would unpack to 2048 MB" in refusal(IMPORT, "a.pth", declaring(2**31))


def test_a_picture_bomb(cli, here):
    Path("pictures").mkdir()
    cv2.imwrite("pictures/0.png", np.zeros((8193, 8192), np.uint8), [cv2.IMWRITE_PNG_BILEVEL, 1])
    done = cli("replay", "model", "pictures", "--out", "out")
    assert (done.returncode, "over 67 megapixels" in done.stderr) == (2, True)


def test_a_video_of_huge_frames(refusal, monkeypatch):
    monkeypatch.setattr("lapproof.vehicle.recordings.video.MAX_PIXELS", 64 * 64 - 1)
    video = cv2.VideoWriter("a.avi", cv2.VideoWriter_fourcc(*"MJPG"), 20, (64, 64))
    video.write(np.zeros((64, 64, 3), np.uint8))
    video.release()
    assert "Scale it down" in refusal(REPLAY, "a.avi")


def edited(**changes):
    stored = msgpack.unpackb((PROOFS / "inputs.proof").read_bytes()[len(MAGIC) + 4 :])
    table = stored["records"]["check"]["certificate"]["arguments"][0]["claims"][0]["root_slopes"]["table"]
    table["width"] = 0
    table["present"].update(changes)
    return msgpack.packb(stored)


BODIES = {
    "nests too deep": b"\x91" * 100_000,
    "exceeds max_array_len": b"\xdd\xff\xff\xff\xff",
    "too many lists": msgpack.packb([[[]] * 1000] * 1000),
    "wrong size": edited(shape=[2**40, 2**40]),
    "integer": edited(shape=["text", 2**31]),
    "table is malformed": edited(shape=[2**31, 0]),
}


@pytest.mark.parametrize("message", BODIES)
def test_a_proof_that_would_blow_up(refusal, message):
    body = BODIES[message]
    assert message in refusal(REUSE, "a.proof", MAGIC + zlib.crc32(body).to_bytes(4, "little") + body)


def test_the_cap_on_a_proof_holds_for_all_its_boxes_together():
    problem = load_problem(PROOFS / "net.onnx", PROOFS / "tight.vnnlib")
    budget = Budget(
        proof_bytes=10 * solve(problem, Budget(splits="inputs")).certificate.stored_bytes, splits="inputs"
    )
    assert solve(problem, budget).verdict == "proved"
    many = dataclasses.replace(problem, regions=problem.regions * 11)
    assert "the proof grew past" in solve(many, budget).reason


def test_a_segment_full_of_false_chunks(refusal):
    size = struct.pack("<Q", 2_000_000)
    start = b"\x06" + bytes(24) + size + b"crc!" + bytes(4) + size
    assert "full of false chunks" in refusal("inspect log", SEGMENT, start * 100_000)


def test_a_header_that_nests_too_deep_costs_no_frame(tmp_path):
    writer = LogWriter(tmp_path, "", {"notes": json.loads("[" * 400 + "]" * 400)}, lossless=True)
    writer.put(record(0))
    writer.close()
    summary = summarise(tmp_path)
    assert (summary.frames, summary.header, summary.losses[0].cause) == (1, {}, "a malformed header")


@pytest.mark.parametrize(("compression", "size"), [("ZSTD", 100), ("LZ4", 1 << 20), ("NONE", 1 << 20)])
def test_a_segment_that_another_tool_rewrote_is_not_read_as_an_empty_one(refusal, compression, size):
    original, copy = make_reader(io.BytesIO(Path(SEGMENT).read_bytes())), io.BytesIO()
    writer = Writer(copy, size, CompressionType[compression])
    writer.start()
    for channel in original.get_summary().channels.values():
        writer.register_channel(channel.topic, channel.message_encoding, 0)
    for _, channel, message in original.iter_messages(log_time_order=False):
        writer.add_message(channel.id, message.log_time, message.data, message.publish_time)
    writer.finish()
    assert "another MCAP tool" in refusal("inspect log", SEGMENT, copy.getvalue())


def test_an_mcap_file_that_is_no_ros_2_bag_is_not_called_cut_short(refusal):
    assert "no ROS 2 bag" in refusal(REPLAY, SEGMENT)
