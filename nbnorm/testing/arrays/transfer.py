"""Copies between host and GPU that keep an array's strides and alignment."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...kernels.dtypes import BYTE
from ...kernels.tensor.array import as_array, import_cupy, numpy_view
from ...kernels.tensor.layout import row_major


def to_device(host: Any) -> Any:
    cupy, array = import_cupy(), as_array(host, "host")
    if host.size == 0:
        return cupy.empty(host.shape, host.dtype)
    low, high = array.layout.span
    # NumPy promises 16 bytes of alignment, so only an address's last four bits carry meaning.
    lead = (array.address + low) % 16
    memory = cupy.empty(lead + high - low, np.uint8)
    memory[lead:].set(numpy_view(array.seen_as(row_major((high - low,), BYTE), low)))
    return cupy.ndarray(host.shape, host.dtype, memory.data + (lead - low), host.strides)


def to_host(array: Any) -> Any:
    """A NumPy array is returned as it is."""
    if isinstance(array, np.ndarray):
        return array
    if array.size == 0:
        return np.empty(array.shape, array.dtype)
    low, high = as_array(array, "array").layout.span
    span = import_cupy().ndarray((high - low,), np.uint8, array.data + low)
    return np.ndarray(array.shape, array.dtype, span.get(), -low, array.strides)


def aligned_bytes(count: int, lead: int = 0) -> Any:
    """Uninitialized host memory that starts `lead` bytes past a 16-byte boundary."""
    buffer = np.empty(count + 16, np.uint8)
    return buffer[(lead - buffer.ctypes.data) % 16 :][:count]


def view_like(model: Any, memory: Any, offset: int) -> Any:
    """Host or device bytes in the layout of `model`, with its first element at `offset`."""
    if isinstance(memory, np.ndarray):
        return np.ndarray(model.shape, model.dtype, memory, offset, model.strides)
    return import_cupy().ndarray(model.shape, model.dtype, memory.data + offset, model.strides)


def stored_like(model: Any, values: Any, skew: int = 0) -> Any:
    """`values`, with the dtype and strides of `model`, and its alignment plus `skew` bytes."""
    low, high = as_array(model, "model").layout.span
    stored = view_like(model, aligned_bytes(high - low, model.ctypes.data + low + skew), -low)
    stored[...] = values
    return stored


def context_is_lost() -> bool:
    """After a fault in a kernel, every CUDA call of the process fails."""
    try:
        import_cupy().cuda.runtime.deviceSynchronize()
    except RuntimeError:
        return True
    return False


def channels_last(x: Any) -> Any:
    """The same values and shape, with axis 1 innermost in memory."""
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


LAYOUTS: dict[str, Callable[[Any], Any]] = {"nchw": np.ascontiguousarray, "nhwc": channels_last}
