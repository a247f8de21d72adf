import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

from lapproof.errors import InputError
from lapproof.offline_verify.models.training.head import Dense
from lapproof.offline_verify.models.training.quantisation import quantise
from lapproof.offline_verify.models.training.resnet import ResNetLayout, export_backbone, load_weights
from lapproof.offline_verify.review.report.activation_map import ClassActivationMap
from lapproof.offline_verify.review.report.incidents import NeuronExcursion
from lapproof.offline_verify.testing.explore.torch_graph import TorchGraph
from lapproof.vehicle.inference.networks import Backbone
from lapproof.vehicle.inference.providers import InferenceSettings
from lapproof.vehicle.inference.sessions import open_head, open_session
from lapproof.vehicle.simulator import Simulation

LAYOUT = ResNetLayout("layer3", "layer2", side_px=128)
LAYERS = ["features", "early", "cells"]
ROAD = LAYOUT.preprocessing.resize(Simulation().frame())
NOISE = 255 * np.random.default_rng(0).integers(0, 2, ROAD.shape, np.uint8)  # far past the ranges


@pytest.fixture(scope="module")
def floats():
    position = Dense(np.random.default_rng(0).normal(size=(1, 256 * 8**2)) / 1000, np.array([0.5]))
    return export_backbone(load_weights(None), LAYOUT, position)


@pytest.fixture(scope="module")
def integers(floats):
    return quantise(floats, ROAD[None])


def run(session, image):
    return session.run(LAYERS, {"frame": image[None]})


def test_int8_stays_close_to_float32(floats, integers):
    for ours, theirs in zip(run(open_session(integers), ROAD), run(open_session(floats), ROAD), strict=True):
        assert np.corrcoef(ours.ravel(), theirs.ravel())[0, 1] > 0.97


@pytest.mark.parametrize("image", [ROAD, NOISE], ids=["road", "noise"])
def test_integer_kernels_give_what_float32_does_node_by_node_and_in_torch(integers, image):
    fused = run(open_session(integers), image)
    in_torch = TorchGraph(onnx.load_from_string(integers), LAYERS, torch.device("cpu"))
    for others in (run(open_head(integers), image), in_torch(torch.tensor(image[None]).float()).values()):
        for ours, theirs in zip(fused, others, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_onnxruntime_runs_every_stage_in_integers(integers, tmp_path):
    session = open_session(integers, profile_in=str(tmp_path))
    run(session, ROAD)
    with open(session.end_profiling()) as profile:
        operators = [event["args"].get("op_name") for event in json.load(profile)]
    assert operators.count("QLinearConv") == 15  # the stem, twelve in the blocks and two on their skips


@pytest.mark.parametrize("dead", [False, True])
def test_no_sum_can_saturate_16_bits_or_be_rounded_in_float32(dead):
    weights = dict(load_weights(None))
    if dead:  # channels that are all bias, and a map that is all zeros
        weights["bn1.weight"] = 1e-12 * weights["bn1.weight"]
        weights["layer1.0.bn1.bias"] = weights["layer1.0.bn1.bias"] - 1e4
    graph = onnx.load_from_string(quantise(export_backbone(weights, LAYOUT), 0 * ROAD[None])).graph
    stored = {each.name: numpy_helper.to_array(each).astype(np.float64) for each in graph.initializer}
    sources = {node.output[0]: node.input for node in graph.node if node.op_type == "DequantizeLinear"}
    assert {m for inputs in sources.values() for m in np.frexp(stored[inputs[1]])[0].ravel()} == {0.5}
    for node in (node for node in graph.node if node.op_type == "Conv"):
        weight, bias = (np.abs(stored[sources[name][0]]) for name in node.input[1:])
        assert 2 * 255 * weight.max() < 2**15
        assert (255 * weight.sum(axis=(1, 2, 3)) + bias).max() < 2**24


@pytest.mark.parametrize("layer", ["features", "early"])
def test_an_activation_map_finds_a_patch(integers, layer):
    patched, backbone = ROAD.copy(), Backbone(integers, LAYOUT.preprocessing)
    patched[80:112, 16:48] = NOISE[:32, :32]
    before, after = (getattr(backbone(image), layer) for image in (ROAD, patched))
    gains = after - before
    neurons = [NeuronExcursion(layer, n, after[n], gains[n], None) for n in np.argsort(gains)[-8:]]
    model = SimpleNamespace(backbone=integers, preprocessing=LAYOUT.preprocessing, extractor=None, history=())
    row, column = divmod(ClassActivationMap(model)(patched, neurons, (128, 128)).argmax(), 128)
    assert (72 <= row < 120, 8 <= column < 56) == (True, True)


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_a_gpu_is_refused_with_the_way_out(integers, provider):
    with pytest.raises(InputError, match=r"in int8, for a CPU\. Ask for 'cpu'"):
        Backbone(integers, LAYOUT.preprocessing, InferenceSettings(provider=provider))
