"""The CPU back end beside PyTorch's, with as many threads: `python -m bench.cpu`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nbnorm.cli.networks import RESNET50, shapes
from nbnorm.kernels.cpu.pool import thread_count

from .contestants import Contestant, Layer, Ours, TorchNative
from .suites import LAYOUTS
from .timing import random_tensor

BATCH, REPEATS = 32, 5
SETTLE_SECONDS = 0.02  # PyTorch's threads spin for a while after a call, and would slow ours


def measure(layout: str) -> dict[str, float]:
    """Milliseconds for ResNet-50's 53 layers in float32, forward plus backward."""
    torch.set_num_threads(thread_count())
    totals = {"nbnorm": 0.0, "torch native": 0.0}
    for shape, count in shapes(RESNET50, BATCH).items():
        x, dy = (random_tensor(shape, "float32", layout, "cpu") for _ in range(2))
        layer = Layer(*(torch.rand(shape[1]) + 0.5 for _ in range(4)))
        steps = [partial(_step, kind(layer, "plain"), x, dy) for kind in (Ours, TorchNative)]
        for ours, theirs in zip(*(step() for step in steps), strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * theirs.abs().max())
        for name, step in zip(totals, steps, strict=True):
            totals[name] += count * _milliseconds(step)
    return totals


def summary(layout: str, totals: dict[str, float]) -> str:
    ours, theirs = totals.values()
    label = f"cpu, {layout}, {thread_count()} threads"
    return f"{label}: {ours:.0f} ms, {theirs / ours:.2f}x PyTorch's {theirs:.0f}"


def _step(contestant: Contestant, x: Any, dy: Any) -> tuple[Any, ...]:
    y, state = contestant.forward(x, None)
    return y, *contestant.backward(x, dy, state)


def _milliseconds(call: Callable[[], Any]) -> float:
    time.sleep(SETTLE_SECONDS)
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


if __name__ == "__main__":
    for order in LAYOUTS:
        print(summary(order, measure(order)))
