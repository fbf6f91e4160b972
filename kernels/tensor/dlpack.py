"""Reads the flags of a DLPack export, which CuPy's import ignores."""

from ctypes import PYFUNCTYPE, c_char_p, c_int, c_uint64, c_void_p, py_object, pythonapi
from typing import Any

READ_ONLY, IS_COPIED = 1, 2
VERSIONED = b"dltensor_versioned"  # the older kind of capsule has no flags
FLAGS_OFFSET = 24  # in DLManagedTensorVersioned

_is_valid = PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_IsValid", pythonapi))
_pointer = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", pythonapi))


class Export:
    """Give it to `from_dlpack` in place of the exporter, then read `writable`."""

    def __init__(self, exporter: Any) -> None:
        self._exporter, self.writable = exporter, True

    def __dlpack_device__(self) -> Any:
        return self._exporter.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._exporter.__dlpack__(**options)
        if _is_valid(capsule, VERSIONED):
            flags = c_uint64.from_address(_pointer(capsule, VERSIONED) + FLAGS_OFFSET).value
            self.writable = not flags & (READ_ONLY | IS_COPIED)  # a write to a copy would be lost
        return capsule
