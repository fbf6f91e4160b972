"""What a call costs the host: each time, and the first time in a process."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cupy
import torch

import nbnorm
import nbnorm.torch

SHAPE = (8, 16, 8, 8)
CALLS, ROUNDS = 500, 15
LAYERS = 50
STEPS, STEP_ROUNDS = 3, 61  # short rounds, since a step's time drifts with autograd's thread

FIRST_CALL = f"""
import time, cupy
x = cupy.arange({SHAPE[0] * SHAPE[1] * SHAPE[2] * SHAPE[3]}, dtype="float32").reshape{SHAPE}
cupy.cuda.Device().synchronize()
start = time.perf_counter()
import nbnorm
nbnorm.batch_norm(x)
cupy.cuda.Device().synchronize()
print(time.perf_counter() - start)
"""
FIRST_STEP = """
import time, torch, torchvision, nbnorm.torch
model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
x = torch.randn(128, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
torch.cuda.synchronize()
start = time.perf_counter()
with torch.autocast("cuda", torch.float16):
    y = nbnorm.torch.convert(model, fuse=True)(x)
y.sum().backward()
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def forward_microseconds() -> dict[str, float]:
    """A training forward with all four per-channel arrays."""
    x, *per_channel = (torch.rand(shape, device="cuda") for shape in (SHAPE, *[SHAPE[1]] * 4))
    own_x, weight, bias, mean, variance = (cupy.asarray(a).copy() for a in (x, *per_channel))
    calls: dict[str, Callable[[], Any]] = {
        "nbnorm": lambda: nbnorm.batch_norm(
            own_x, weight, bias, running_mean=mean, running_var=variance
        ),
        "torch": lambda: torch.nn.functional.batch_norm(x, *per_channel, True),
    }
    return _medians(calls)


def mean_microseconds() -> dict[str, float]:
    """The mean of each channel."""
    x = cupy.asarray(torch.rand(SHAPE, device="cuda")).copy()
    calls: dict[str, Callable[[], Any]] = {
        "nbnorm": lambda: nbnorm.kernels.fast_mean(x),
        "cupy": lambda: x.mean((0, 2, 3)),
    }
    return _medians(calls)


def layer_microseconds() -> dict[str, float]:
    """A layer's share of the training forward and backward of a chain of them."""
    kinds = {"nbnorm": nbnorm.torch.BatchNorm2d, "torch": torch.nn.BatchNorm2d}
    steps = _medians({name: chain_step(kind) for name, kind in kinds.items()}, STEPS, STEP_ROUNDS)
    return {name: microseconds / LAYERS for name, microseconds in steps.items()}


def chain_step(kind: Callable[[int], Any]) -> Callable[[], None]:
    chain = torch.nn.Sequential(*[kind(SHAPE[1]) for _ in range(LAYERS)]).cuda()
    x, dy = torch.rand(SHAPE, device="cuda", requires_grad=True), torch.rand(SHAPE, device="cuda")
    leaves = [x, *chain.parameters()]

    def step() -> None:
        for leaf in leaves:  # as an optimizer's `zero_grad` does
            leaf.grad = None
        chain(x).backward(dy)

    return step


def report() -> dict[str, dict[str, float]]:
    """Prints the time of each repeated call, and returns them by their keys in results.json."""
    results = {}
    for key, subject, peer, measure in (
        ("host_us", "a forward", "PyTorch", forward_microseconds),
        ("host_mean_us", "fast_mean", "CuPy", mean_microseconds),
        ("host_layer_us", "a layer's forward and backward", "PyTorch", layer_microseconds),
    ):
        results[key] = measure()
        ours, peers = results[key].values()
        print(f"host time of {subject}: {ours:.1f} us, {ours / peers:.2f} of {peer}'s {peers:.1f}")
    return results


def first_call_seconds() -> float:
    """From `import nbnorm` to the first result, in a process that finds its kernels on disk."""
    _seconds(FIRST_CALL)
    return _seconds(FIRST_CALL)


def first_step_seconds() -> tuple[float, float]:
    """`convert` and ResNet-50's first forward and backward: with an empty cache, and after that."""
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (_seconds(FIRST_STEP, NBNORM_CACHE_DIR=cache) for _ in range(2))
    return cold, warm


def _seconds(script: str, **environment: str) -> float:
    """What the script prints, in a new process."""
    command, root = [sys.executable, "-c", script], Path(__file__).parent.parent
    return float(subprocess.check_output(command, cwd=root, env=os.environ | environment))


def _medians(
    calls: dict[str, Callable[[], Any]], repeats: int = CALLS, rounds: int = ROUNDS
) -> dict[str, float]:
    """The microseconds of each call. The rounds alternate, after one that warms up."""
    _, *timed = ([_round(call, repeats) for call in calls.values()] for _ in range(1 + rounds))
    return dict(zip(calls, map(statistics.median, zip(*timed, strict=True)), strict=True))


def _round(call: Callable[[], Any], repeats: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return 1e6 * (time.perf_counter() - start) / repeats


if __name__ == "__main__":
    report()
