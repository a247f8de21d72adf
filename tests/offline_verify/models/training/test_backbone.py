import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional

from lapproof.errors import InputError
from lapproof.offline_verify.models.training.resnet import (
    PRETRAINED,
    ResNetLayout,
    export_backbone,
    load_weights,
)
from lapproof.vehicle.inference.networks import Backbone
from lapproof.vehicle.model.preprocessing import Preprocessing
from lapproof.vehicle.simulator import Simulation


def reference_means(image):
    """Each stage's channel means, computed by torch with nothing folded."""
    weights = load_file(hf_hub_download(PRETRAINED, "model.safetensors"))

    def layer(x, convolution, norm, stride=1):
        kernel = weights[f"{convolution}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = (weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(x, *parts)

    rgb = (image[..., ::-1] / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    x = torch.tensor(rgb, dtype=torch.float32).permute(2, 0, 1)[None]
    x, means = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1), {}
    for stage in ("layer1", "layer2", "layer3", "layer4"):
        for name in (f"{stage}.0", f"{stage}.1"):
            shrinks = f"{name}.downsample.0.weight" in weights
            skip = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if shrinks else x
            x = layer(x, f"{name}.conv1", f"{name}.bn1", 1 + shrinks).relu()
            x = (layer(x, f"{name}.conv2", f"{name}.bn2") + skip).relu()
        means[stage] = x.mean((0, 2, 3)).numpy()
    return means


def test_the_exported_layers_equal_torchs():
    image = Simulation().frame()
    expected = reference_means(image)
    default = Backbone(
        export_backbone(load_weights(None), ResNetLayout("layer3", "layer2")), Preprocessing()
    )(image)
    paper = Backbone(export_backbone(load_weights(None), ResNetLayout("layer4", None)), Preprocessing())(
        image
    )
    assert default.features == pytest.approx(expected["layer3"], abs=1e-3)
    assert default.early == pytest.approx([*expected["layer1"], *expected["layer2"]], abs=1e-3)
    assert paper.features == pytest.approx(expected["layer4"], abs=1e-3)
    assert paper.early is None


def test_a_file_that_is_not_safetensors_is_refused(tmp_path):
    (tmp_path / "weights.pth").write_bytes(b"PK\x03\x04 not tensors")
    with pytest.raises(InputError, match=r"weights\.pth: cannot be read"):
        load_weights(tmp_path / "weights.pth")
