"""Time batch norm inside the depthwise convolution, on the layers of mobile networks.

The peer is our fused norm and activation, and then the convolution that cuDNN finds fastest.
"""

from __future__ import annotations

import argparse
from collections import Counter
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import nbnorm.torch
from nbnorm.kernels.convolution import DTYPES

from .networks import Network, build
from .output.tables import markdown
from .timing import device_microseconds, random_tensor, rotating_inputs

NETWORKS = {  # each one's library and activation
    "mobilenet_v2": ("torchvision", "relu6"),
    "efficientnet_b0": ("timm", "silu"),
}
AGREEMENT = 0.02  # of each result's norm: the peer rounds between its calls


class Layer(NamedTuple):
    channels: int
    side: int
    size: int
    stride: int

    def __str__(self) -> str:
        return f"{self.channels}x{self.side}x{self.side}, {self.size}x{self.size}/{self.stride}"


class Times(NamedTuple):
    """Of the forward and the backward, in microseconds."""

    apart: float
    fused: float
    bound: float  # the fused kernels' bytes at a copy's speed


def layers_of(name: str, side: int) -> Counter[Layer]:
    found = Counter[Layer]()

    def note(conv: Any, inputs: Any) -> None:
        found[Layer(conv.groups, inputs[0].shape[-1], conv.kernel_size[0], conv.stride[0])] += 1

    model = build(Network(NETWORKS[name][0], name, 1)).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d) and module.groups > 1:
            module.register_forward_pre_hook(note)
    model(torch.zeros(1, 3, side, side))
    return found


def time_layer(layer: Layer, activation: str, batch: int, dtype: str) -> Times:
    channels, side, size, stride = layer
    y_shape = batch, channels, -(-side // stride), -(-side // stride)
    xs = rotating_inputs((batch, channels, side, side), dtype, "NHWC")
    inputs = [(x, random_tensor(y_shape, dtype, "NHWC")) for x, _ in xs]
    filters = random_tensor((channels, 1, size, size), dtype, "NHWC").requires_grad_()
    weight, bias = ((torch.rand(channels, device="cuda") + 0.5).requires_grad_() for _ in range(2))

    def apart(x: Any) -> Any:
        y = nbnorm.torch.batch_norm(x, None, None, weight, bias, True, activation=activation)
        return functional.conv2d(y, filters, None, stride, size // 2, 1, channels)

    def fused(x: Any) -> Any:
        options: dict[str, Any] = {"stride": stride, "activation": activation}
        return nbnorm.torch.batch_norm_depthwise(x, filters, weight, bias, **options)

    def both_ways(forward: Any, x: Any, dy: Any) -> list[Any]:
        y = forward(x := x.detach().requires_grad_())
        return [y.detach(), *torch.autograd.grad(y, (x, filters, weight, bias), dy)]

    calls = partial(both_ways, apart), partial(both_ways, fused)
    for theirs, ours in zip(*(call(*inputs[0]) for call in calls), strict=True):
        if not (ours.float() - theirs).norm() <= AGREEMENT * theirs.float().norm():
            raise AssertionError(f"the results differ on {layer}")
    # x is read four times and dx written; y is written and dy read twice.
    bound = device_microseconds(lambda x, _: x.clone(), inputs) / 2 * (5 + 3 / stride**2)
    apart_us, fused_us = (device_microseconds(call, inputs) for call in calls)
    return Times(apart_us, fused_us, bound)


def row(title: str, count: int, times: Times) -> list[str]:
    figures = f"{times.apart / times.fused:.2f}x", f"{times.bound / times.fused:.0%}"
    return [title, str(count), f"{times.apart:.0f}", f"{times.fused:.0f}", *figures]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.depthwise", description=__doc__)
    parser.add_argument("--network", choices=NETWORKS, nargs="+", default=NETWORKS)
    parser.add_argument("--batch", type=int, nargs="+", default=[256])
    parser.add_argument("--side", type=int, nargs="+", default=[224], help="of the images")
    parser.add_argument("--dtype", choices=DTYPES, nargs="+", default=["float16"])
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    print(torch.cuda.get_device_name(), f"PyTorch {torch.__version__}", sep=", ")
    runs = product(options.network, options.batch, options.side, options.dtype)
    for name, batch, side, dtype in runs:
        lines = [["Layer", "Count", "Apart, us", "Fused, us", "Speed-up", "Share of bound"]]
        layers, total = layers_of(name, side), Times(0, 0, 0)
        for layer, count in layers.items():
            times = time_layer(layer, NETWORKS[name][1], batch, dtype)
            total = Times(*(a + count * b for a, b in zip(total, times, strict=True)))
            lines.append(row(str(layer), count, times))
        lines.append(row("all", layers.total(), total))
        print(f"\n{name}, batch {batch}, {side}x{side}, {dtype}\n\n{markdown(lines)}", flush=True)


if __name__ == "__main__":
    main()
