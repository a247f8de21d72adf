"""What import changes so that JetPack 6 can run a network, and that its answers stay the same."""

import numpy as np
import onnx
import pytest
import user_networks as nets
from newer_networks import newest, takes_bytes
from onnx_graphs import run_onnx

from lapproof.offline_verify.models.importing import opsets
from lapproof.offline_verify.models.importing.import_model import import_model
from lapproof.offline_verify.models.importing.network import CutNetwork
from lapproof.offline_verify.models.importing.options import ImportOptions
from lapproof.offline_verify.models.onnx_graph import opset_of
from lapproof.offline_verify.spec.obligations import ParsedHead
from lapproof.vehicle.inference.networks import Backbone, HeadSession
from lapproof.vehicle.inference.sessions import open_session

IMAGE = np.random.default_rng(2).integers(0, 256, (nets.HEIGHT, nets.WIDTH, 3), np.uint8)


def cut(folder, network):
    onnx.save(network, folder / "net.onnx")
    return CutNetwork(folder / "net.onnx", ImportOptions())


def features_and_v(network):
    features = Backbone(network.backbone, network.original.preprocessing)(IMAGE).features
    return features, HeadSession(network.head())(features)


def shuffled(b, maps):
    return b("Concat", *b("Split", maps, axis=1, num_outputs=2, name=["one", "two"])[::-1], axis=1)


@pytest.mark.parametrize(
    ("between", "at_most"),
    [
        (None, 17),
        (lambda b, maps: b("AveragePool", b("Pad", maps, [0, 0, 1, 1] * 2), kernel_shape=[2, 2]), 17),
        (lambda b, maps: b("AveragePool", maps, kernel_shape=[2, 2], dilations=[2, 2]), 19),
        (lambda b, maps: b("Resize", maps, "", [1, 1, 0.5, 0.5], mode="linear", antialias=1), 18),
        (shuffled, 18),
        (lambda b, maps: b("Gelu", maps), 20),
    ],
)
def test_a_new_opset_is_lowered_as_far_as_keeps_the_answers(tmp_path, between, at_most):
    original = newest(between)
    network = cut(tmp_path, original)
    backbone, head = map(onnx.load_from_string, (network.backbone, network.head()))
    assert 17 == opset_of(head) <= opset_of(backbone) == network.summary().backbone_opset <= at_most
    assert max(backbone.ir_version, head.ir_version) <= 10
    features, v = features_and_v(network)
    outputs = run_onnx(original.SerializeToString(), [(IMAGE[..., ::-1] / 255).transpose(2, 0, 1)])
    assert v == pytest.approx((outputs[0, 0] + 1) / 2, abs=1e-5)
    assert ParsedHead(network.head()).network(features)[0] == pytest.approx(v, abs=1e-5)


def test_a_conversion_that_changes_the_answers_is_not_used(tmp_path, monkeypatch):
    def careless(model, opset):
        converted = convert(model, opset)
        next(node for node in converted.graph.node if node.op_type == "Relu").op_type = "Abs"
        return converted

    wanted, convert = features_and_v(cut(tmp_path, newest()))[1], opsets.version_converter.convert_version
    monkeypatch.setattr(opsets.version_converter, "convert_version", careless)
    network = cut(tmp_path, newest())
    assert (network.backbone_opset, features_and_v(network)[1]) == (24, pytest.approx(wanted, abs=1e-6))


def test_import_says_when_it_cannot_convert(tmp_path):
    def warnings(network, out):
        onnx.save(network, tmp_path / "net.onnx")
        return " ".join(import_model(tmp_path / "net.onnx", bars, tmp_path / out).warnings)

    bars = nets.save_bars(tmp_path / "bars")
    assert "opset" not in warnings(newest(), "a")
    assert "cannot be converted from opset 24" in warnings(newest(lambda b, maps: b("Swish", maps)), "b")


@pytest.mark.parametrize(("channels", "dequantise"), [(3, False), (1, False), (3, True)])
def test_a_network_that_takes_uint8_gets_floats_wherever_that_is_the_same(tmp_path, channels, dequantise):
    original = takes_bytes(channels, dequantise)
    network = cut(tmp_path, original)
    pixels = IMAGE[..., ::-1] if channels == 3 else IMAGE @ np.float32([[0.114], [0.587], [0.299]])
    (outputs,) = open_session(original.SerializeToString()).run(None, {"x": pixels[None].astype(np.uint8)})
    assert features_and_v(network)[1] == pytest.approx((outputs[0, 0] + 1) / 2, abs=2e-5)
    inner = onnx.shape_inference.infer_shapes(onnx.load_from_string(network.backbone)).graph.value_info
    assert any(each.type.tensor_type.elem_type == onnx.TensorProto.UINT8 for each in inner) == dequantise
