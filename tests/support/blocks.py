"""Small PyTorch modules that have something to fuse."""

import copy

import pytest

from .layers import operators, ours

torch = pytest.importorskip("torch")
nn = torch.nn


class Scale(nn.Module):
    """Stands for a convolution, which a GPU would run in TF32."""

    def forward(self, x):
        return x * x.roll(1, 1)


class Block(nn.Module):
    """A residual block, with what torchvision's and timm's have between their layers."""

    def __init__(self, convolution=Scale, shortcut=False):
        super().__init__()
        self.conv1, self.bn1, self.drop = convolution(), nn.BatchNorm2d(6), nn.Identity()
        self.conv2, self.bn2, self.act = convolution(), nn.BatchNorm2d(6), nn.ReLU(inplace=True)
        self.downsample = nn.Sequential(convolution(), nn.BatchNorm2d(6)) if shortcut else None
        self.gain = 1

    def forward(self, x):
        return self.residual(x) * self.gain if self.gain != 1 else self.residual(x)

    def residual(self, x):
        out = self.act(self.drop(self.bn1(self.conv1(x))))
        out = self.bn2(self.conv2(out))
        if self.downsample is not None:
            x = self.downsample(x)
        out += x
        return self.act(out)


def fused_pair(model, device="cpu"):
    """The model fused, and stock in float64 on the host."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.5, 1.5)
            nn.init.uniform_(layer.bias, -0.5, 0.5)
    return ours.convert(copy.deepcopy(model), fuse=True).to(device), model.double()


def with_forward(forward):
    model = type("Custom", (Block,), {"forward": forward})(lambda: nn.Conv2d(6, 6, 1))
    model.seen = []
    return model


class SmallBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.bn, self.act, self.gain = nn.Identity(), nn.BatchNorm1d(4), nn.ReLU(), 1

    def forward(self, x):
        return self.act(self.bn(self.first(x))) * self.gain


def runs_fused(model):
    names = operators(model(torch.randn(5, 4)))
    return "NbnormBatchNormBackward" in names and "ReluBackward0" not in names
