import numpy as np
import onnx
import onnxruntime
import pytest
import user_networks as nets
from user_networks import FLAT, HEIGHT, WIDTH

from lapproof.errors import InputError
from lapproof.offline_verify.models.importing.network import CutNetwork
from lapproof.offline_verify.models.importing.options import ImportOptions
from lapproof.offline_verify.spec.obligations import ParsedHead
from lapproof.vehicle.inference.networks import Backbone, HeadSession

IMAGE = np.random.default_rng(2).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
RGB = IMAGE[..., ::-1] / 255
PLANES = RGB.transpose(2, 0, 1)[None]


def cut(folder, model, preset="rgb", **changes):
    onnx.save(model, folder / "net.onnx")
    return CutNetwork(folder / "net.onnx", ImportOptions(preset=preset, size=(WIDTH, HEIGHT), **changes))


def layers_and_v(network):
    layers = Backbone(network.backbone, network.original.preprocessing)(IMAGE)
    return layers, HeadSession(network.head())(layers.features)


def tensor(model, name, pixels):
    """One tensor of the uncut network."""
    copy = onnx.load_from_string(model.SerializeToString())
    if name not in [each.name for each in copy.graph.output]:
        copy.graph.output.add(name=name)
    session = onnxruntime.InferenceSession(copy.SerializeToString(), providers=["CPUExecutionProvider"])
    dtype = onnx.helper.tensor_dtype_to_np_dtype(copy.graph.input[0].type.tensor_type.elem_type)
    return session.run([name], {"x": pixels.astype(dtype)})[0][0]


@pytest.mark.parametrize(
    ("make", "pixels", "size"),
    [
        (nets.plain, PLANES, FLAT),
        (nets.keras, RGB[None], FLAT),
        (nets.viewed, PLANES, FLAT),
        (nets.pooled, PLANES, 6),
        (nets.averaged, PLANES, 6),
        (nets.all_convolutional, PLANES, FLAT),
        (nets.batch_of_four, PLANES.repeat(4, 0), FLAT),
        (nets.grey, (RGB @ [0.299, 0.587, 0.114])[None, None], FLAT),
        (nets.our_names, PLANES, FLAT),
        (nets.ancient, PLANES, FLAT),
    ],
)
def test_the_flatten_layer_is_found_and_the_halves_give_the_originals_output(tmp_path, make, pixels, size):
    model = make()
    network = cut(tmp_path, model)
    layers, v = layers_and_v(network)
    assert (network.summary().flatten_layer, len(layers.features), len(layers.early)) == (
        "flat",
        size,
        10 + 128,
    )
    assert layers.features == pytest.approx(tensor(model, "flat", pixels).ravel(), abs=1e-5)
    assert v == pytest.approx((tensor(model, "y", pixels)[0] + 1) / 2, abs=1e-5)
    assert ParsedHead(network.head()).network(layers.features)[0] == pytest.approx(v, abs=1e-5)


def test_the_early_layer_is_the_channel_means_whatever_the_layout(tmp_path):
    model = nets.keras()
    layers, _ = layers_and_v(cut(tmp_path, model))
    means = [tensor(model, name, RGB[None]).mean((1, 2)) for name in ("first", "second")]
    assert layers.early[:-128] == pytest.approx(np.concatenate(means), abs=1e-5)


