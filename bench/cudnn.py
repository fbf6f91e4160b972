"""Time nbnorm.cudnn's convolutions and LSTM against PyTorch's cuDNN calls, and watch its memory."""

from __future__ import annotations

import argparse
import json
import statistics
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from nbnorm import cudnn
from nbnorm.cli.info import gather

BATCH = 128
LSTM_WIDTH, LSTM_LAYERS, LSTM_STEPS, LSTM_BATCH = 512, 2, 100, 64
ROTATED, LSTM_ROUNDS, MEMORY_CALLS = 3, 15, 1000
AGREEMENT = 1e-2  # of the largest value; both sides may round to 11 bits

Row = dict[str, Any]
Calls = dict[str, Callable[..., Any]]  # by contestant


class Setting(NamedTuple):
    dtype: str
    tensor_cores: Any
    layout: str = ""

    def __str__(self) -> str:
        tf32 = {"auto": "TF32", "never": "no TF32"}[self.tensor_cores]
        return " ".join(filter(None, (self.dtype, self.layout, tf32 * (self.dtype == "float32"))))


CONVOLUTION_SETTINGS = [
    Setting("float16", "auto", "NHWC"),
    Setting("float32", "auto", "NCHW"),
    Setting("float32", "never", "NCHW"),
]
LSTM_SETTINGS = [
    Setting("float16", "auto"),
    Setting("float32", "auto"),
    Setting("float32", "never"),
]


class Layer(NamedTuple):
    channels: int
    side: int
    filters: int
    kernel: int
    stride: int


