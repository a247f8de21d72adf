import numpy as np
import pytest
import user_networks as nets
from onnx_graphs import Builder

from lapproof.errors import InputError
from lapproof.offline_verify.testing.explore.coverage import measure_coverage
from lapproof.offline_verify.testing.explore.models import load_models
from lapproof.offline_verify.testing.explore.neurons import CoverageTracker


def loaded(folder, network):
    (folder / "net.onnx").write_bytes(network.SerializeToString())
    return load_models([folder / "net.onnx"])[0]


def test_a_dense_layer_is_scaled_for_each_input_after_its_activation(tmp_path):
    b = Builder([1, 2])
    hidden = b("Relu", b("Add", b("MatMul", "x", [[8.0, 3, 1, -5], [0, 0, 0, 1]]), np.zeros(4)))
    network = loaded(tmp_path, b.proto(b("MatMul", hidden, np.ones((4, 1)))))
    assert CoverageTracker(network).levels(np.float32([1, 0])).tolist() == [1, 3 / 8, 1 / 8, 0]
    assert not CoverageTracker(network).levels(np.float32([0, 0])).any()
    for rows, threshold, share in (("1,0", 0.25, 0.5), ("1,0", 0.1, 0.75), ("1,0\n0,0.001", 0.5, 0.5)):
        (tmp_path / "rows.csv").write_text(rows)
        assert measure_coverage(network.path, tmp_path / "rows.csv", threshold=threshold).coverage == share


def test_a_channel_is_on_by_its_mean_over_the_picture(tmp_path):
    b = Builder([1, 3, 8, 8])
    red_and_blue = np.eye(3)[[0, 2, 2, 2], :, None, None] * np.reshape([1, 1, 0.5, -1], (4, 1, 1, 1))
    network = loaded(tmp_path, b.proto(b("ReduceMean", b("Relu", b("Conv", "x", red_and_blue)), axes=[2, 3])))
    image = np.zeros((8, 8, 3), np.uint8)
    image[:2, :, 2], image[:, :, 0] = 200, 100  # a quarter is red, and all of it half as blue
    np.testing.assert_allclose(CoverageTracker(network).levels(image), [0.25, 0.5, 0.25, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("network", "sizes"),
    [
        (nets.plain(), [4, 6, 8, 2]),
        (nets.keras(), [4, 6, 8]),
        (nets.grey(), [4, 6, 8, 2]),
        (nets.pooled(), [4, 6, 6, 6, 8, 2]),
    ],
)
def test_the_layers_are_the_networks_own(tmp_path, network, sizes):
    assert [layer.size for layer in CoverageTracker(loaded(tmp_path, network)).layers] == sizes


def test_a_network_with_nothing_to_cover_is_refused(tmp_path):
    b = Builder([1, 2])
    with pytest.raises(InputError, match="nothing to cover"):
        CoverageTracker(loaded(tmp_path, b.proto(b("Tanh", "x"))))
