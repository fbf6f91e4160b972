"""The CPU back end beside PyTorch's, with as many threads: `python -m bench.cpu`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nbnorm.cli.networks import RESNET50, shapes
from nbnorm.kernels.cpu.threads.pool import thread_count

from .peers.batch_norm import Implementation, Layer, Ours, TorchNative
from .peers.group_norm import OurGroups, TorchGroups
from .suites import LAYOUTS
from .timing import random_tensor

BATCH, REPEATS = 32, 5
NAMES = "nbnorm", "torch native"
SMALL_PLANES = (32, 2048, 5, 5), (2, 100000, 1, 31), (128, 512, 4, 4), (256, 1024, 2, 2)
MATRICES = {(1024, 512): 8, (16384, 64): 4, (256, 4096): 1}  # for group norm, with their groups
SETTLE_SECONDS = 0.02  # PyTorch's threads spin for a while after a call, and would slow ours


def measure(layout: str) -> dict[str, float]:
    """Milliseconds for ResNet-50's 53 layers in float32, forward plus backward."""
    totals = dict.fromkeys(NAMES, 0.0)
    for shape, count in shapes(RESNET50, BATCH).items():
        for name, milliseconds in measure_shape(shape, layout).items():
            totals[name] += count * milliseconds
    return totals


def measure_shape(shape: tuple[int, ...], layout: str, groups: int = 0) -> dict[str, float]:
    torch.set_num_threads(thread_count())
    x, dy = (random_tensor(shape, "float32", layout, "cpu") for _ in range(2))
    layer = Layer(*(torch.rand(shape[1]) + 0.5 for _ in range(4)))
    layer = layer._replace(groups=groups or None)
    kinds: Any = (OurGroups, TorchGroups) if groups else (Ours, TorchNative)
    steps = [partial(_step, kind(layer, "plain"), x, dy) for kind in kinds]
    for ours, theirs in zip(*(step() for step in steps), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * theirs.abs().max())
    return dict(zip(NAMES, map(_milliseconds, steps), strict=True))


def summary(work: str, totals: dict[str, float]) -> str:
    ours, theirs = totals.values()
    label = f"cpu, {work}, {thread_count()} threads"
    return f"{label}: {ours:.1f} ms, {theirs / ours:.2f}x PyTorch's {theirs:.1f}"


def _step(implementation: Implementation, x: Any, dy: Any) -> tuple[Any, ...]:
    y, state = implementation.forward(x, None)
    return y, *implementation.backward(x, dy, state)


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
    for small in SMALL_PLANES:
        print(summary(f"{'x'.join(map(str, small))} NCHW", measure_shape(small, "NCHW")))
    for matrix, count in MATRICES.items():
        work = f"{'x'.join(map(str, matrix))} in {count} groups"
        print(summary(work, measure_shape(matrix, "NCHW", count)))