def test_jetracers_preset_keeps_blue_first(tmp_path):
    model = nets.plain()
    pixels = ((IMAGE / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(2, 0, 1)[None]
    _, v = layers_and_v(cut(tmp_path, model, "jetracer"))
    assert v == pytest.approx((tensor(model, "y", pixels)[0] + 1) / 2, abs=1e-5)


def test_index_range_and_sign_count_through_all_outputs(tmp_path):
    model = nets.keras()
    _, v = layers_and_v(cut(tmp_path, model, output_index=1, output_range=(-2, 6), output_sign=-1))
    assert v == pytest.approx((6 - tensor(model, "throttle", RGB[None])[0]) / 8, abs=1e-5)
    assert cut(tmp_path, model, output_name="throttle").readout.name == "throttle"


def test_donkeycars_categorical_model_steers_by_its_likeliest_bin(tmp_path):
    model = nets.keras("Softmax", bins=15)
    _, v = layers_and_v(cut(tmp_path, model, "donkey"))
    assert v == pytest.approx(tensor(model, "y", RGB[None]).argmax() / 14)


def test_a_float16_network_runs(tmp_path):
    model = nets.plain(dtype=np.float16)
    _, v = layers_and_v(cut(tmp_path, model))
    assert v == pytest.approx((float(tensor(model, "y", PLANES)[0]) + 1) / 2, abs=2e-3)


def test_the_layers_can_be_chosen(tmp_path):
    model = nets.plain()
    layers, v = layers_and_v(cut(tmp_path, model, layer="hidden", early_layers=["first"]))
    assert layers.features == pytest.approx(tensor(model, "hidden", PLANES), abs=1e-5)
    assert layers.early == pytest.approx(tensor(model, "first", PLANES).mean((1, 2)), abs=1e-5)
    assert v == pytest.approx(layers_and_v(cut(tmp_path, model))[1], abs=1e-5)
    assert layers_and_v(cut(tmp_path, model, early_layers=["none"]))[0].early is None


def test_a_sigmoid_is_read_from_0_to_1_even_where_the_verifier_cannot_follow(tmp_path):
    b = nets.Net()
    hidden = b("Atan", b.dense(b("Flatten", b.maps()), FLAT, 4))
    both = b("Concat", b.dense(hidden, 4, 2), b("Sigmoid", b.dense(hidden, 4, 1)), axis=1)
    model = b.proto(b("Identity", both))
    assert [cut(tmp_path, model, output_index=index).readout.left for index in range(3)] == [-1, -1, 0]


def tanh_beside_sigmoid():
    b = nets.Net()
    flat = b("Flatten", b.maps())
    deeper = b("Sigmoid", b.head(flat, outputs=1, name="throttle"))
    return b.proto(b("Concat", b("Mul", b("Tanh", b.dense(flat, FLAT, 1)), 0.5), deeper, axis=1))


@pytest.mark.parametrize(
    ("model", "changes", "reach"),
    [
        (nets.plain("Tanh"), {"output_index": 1, "output_sign": -1}, (0, 1)),
        (nets.plain("Sigmoid"), {}, (0, 1)),
        (nets.plain("Sigmoid"), {"output_range": (-1, 1)}, (0.5, 1)),
        (nets.plain("Clip", -1.0, 1.0), {}, (0, 1)),
        (nets.plain("Tanh"), {"output_range": (-0.5, 0.5)}, (-0.5, 1.5)),
        (nets.ancient(), {}, (0, 1)),
        (tanh_beside_sigmoid(), {}, (0.25, 0.75)),
        (nets.plain(), {}, (-np.inf, np.inf)),
        (nets.plain("Relu"), {}, (-np.inf, np.inf)),
    ],
)
def test_a_range_that_no_weights_could_leave_is_known_as_such(tmp_path, model, changes, reach):
    assert ParsedHead(cut(tmp_path, model, **changes).head()).range == reach


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        (nets.plain(), {"layer": "flatt"}, "nearest names are 'flat'"),
        (nets.pooled(), {"layer": "t5"}, "cannot be cut there"),
        (nets.plain(), {"output_index": 2}, r"no output number 2.*'y' \(2\)"),
        (nets.plain(), {"output_name": "z"}, "no output named 'z'"),
        (nets.plain(shape=[1, 5]), {}, "no picture"),
        (nets.plain("Nonsense"), {}, "cannot load it"),
        (nets.plain(shape=[1, 3, 99, 99]), {}, "cannot (load|run) it"),
        (onnx.ModelProto(), {}, "not an ONNX file"),
    ],
)
def test_a_mistake_is_named_with_the_file(tmp_path, model, changes, message):
    with pytest.raises(InputError, match=rf"net\.onnx: .*{message}"):
        cut(tmp_path, model, **changes)
