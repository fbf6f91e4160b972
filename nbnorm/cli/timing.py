"""Times a case's forward and backward on one back end."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from ..backends import Backend
from ..functional import batch_norm, batch_norm_backward
from ..kernels.tensor.array import import_cupy
from ..testing.cases import Case
from ..testing.transfer import to_device

REPEATS = 5
MOST_ROTATIONS = 32


def microseconds(case: Case, backend: Backend) -> tuple[float, float]:
    """Medians, for the forward and the backward."""
    arrays = [case.x, case.dy, case.weight, case.bias, case.running_mean, case.running_var]
    rotations, measure = 1, _host_time
    if not backend.on_host:
        arrays, measure = [to_device(array) for array in arrays], _device_time
        cache_bytes = import_cupy().cuda.Device().attributes["L2CacheSize"]
        rotations = min(max(4 * cache_bytes // case.x.nbytes, 2), MOST_ROTATIONS)
    x, dy, weight, bias, mean, variance = arrays
    options = {**case.options, "running_mean": mean.copy(), "running_var": variance.copy()}

    def calls_on_fresh_copies() -> tuple[Callable[[], Any], Callable[[], Any]]:
        own_x, own_dy = x.copy("K"), dy.copy("K")
        out, saved = batch_norm(own_x, weight, bias, **options, backend=backend)
        return (
            lambda: batch_norm(own_x, weight, bias, **options, out=out, backend=backend),
            lambda: batch_norm_backward(own_dy, saved, out=out),
        )

    forwards, backwards = zip(*(calls_on_fresh_copies() for _ in range(rotations)), strict=True)
    return measure(forwards), measure(backwards)


def _host_time(calls: tuple[Callable[[], Any], ...]) -> float:
    times = []
    for call in calls * REPEATS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def _device_time(calls: tuple[Callable[[], Any], ...]) -> float:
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
