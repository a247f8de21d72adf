"""Inputs of a given size for bench/growth.py. Each function writes into the present folder."""

import dataclasses
import json
import sys
import uuid
from itertools import cycle, islice, pairwise
from pathlib import Path

import cv2
import numpy as np
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from lapproof.offline_verify.continuous.demo import SHIPPED_MODEL
from lapproof.offline_verify.review.export.labels import SelectedFrame, Selection
from lapproof.offline_verify.spec.problem import Region
from lapproof.offline_verify.standalone.vnnlib_writer import write_vnnlib
from lapproof.vehicle.model.folder import load_model, save_model
from lapproof.vehicle.recordings import open_recording
from lapproof.vehicle.recordings.formats import SELECTION

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
import user_networks
from brute_force import case
from onnx_graphs import Builder


def recordings(drive, scale):
    """The drive, `scale` times over in each format. Each lap is brighter, so that no frame repeats."""
    for folder in ("tub/images", "tub-v1", "jetracer"):
        Path(folder).mkdir(parents=True)
    rows, source = [], open_recording(drive)
    for lap in range(scale):
        for frame in source:
            file = Path(f"tub/images/{len(rows)}.jpg")
            cv2.imwrite(str(file), cv2.convertScaleAbs(frame.image, alpha=1 + lap / 100))
            rows.append((file, 2 * frame.label - 1))
    with open("tub/catalog_0.catalog", "w") as catalog, open("table.csv", "w") as table:
        print("image,steering,time", file=table)
        for index, (file, angle) in enumerate(rows):
            record = {"cam/image_array": file.name, "user/angle": angle, "_timestamp_ms": 50 * index}
            print(json.dumps({"_index": index, **record}), file=catalog)
            print(f"{file},{angle},{index / 20}", file=table)
            Path(f"tub-v1/record_{index}.json").write_text(json.dumps(record))
            Path("tub-v1", file.name).hardlink_to(file)
            identity = uuid.UUID(fields=(index << 12, 0, 0, 0, 0, 0), version=1)
            Path(f"jetracer/{round(80 + 80 * angle)}_60_{identity}.jpg").hardlink_to(file)
    Path("tub-v1/exclude.json").write_text(json.dumps(list(range(0, len(rows), 2))))
    files = [file for file, _ in rows]
    _video(files)
    _bag(files)
    _selection(files[: 200 * scale])


def spoilt_drive():
    """The table, with the light failing for 10 frames in every 200, so that its log has incidents."""
    header, *lines = Path("table.csv").read_text().splitlines()
    Path("dark").mkdir()
    for index in (index for index in range(len(lines)) if index % 200 < 10):
        file, rest = lines[index].split(",", 1)
        cv2.imwrite(f"dark/{index}.jpg", cv2.imread(file) // 4)
        lines[index] = f"dark/{index}.jpg,{rest}"
    Path("spoilt.csv").write_text("\n".join([header, *lines]))


def _video(files):
    size = cv2.imread(str(files[0])).shape[1::-1]
    video = cv2.VideoWriter("video.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 20, size)
    for file in files:
        video.write(cv2.imread(str(file)))
    video.release()


def _bag(files):
    store, kind = get_typestore(Stores.ROS2_HUMBLE), "sensor_msgs/msg/CompressedImage"
    header = store.types["std_msgs/msg/Header"](store.types["builtin_interfaces/msg/Time"](0, 0), "camera")
    with Writer(Path("bag"), version=9, storage_plugin=StoragePlugin.MCAP) as bag:
        connection = bag.add_connection("/camera", kind, typestore=store)
        for index, file in enumerate(files):
            message = store.types[kind](header, "jpeg", np.fromfile(file, np.uint8))
            bag.write(connection, index * 50_000_000, store.serialize_cdr(message, kind))


def _selection(files):
    Path("selection").mkdir()
    for file in files:
        Path("selection", file.name).hardlink_to(file)
    frames = [SelectedFrame(file=file.name, log="log", frame=int(file.stem), v=0.5) for file in files]
    Path("selection", SELECTION).write_text(Selection(label_kind="waypoint", frames=frames).model_dump_json())


def networks(scale):
    """A fully connected network of 100,000 weights times `scale`, as ONNX and .nnet, and easy properties."""
    Path("driver.onnx").write_bytes(user_networks.plain().SerializeToString())
    random, sizes = np.random.default_rng(0), [20, *[round(305 * scale**0.5)] * 2, 2]
    weights = [random.normal(size=(after, before)) / before for before, after in pairwise(sizes)]
    for name, matrices in (
        ("net", weights),
        ("small", [random.normal(size=s) / 20 for s in ((30, 20), (2, 30))]),
    ):
        builder, value = Builder([1, 20]), "x"
        for index, weight in enumerate(matrices):
            value = builder("Gemm", builder("Relu", value) if index else value, weight, transB=1)
        Path(f"{name}.onnx").write_bytes(builder.model(value))
    lines = [[3, 20, 2, sizes[1]], sizes, [0], [-9] * 20, [9] * 20, [0] * 21, [1] * 21]
    lines += [row for weight in weights for row in [*weight.round(6).tolist(), *[[0]] * len(weight)]]
    Path("net.nnet").write_text("".join(",".join(map(str, line)) + ",\n" for line in lines))
    for name, count in (("one", 1), ("many", 1000 * scale)):
        cases = tuple(case(random.normal(size=2), -100 - index) for index in range(count))
        Path(f"{name}.vnnlib").write_text(write_vnnlib(Region(-np.ones(20), np.ones(20), cases), 2, ""))
    edges = pairwise(np.linspace(-1, 1, 100 * scale + 1))
    boxes = " ".join(f"(and (>= X_0 {low:f}) (<= X_0 {high:f}))" for low, high in edges)
    Path("boxes.vnnlib").write_text(Path("one.vnnlib").read_text() + f"(assert (or {boxes}))")


def tables(scale):
    np.savetxt("outputs.csv", np.random.default_rng(0).normal(size=100_000 * scale))
    listed = (
        f'[[property]]\nname = "{n}"\nrequire = {{ output = "probe", at_most = {1000 + n} }}\n'
        for n in range(10 * scale)
    )
    Path("properties.toml").write_text("".join(listed))
    model = load_model(SHIPPED_MODEL)
    history = tuple(islice(cycle(model.history), 100 * scale))
    save_model(dataclasses.replace(model, history=history), Path("old-model"))


if __name__ == "__main__":
    recordings(Path(sys.argv[1]), int(sys.argv[2]))
    spoilt_drive()
    networks(int(sys.argv[2]))
    tables(int(sys.argv[2]))
