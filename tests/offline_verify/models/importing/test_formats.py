"""TensorFlow's files, against the answers that TensorFlow itself gave for them."""

import base64
import contextlib
import gzip
import io
import json
import marshal
import struct
import sys
from pathlib import Path

import h5py
import numpy as np
import onnxruntime
import pytest
import user_networks as nets
from hypothesis import given, settings
from hypothesis import strategies as st

from lapproof.errors import InputError
from lapproof.offline_verify.models.importing.formats import load_file
from lapproof.offline_verify.models.importing.lambdas import arithmetic_of
from lapproof.offline_verify.models.importing.network import CutNetwork
from lapproof.offline_verify.models.importing.options import ImportOptions
from lapproof.offline_verify.spec.obligations import ParsedHead
from lapproof.vehicle.inference.networks import Backbone, HeadSession
from lapproof.vehicle.recordings import open_recording

FILES = Path(nets.__file__).with_name("tensorflow_files")
ANSWERS = json.loads((FILES / "answers.json").read_text())
RGB = np.random.RandomState(0).randint(0, 256, (3, 24, 32, 3)).astype(np.uint8)


def content_of(name):
    return gzip.decompress((FILES / f"{name}.gz").read_bytes())


def outputs_of(model, pixels):
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return np.vstack([np.hstack(session.run(None, {"input": np.float32(row[None])})) for row in pixels])


def driven(network, images):
    backbone, head = Backbone(network.backbone, network.original.preprocessing), HeadSession(network.head())
    return np.array([head(backbone(image).features) for image in images])


@pytest.mark.parametrize("name", ANSWERS)
def test_every_output_is_tensorflows_own(name):
    file, scales = load_file(FILES / f"{name}.gz"), name.startswith(("pilotnet", "zoo"))
    quantised = "int8" in name or "dynamic" in name
    assert (file.scales_pixels(), bool(file.notes)) == (scales, quantised)
    ours = outputs_of(file.model, RGB / (1 if scales else 255))
    assert ours == pytest.approx(np.array(ANSWERS[name]), abs=0.04 if quantised else 1e-5)


@pytest.mark.parametrize("name", ["donkey-2.tflite", "donkey-3.keras", "pilotnet-2.h5", "zoo-3.tflite"])
def test_with_no_flags_the_halves_steer_as_the_file_does_and_the_verifier_reads_the_head(name):
    network = CutNetwork(FILES / f"{name}.gz", ImportOptions())
    v = (np.array(ANSWERS[name])[:, 0] + 1) / 2
    assert driven(network, RGB[..., ::-1]) == pytest.approx(v, abs=1e-5)
    features = Backbone(network.backbone, network.original.preprocessing)(RGB[0, ..., ::-1]).features
    assert ParsedHead(network.head()).network(features)[0] == pytest.approx(v[0], abs=1e-5)


def test_layers_are_known_by_their_names_in_keras():
    options = ImportOptions(layer="dense_1", early_layers=["conv2d_2"])
    summary = CutNetwork(FILES / "donkey-2.h5.gz", options).summary()
    assert (summary.flatten_layer, summary.early_layers) == ("dense_1", ["conv2d_2"])
    assert summary.outputs == {"n_outputs0": 1, "n_outputs1": 1}


@pytest.mark.parametrize("name", ["donkey-linear", "donkey-linear-crop"])
def test_a_real_pilot_steers_as_it_does_in_tensorflow_lite(real_data, name):
    path = real_data / "models" / f"{name}.tflite"
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    lite, angles = litert.Interpreter(str(path)), []
    lite.allocate_tensors()
    images = [frame.image for frame in open_recording(real_data / "drives/donkey-crashes/a")][::10]
    for image in images:
        lite.set_tensor(lite.get_input_details()[0]["index"], np.float32(image[None, ..., ::-1] / 255))
        lite.invoke()
        angles.append(lite.get_tensor(lite.get_output_details()[0]["index"]).item())
    assert 2 * driven(CutNetwork(path, ImportOptions()), images) - 1 == pytest.approx(angles, abs=1e-5)


@pytest.mark.parametrize("name", ["2.h5", "2.keras", "3.h5", "3.keras"])
def test_a_lambda_with_code_is_refused_and_never_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"layer 'mine' has code of its own that is never run"):
        load_file(FILES / f"with_code-{name}.gz")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="its bytecode is not known")
