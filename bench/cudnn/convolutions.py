"""Times ResNet-50's convolutions and their gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nbnorm import cudnn
from nbnorm.cli.networks import Convolution, resnet50_convolutions

from ..output.tables import Row
from ..timing import device_microseconds, random_tensor
from .comparison import Calls, Setting, check

BATCH, ROTATED = 128, 3
SETTINGS = [
    Setting("float16", "auto", "NHWC"),
    Setting("float32", "auto", "NCHW"),
    Setting("float32", "never", "NCHW"),
]


def time_convolutions(setting: Setting, autotune: bool) -> list[Row]:
    """Both sides get the same torch tensors, which lets one harness capture both."""
    torch.backends.cudnn.allow_tf32 = setting.tensor_cores == "auto"
    work = [
        (layer, count, convolution_passes(layer, setting, autotune))
        for layer, count in resnet50_convolutions().items()
    ]
    for layer, _, passes in work:  # all tuning is over before any timing: it frees memory
        tensors = convolution_tensors(layer, setting)
        for name, calls in passes.items():
            check(f"{name} of {layer}, {setting},", *(call(*tensors) for call in calls.values()))
    rows = []
    for layer, count, passes in work:
        inputs = [convolution_tensors(layer, setting) for _ in range(ROTATED)]
        for name, calls in passes.items():
            times = {side: device_microseconds(call, inputs) for side, call in calls.items()}
            rows.append({"layer": layer._asdict(), "count": count, "pass": name, **times})
    return rows


def convolution_tensors(layer: Convolution, setting: Setting) -> tuple[Any, ...]:
    shapes = [
        (BATCH, layer.channels, layer.side, layer.side),
        (layer.filters, layer.channels, layer.kernel, layer.kernel),
        (BATCH, layer.filters, layer.side // layer.stride, layer.side // layer.stride),
    ]
    return tuple(random_tensor(shape, setting.dtype, setting.layout) for shape in shapes)


def convolution_passes(layer: Convolution, setting: Setting, autotune: bool) -> dict[str, Calls]:
    """Functions of x, w and dy."""
    stride, padding = [layer.stride] * 2, [layer.kernel // 2] * 2
    options: Any = {"stride": stride, "padding": padding, "autotune": autotune}
    options["tensor_cores"] = setting.tensor_cores

    def gradient(which: int) -> Callable[..., Any]:
        wanted = [which == each for each in range(3)]
        return lambda x, w, dy: torch.ops.aten.convolution_backward(
            dy, x, w, None, stride, padding, [1, 1], False, [0, 0], 1, wanted
        )[which]

    return {
        "forward": {
            "nbnorm": lambda x, w, dy: cudnn.convolution_forward(x, w, **options),
            "torch": lambda x, w, dy: torch.nn.functional.conv2d(x, w, None, stride, padding),
        },
        "data gradient": {
            "nbnorm": lambda x, w, dy: cudnn.convolution_backward_data(dy, w, x.shape, **options),
            "torch": gradient(0),
        },
        "filter gradient": {
            "nbnorm": lambda x, w, dy: cudnn.convolution_backward_filter(x, dy, w.shape, **options),
            "torch": gradient(1),
        },
    }