def resnet50() -> Counter[Layer]:
    """Its 53 convolutions at 224 x 224, with the stride on the 3 x 3 ones, as in torchvision."""
    layers, channels, side = [Layer(3, 224, 64, 7, 2)], 64, 56
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            layers += [
                Layer(channels, side, width, 1, 1),
                Layer(width, side, width, 3, stride),
                Layer(width, side // stride, 4 * width, 1, 1),
            ]
            if block == 0:
                layers.append(Layer(channels, side, 4 * width, 1, stride))
            channels, side = 4 * width, side // stride
    return Counter(layers)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cudnn", description=__doc__)
    # One setting to a process: PyTorch keeps a shape's first choice, however it was made.
    parser.add_argument("--autotune", action="store_true", help="for both sides' convolutions")
    parser.add_argument("--only", choices=("convolution", "lstm", "memory"), action="append")
    parser.add_argument("--json", type=Path, help="write every time to this file")
    options = parser.parse_args()
    facts = gather()
    if "cudnn" in facts["missing"]:
        parser.error(facts["missing"]["cudnn"])
    import torch  # --help should not need PyTorch

    torch.backends.cudnn.benchmark = options.autotune
    parts = options.only or ("convolution", "lstm", "memory")
    print(*facts["devices"][1:], facts["versions"], f"autotune: {options.autotune}", sep="\n")
    print("\n| Work | Pass | nbnorm, ms | PyTorch, ms | Ratio |\n|---|---|---|---|---|")
    rows: list[Row] = []
    for setting in CONVOLUTION_SETTINGS if "convolution" in parts else ():
        rows += report(f"ResNet-50, {setting}", time_convolutions(setting, options.autotune))
    for setting in LSTM_SETTINGS if "lstm" in parts else ():
        rows += report(f"LSTM, {setting}", time_lstm(setting), total=False)
    memory = memory_in_use() if "memory" in parts else {}
    for name, (before, after) in memory.items():
        print(f"{name}: {before:,} bytes before {MEMORY_CALLS:,} calls of each, {after:,} after")
    if options.json:
        results = {"autotune": options.autotune, "results": rows, "memory": memory}
        options.json.write_text(json.dumps(facts | results, indent=1))


def report(work: str, rows: list[Row], total: bool = True) -> list[Row]:
    groups = {row["pass"]: [each for each in rows if each["pass"] == row["pass"]] for row in rows}
    for name, group in (groups | {"all": rows} if total else groups).items():
        ours, theirs = (
            sum(row["count"] * row[side] for row in group) / 1e3 for side in ("nbnorm", "torch")
        )
        print(f"| {work} | {name} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.3f} |", flush=True)
    return [{"work": work, **row} for row in rows]


def check(what: str, ours: Any, theirs: Any) -> None:
    error = (ours.float() - theirs.float()).abs().max().item()
    if not error <= AGREEMENT * theirs.abs().max().item():
        raise SystemExit(f"{what} differs from PyTorch's by {error:.2g}")


def time_convolutions(setting: Setting, autotune: bool) -> list[Row]:
    """Both sides get the same torch tensors, which lets one harness capture both."""
    import torch

    from .timing import device_microseconds

    torch.backends.cudnn.allow_tf32 = setting.tensor_cores == "auto"
    work = [
        (layer, count, convolution_passes(layer, setting, autotune))
        for layer, count in resnet50().items()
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


def convolution_tensors(layer: Layer, setting: Setting) -> tuple[Any, ...]:
    from .timing import random_tensor

    shapes = [
        (BATCH, layer.channels, layer.side, layer.side),
        (layer.filters, layer.channels, layer.kernel, layer.kernel),
        (BATCH, layer.filters, layer.side // layer.stride, layer.side // layer.stride),
    ]
    return tuple(random_tensor(shape, setting.dtype, setting.layout) for shape in shapes)


def convolution_passes(layer: Layer, setting: Setting, autotune: bool) -> dict[str, Calls]:
    """Functions of x, w and dy."""
    import torch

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


def time_lstm(setting: Setting) -> list[Row]:
    import cupy
    import torch

    torch.backends.cudnn.allow_tf32 = setting.tensor_cores == "auto"
    sizes, dtype = (LSTM_WIDTH, LSTM_WIDTH, LSTM_LAYERS), getattr(torch, setting.dtype)
    theirs = torch.nn.LSTM(*sizes).to("cuda", dtype)
    ours = cudnn.RNN("lstm", *sizes, dtype=setting.dtype, tensor_cores=setting.tensor_cores)
    ours.load_state_dict(theirs.state_dict())
    x, dy = torch.randn((2, LSTM_STEPS, LSTM_BATCH, LSTM_WIDTH), device="cuda", dtype=dtype)
    our_x, our_dy = (cupy.asarray(tensor.cpu().numpy()) for tensor in (x, dy))
    leaves = [x.detach().requires_grad_(), *theirs.parameters()]

    def infer() -> Any:
        with torch.no_grad():
            return theirs.train(False)(x)[0]

    passes: dict[str, Calls] = {
        "inference": {"nbnorm": lambda: ours.forward(our_x, training=False)[0], "torch": infer},
        "forward and backward": {
            "nbnorm": lambda: ours.backward(our_dy, ours.forward(our_x)[3]).dx,
            "torch": lambda: torch.autograd.grad(theirs.train()(leaves[0])[0], leaves, dy)[0],
        },
    }
    rows = []
    for name, calls in passes.items():
        result = torch.from_numpy(calls["nbnorm"]().get())
        check(f"the LSTM's {name}, {setting},", result, calls["torch"]().cpu())
        rounds = [
            {side: microseconds_between_events(call) for side, call in calls.items()}
            for _ in range(LSTM_ROUNDS)
        ]
        times = {side: statistics.median(each[side] for each in rounds) for side in calls}
        rows.append({"count": 1, "pass": name, **times})
    return rows


def microseconds_between_events(call: Callable[[], Any]) -> float:
    """On the default stream, which both libraries share. A first call lets the host get ahead."""
    import torch

    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def memory_in_use() -> dict[str, tuple[int, int]]:
    """Before and after many calls of every function, on CuPy arrays."""
    import cupy

    x, w = cupy.zeros((32, 64, 28, 28), "float32"), cupy.zeros((64, 64, 3, 3), "float32")
    rnn, sequences = cudnn.RNN("lstm", 64, 64, 2), cupy.zeros((10, 4, 64), "float32")

    def after(calls: int) -> tuple[int, int]:
        for _ in range(calls):
            y = cudnn.convolution_forward(x, w, padding=1)
            cudnn.convolution_backward_data(y, w, x.shape, padding=1)
            cudnn.convolution_backward_filter(x, y, w.shape, padding=1)
            rnn.backward(sequences, rnn.forward(sequences, lengths=(10, 3, 7, 1))[3])
        cupy.cuda.runtime.deviceSynchronize()
        free, total = cupy.cuda.runtime.memGetInfo()
        return cupy.get_default_memory_pool().total_bytes(), total - free

    (pool, device), (pool_after, device_after) = after(10), after(MEMORY_CALLS)
    return {"CuPy's pool": (pool, pool_after), "The whole device": (device, device_after)}


if __name__ == "__main__":
    main()