@pytest.mark.parametrize(
    ("function", "steps"),
    [
        (lambda x: x / 255.0 - 0.5, [("Div", 255), ("Sub", 0.5)]),
        (lambda x: (x + 3) * 2, [("Add", 3), ("Mul", 2)]),
        (lambda x: x, []),
        (lambda x: 1 - x, None),
        (lambda x: x**2, None),
        (lambda x: x // 2, None),
        (lambda x: x * x, None),
        (lambda x: abs(x) / 2, None),
        (lambda x: x / RGB, None),
        (lambda x, y=1: x / 2, None),
    ],
)
def test_only_plain_scaling_is_recognised_in_a_lambda(function, steps):
    assert arithmetic_of([base64.encodebytes(marshal.dumps(function.__code__)).decode(), None, None]) == steps


def changed_h5(folder, change, name="donkey-2.h5"):
    buffer = io.BytesIO(content_of(name))
    with h5py.File(buffer, "r+") as file:
        change(file)
    (folder / "pilot.h5").write_bytes(buffer.getvalue())
    return folder / "pilot.h5"


def replacing(old, new):
    return lambda file: file.attrs.update(model_config=file.attrs["model_config"].replace(old, new))


def as_keras_1(file):
    """With its names for things, and `lambda x: x / 127.5 - 1` as Python 3.5 marshals it."""
    code = b"\xe3" + struct.pack("<5I", 1, 0, 1, 2, 83) + b"s\x0c\0\0\0|\0\0d\1\0\x1bd\2\0\x18S"
    code += b")\3N\xe7" + struct.pack("<d", 127.5) + b"\xe7" + struct.pack("<d", 1)
    _, *layers = json.loads(file.attrs["model_config"])["config"]["layers"]
    layers[0]["config"] |= {
        "function": [code.decode("latin-1"), None, None],
        "batch_input_shape": [None, 24, 32, 3],
    }
    for layer in (layer for layer in layers if layer["class_name"] == "Conv2D"):
        layer["class_name"], config = "Convolution2D", layer["config"]
        config["subsample"] = config.pop("strides")
        del config["dilation_rate"]
    text = json.dumps({"class_name": "Sequential", "config": layers}).replace('"padding"', '"border_mode"')
    file.attrs.update(keras_version=np.bytes_("1.2.1"), model_config=np.bytes_(text))


def test_a_file_of_keras_1_is_read_too(tmp_path):
    model = load_file(changed_h5(tmp_path, as_keras_1, "pilotnet-2.h5")).model
    assert outputs_of(model, RGB) == pytest.approx(np.array(ANSWERS["pilotnet-2.h5"]), abs=1e-5)


def stored_elsewhere(file):
    del file["model_weights/dense_1/dense_1/bias:0"]
    file.create_dataset("model_weights/dense_1/dense_1/bias:0", (16,), "f4", external=[("other", 0, 64)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.attrs.pop("model_config"), "holds weights alone"),
        (replacing('"Dropout"', '"LSTM"'), "layer 'dropout' has the class 'LSTM'"),
        (replacing('"relu"', '"mine"'), "layer 'conv2d_1' has the activation 'mine'"),
        (replacing("channels_last", "channels_first"), "its channels first"),
        (replacing('"Functional"', '"Pilot"'), "your own class"),
        (replacing('[["img_in", 0, 0]]', '[["img_in", 0, 0], ["imu", 0, 0]]'), "has 2 inputs"),
        (lambda file: file.attrs.update(backend=np.bytes_("theano")), "weights from Theano"),
        (stored_elsewhere, "keeps weights in another file"),
    ],
)
def test_what_cannot_be_converted_is_named(tmp_path, change, message):
    with pytest.raises(InputError, match=rf"pilot\.h5: .*{message}"):
        load_file(changed_h5(tmp_path, change))


def test_a_saved_model_and_a_missing_extra_get_a_way_on(tmp_path, monkeypatch):
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(InputError, match=r"is a SavedModel.*Give the \.tflite"):
        load_file(tmp_path)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InputError, match="its 'keras' extra"):
        load_file(FILES / "donkey-3.keras.gz")


@pytest.mark.parametrize("name", ["donkey-2.tflite", "donkey-2.h5", "donkey-3.keras"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(content_of(name)[:-900])
    with pytest.raises(InputError, match="damaged"):
        load_file(tmp_path / name)


@settings(max_examples=60)
@given(st.sampled_from(["zoo-2.tflite", "donkey-2-int8.tflite"]), st.integers(0, 2**32))
def test_damage_to_a_tflite_file_is_refused_or_converted(tmp_path_factory, name, seed):
    content, random = np.frombuffer(content_of(name), np.uint8).copy(), np.random.default_rng(seed)
    content[random.integers(8, len(content), 6)] = random.integers(0, 256, 6)
    path = tmp_path_factory.getbasetemp() / "damaged.tflite"
    path.write_bytes(content.tobytes())
    with contextlib.suppress(InputError):
        assert load_file(path).format == "TensorFlow Lite"
