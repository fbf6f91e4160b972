"""Times a case's forward and backward: on a back end, by the clock, and at the bandwidth bound."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from ...backends import Backend
from ...kernels.cpu.threads.pool import thread_count
from ...kernels.tensor.array import import_cupy
from ...testing.arrays.transfer import to_device
from ...testing.oracle.cases import Case

REPEATS = 5
MOST_ROTATIONS = 32


def microseconds(case: Case, backend: Backend) -> tuple[float, float]:
    """Medians, for the forward and the backward."""
    arrays = [case.x, case.dy, case.weight, case.bias, case.filters]
    arrays += case.running_mean, case.running_var
    copies, measure = rotations(case.x, backend.on_host), _host_time
    if not backend.on_host:
        arrays = [None if array is None else to_device(array) for array in arrays]
        measure = device_time
    x, dy, weight, bias, filters, mean, variance = arrays
    options = {} if mean is None else {"running_mean": mean.copy(), "running_var": variance.copy()}
    options["filters"] = filters

    def calls_on_fresh_copies() -> tuple[Callable[[], Any], Callable[[], Any]]:
        own_x, own_dy = x.copy("K"), dy.copy("K")
        out, saved = case.call(own_x, weight, bias, **options, backend=backend)
        return (
            lambda: case.call(own_x, weight, bias, **options, out=out, backend=backend),
            lambda: case.backward(own_dy, saved, out),
        )

    forwards, backwards = zip(*(calls_on_fresh_copies() for _ in range(copies)), strict=True)
    return measure(forwards), measure(backwards)


def microseconds_by_the_clock(call: Callable[[], Any], on_host: bool) -> float:
    """For code that may use any stream, and that a CUDA graph may not be able to capture."""

    def finished() -> None:
        returned = call()
        for result in returned if isinstance(returned, tuple | list) else [returned]:
            getattr(result, "block_until_ready", lambda: None)()  # JAX's, on the CPU too
        if not on_host:
            import_cupy().cuda.runtime.deviceSynchronize()

    return _host_time((finished,))


def floor_microseconds(x: Any, on_host: bool) -> dict[str, float]:
    """The forward moves the bytes of a copy, and the backward those of an add."""
    xp, words = np if on_host else import_cupy(), -(-x.nbytes // 4)
    sets = [xp.ones((3, words), np.float32) for _ in range(rotations(x, on_host))]
    passes = {
        "forward": lambda arrays: xp.copyto(arrays[0], arrays[1]),
        "backward": lambda arrays: xp.add(arrays[1], arrays[2], out=arrays[0]),
    }
    measure = _fastest_on_the_host if on_host else _on_the_device
    return {direction: measure(move, sets) for direction, move in passes.items()}


def _on_the_device(move: Callable[[Any], Any], sets: list[Any]) -> float:
    return device_time(tuple(partial(move, arrays) for arrays in sets))


def _fastest_on_the_host(move: Callable[[Any], Any], sets: list[Any]) -> float:
    """On one thread or on all."""
    parts = np.array_split(sets[0], thread_count(), axis=1)
    with ThreadPoolExecutor(len(parts)) as pool:
        together = _host_time((lambda: list(pool.map(move, parts)),))
    return min(together, _host_time((partial(move, sets[0]),)))


def rotations(x: Any, on_host: bool) -> int:
    """Copies of the inputs, so that a call does not find its own in the GPU's L2."""
    if on_host:
        return 1
    cache_bytes = import_cupy().cuda.Device().attributes["L2CacheSize"]
    return int(min(max(4 * cache_bytes // x.nbytes, 2), MOST_ROTATIONS))


def _host_time(calls: tuple[Callable[[], Any], ...]) -> float:
    times = []
    for call in calls * REPEATS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def device_time(calls: tuple[Callable[[], Any], ...]) -> float:
    """Replays a CUDA graph of the calls, so that Python's share of a call is left out."""
    cuda = import_cupy().cuda
    cuda.Device().synchronize()
    with cuda.Stream(non_blocking=True) as stream:
        calls[0]()
        stream.begin_capture()
        results = [call() for call in calls]  # alive for as long as the graph writes to them
        graph = stream.end_capture()
        times = []
        for _ in range(2 + REPEATS):
            start = stream.record()
            graph.launch(stream)
            end = stream.record()
            end.synchronize()
            times.append(cuda.get_elapsed_time(start, end))
    return float(1e3 * statistics.median(times[2:]) / len(results))
