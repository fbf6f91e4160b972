"""Single PyTorch layers, and a training step of one beside float64."""

import copy
from functools import partial

import pytest

import nbnorm

torch = pytest.importorskip("torch")
nn, ours, assert_close = torch.nn, nbnorm.torch, torch.testing.assert_close

SHAPE = (4, 6, 5, 3)
TRACKING = {"affine": True, "track_running_stats": True}
LAYERS = {
    "group": partial(nn.GroupNorm, 2, 6),
    "bare group": partial(nn.GroupNorm, 3, 6, affine=False),
    "instance": partial(nn.InstanceNorm2d, 6),
    "tracking": partial(nn.InstanceNorm2d, 6, **TRACKING),
    "no momentum": partial(nn.InstanceNorm2d, 6, momentum=None, **TRACKING),
}


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def on_our_kernels(y):
    return y.grad_fn.name() == "NbnormBatchNormBackward"


def pair(device="cpu", rank=4, **options):
    """One of our layers, and a stock one in float64 on the host with the same state."""
    stock = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}[rank]
    layer = stock(6, **options)
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    return ours.convert(copy.deepcopy(layer)).to(device), layer.double()


def step(layer, x, dy):
    layer.zero_grad()
    x = x.detach().requires_grad_()
    y = layer(x)
    y.backward(dy)
    return [y, x.grad, *(p.grad for p in layer.parameters()), *layer.buffers()]


def assert_same_step(layer, exact, x, tolerance=2e-5):
    dy = torch.randn_like(x, device="cpu").to(x.device)  # the same values on every device
    results = step(layer, x, dy)
    expected = step(exact, x.cpu().double().contiguous(), dy.cpu().double().contiguous())
    for got, want in zip(results, expected, strict=True):
        assert_close(got.cpu().to(want.dtype), want, rtol=tolerance, atol=tolerance)
    return results


def operators(result):
    """The names of the nodes in its autograd graph."""
    seen, waiting = set(), [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return [node.name() for node in seen]


class Doubled(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)
