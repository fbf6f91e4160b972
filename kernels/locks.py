"""Python's C locks, which native code can take and release on every system, without the GIL."""

from ctypes import PYFUNCTYPE, c_int, c_size_t, c_void_p, pythonapi
from typing import Any

_allocate = PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", pythonapi))
acquire = PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", pythonapi))
release = PYFUNCTYPE(None, c_void_p)(("PyThread_release_lock", pythonapi))
free = PYFUNCTYPE(None, c_void_p)(("PyThread_free_lock", pythonapi))


def taken_lock() -> int:
    lock = _allocate()
    acquire(lock, 1)
    return lock


def address_of(function: Any) -> int:
    return c_size_t.from_buffer(function).value
