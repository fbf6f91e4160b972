"""Copies between host and GPU that keep an array's strides and alignment."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..kernels.arrays import as_array, import_cupy, numpy_view
from ..kernels.dtypes import BYTE
from ..kernels.forms import contiguous_form


def to_device(host: Any) -> Any:
    cupy, array = import_cupy(), as_array(host, "host")
    if host.size == 0:
        return cupy.empty(host.shape, host.dtype)
    low, high = array.form.span
    # NumPy promises 16 bytes of alignment, so only an address's last four bits carry meaning.
    lead = (array.address + low) % 16
    memory = cupy.empty(lead + high - low, np.uint8)
    memory[lead:].set(numpy_view(array.seen_as(contiguous_form((high - low,), BYTE), low)))
    return cupy.ndarray(host.shape, host.dtype, memory.data + (lead - low), host.strides)


def to_host(array: Any) -> Any:
    """A NumPy array is returned as it is."""
    if isinstance(array, np.ndarray):
        return array
    if array.size == 0:
        return np.empty(array.shape, array.dtype)
    low, high = as_array(array, "array").form.span
    span = import_cupy().ndarray((high - low,), np.uint8, array.data + low)
    return np.ndarray(array.shape, array.dtype, span.get(), -low, array.strides)


def channels_last(x: Any) -> Any:
    """The same values and shape, with axis 1 innermost in memory."""
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


LAYOUTS: dict[str, Callable[[Any], Any]] = {"nchw": np.ascontiguousarray, "nhwc": channels_last}
