"""Device time per call: a CUDA graph of calls whose inputs together exceed the L2 cache."""

from __future__ import annotations

import gc
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

ROTATED_BYTES = 300e6
WARM_UPS, REPLAYS = 2, 5


def random_tensor(shape: tuple[int, ...], dtype: str, layout: str, device: str = "cuda") -> Any:
    kind = getattr(torch, dtype)
    if layout == "NCHW":
        return torch.randn(shape, device=device, dtype=kind)
    return torch.randn((shape[0], *shape[2:], shape[1]), device=device, dtype=kind).movedim(-1, 1)


def rotating_inputs(shape: tuple[int, ...], dtype: str, layout: str) -> list[tuple[Any, Any]]:
    """Pairs of x and dy."""
    count = math.ceil(ROTATED_BYTES / (math.prod(shape) * getattr(torch, dtype).itemsize))
    return [
        (random_tensor(shape, dtype, layout), random_tensor(shape, dtype, layout))
        for _ in range(min(max(count, 3), 64))
    ]


@cache
def _capture_ground() -> tuple[Any, Any]:
    """One stream and one memory pool, kept alive by a graph, for all captures.

    Times are erratic for a while after memory has been given back to the driver.
    """
    stream, keeper = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(keeper, stream=stream):
        torch.zeros(1, device="cuda")
    return stream, keeper


@contextmanager
def _captured() -> Iterator[Any]:
    """`torch.cuda.graph` would also empty the allocator's cache."""
    graph, (stream, pool_keeper) = torch.cuda.CUDAGraph(), _capture_ground()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin(pool_keeper.pool())
        gc.disable()  # to free an old graph or a cuDNN plan would spoil the capture
        try:
            yield graph
        finally:
            gc.enable()
            try:
                graph.capture_end()
            except RuntimeError:  # or every later capture would fail too
                torch._C._cuda_endAllocateToPool(stream.device_index, pool_keeper.pool())
                _capture_ground.cache_clear()
                raise


def device_microseconds(call: Callable[..., Any], inputs: Sequence[tuple[Any, ...]]) -> float:
    """The median over replays. The outputs stay alive, so that they rotate too."""
    call(*inputs[0])
    with _captured() as graph:
        outputs = [call(*arguments) for arguments in inputs]
    times = []
    for _ in range(WARM_UPS + REPLAYS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(outputs))
    return statistics.median(times[WARM_UPS:])
