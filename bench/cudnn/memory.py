"""Watches for device memory that calls do not give back."""

from __future__ import annotations

import cupy

from nbnorm import cudnn

CALLS = 1000


def memory_in_use() -> dict[str, tuple[int, int]]:
    """Before and after many calls of every function, on CuPy arrays."""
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

    (pool, device), (pool_after, device_after) = after(10), after(CALLS)
    return {"CuPy's pool": (pool, pool_after), "The whole device": (device, device_after)}
