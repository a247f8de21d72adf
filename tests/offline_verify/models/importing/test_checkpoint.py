import numpy as np
import pytest
import torch
from torch import nn

from lapproof.errors import InputError
from lapproof.offline_verify.models.importing.network import CutNetwork
from lapproof.offline_verify.models.importing.options import ImportOptions
from lapproof.vehicle.inference.networks import Backbone, HeadSession


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        skip = nn.Conv2d(before, after, 1, 2, bias=False), nn.BatchNorm2d(after)
        self.downsample = nn.Sequential(*(skip if stride > 1 else ()))

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class NarrowResNet(nn.Module):
    """ResNet-18 under torchvision's names, with an eighth of its channels."""

    def __init__(self, outputs):
        super().__init__()
        torch.manual_seed(0)
        self.conv1, self.bn1 = nn.Conv2d(3, 8, 7, 2, 3, bias=False), nn.BatchNorm2d(8)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(size // 2, 8), size), Block(size, size)) for size in (8, 16, 32, 64)
        )
        self.fc = nn.Linear(64, outputs)
        self(torch.randn(2, 3, 64, 64))  # so that the running statistics are not 0 and 1
        self.eval()

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


@pytest.mark.parametrize(
    ("outputs", "half", "wrap"),
    [
        (2, False, dict),
        (6, True, dict),
        (2, False, lambda state: {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}}),
    ],
)
def test_a_checkpoint_steers_as_jetracers_notebook_does(tmp_path, outputs, half, wrap):
    net = NarrowResNet(outputs)
    torch.save(wrap((net.half() if half else net).state_dict()), tmp_path / "road.pth")
    image = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
    pixels = (image / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    x = net.float()(torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None])[0, 0].item()
    network = CutNetwork(tmp_path / "road.pth", ImportOptions())
    layers = Backbone(network.backbone, network.original.preprocessing)(image)
    assert HeadSession(network.head())(layers.features) == pytest.approx((x + 1) / 2, abs=1e-5)
    assert (len(layers.features), len(layers.early)) == (64, 8 + 16 + 128)
    assert network.summary().early_layers == ["layer1", "layer2"]


def without(state, name):
    return {key: value for key, value in state.items() if key != name}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda net: nn.Linear(2, 2), "more than weights"),
        (lambda net: torch.zeros(3), "no named weights"),
        (lambda net: {"engine": torch.zeros(3)}, "TensorRT engine"),
        (lambda net: net.state_dict() | {"fc.2.weight": torch.zeros(2, 2)}, r"fc\.2\.weight"),
        (lambda net: without(net.state_dict(), "layer2.1.bn1.bias"), r"layer2\.1\.bn1\.bias"),
        (lambda net: without(net.state_dict(), "layer1.0.conv1.weight"), r"layer1\.0"),
    ],
)
def test_anything_but_resnet_weights_is_refused(tmp_path, content, message):
    torch.save(content(NarrowResNet(2)), tmp_path / "road.pth")
    with pytest.raises(InputError, match=rf"road\.pth: .*{message}"):
        CutNetwork(tmp_path / "road.pth", ImportOptions())
