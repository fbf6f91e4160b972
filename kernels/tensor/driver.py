"""The CUDA driver, for the few calls that CuPy does not bind."""

import ctypes
import sys
from functools import cache
from typing import Any

from .array import import_cupy


@cache
def driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def check(status: int) -> None:
    if status:
        raise import_cupy().cuda.driver.CUDADriverError(status)


@cache
def primary_context(device: int) -> int:
    """The context that CuPy and torch use on the device. It is kept for good, as theirs is."""
    context = ctypes.c_void_p()
    check(driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
    return context.value or 0
