"""A launch, and its packed form for the driver's cuLaunchKernelEx.

CuPy has no binding for that call, which programmatic dependent launch needs.
"""

import ctypes
import struct
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ...errors import LaunchTooLarge
from ...pipeline.plan import Pointer
from ...tensor.driver import check
from ..kernel import Variant

COOPERATIVE, PROGRAMMATIC_SERIALIZATION = 2, 6  # CUlaunchAttributeID
COOPERATIVE_LAUNCH_TOO_LARGE = 720
ATTRIBUTE = struct.Struct("i4xi60x")  # CUlaunchAttribute, with an int for its value
CONFIG = struct.Struct("7I4xQQI4x")  # CUlaunchConfig: grid, block, shared bytes, stream, attributes
STREAM_WORD = 4


class Launch(NamedTuple):
    variant: Variant
    grid: tuple[int, int]
    block: tuple[int, int]
    arguments: tuple[Any, ...]
    shared_bytes: int = 0
    cooperative: bool = False  # its blocks wait for one another


class PackedLaunch:
    """Only the addresses and the stream are left to fill in, by one thread at a time.

    Args:
        early: it may start before the launch ahead of it ends: programmatic dependent launch.
        submit: the driver's cuLaunchKernelEx, or the simulator's.
    """

    def __init__(
        self, launch: Launch, function: int, early: bool, submit: Callable[..., int]
    ) -> None:
        scalars = _flatten(launch.arguments, [])
        pointers = {word: each for word, each in enumerate(scalars) if type(each) is Pointer}
        scalars = [0 if type(scalar) is Pointer else scalar for scalar in scalars]
        codes = "".join(["d" if type(scalar) is float else "q" for scalar in scalars])
        self._values = _words(struct.pack(codes, *scalars))
        places = [ctypes.addressof(self._values) + 8 * word for word in range(len(scalars))]
        # The driver reads a pointer with no offset straight from a copy of the call's addresses.
        self._slots = max([pointer.slot + 1 for pointer in pointers.values()], default=0)
        table = _words(bytes(8 * self._slots))
        self._fill_table = partial(struct.Struct(f"{self._slots}n").pack_into, table, 0)
        self._offset_pointers = []
        for word, pointer in pointers.items():
            if pointer.offset:
                self._offset_pointers.append((word, pointer.slot, pointer.offset))
            else:
                places[word] = ctypes.addressof(table) + 8 * pointer.slot
        parameters = _words(struct.pack(f"{len(places)}Q", *places))
        flags = [COOPERATIVE] * launch.cooperative + [PROGRAMMATIC_SERIALIZATION] * early
        self._attributes = _words(b"".join([ATTRIBUTE.pack(flag, 1) for flag in flags]))
        sizes = *launch.grid, 1, *launch.block, 1, launch.shared_bytes
        self._config = _words(
            CONFIG.pack(*sizes, 0, ctypes.addressof(self._attributes), len(flags))
        )
        # ctypes converts an array or a c_void_p on each call, but not these.
        handle = ctypes.c_void_p.from_param(function)
        self._call = ctypes.byref(self._config), handle, ctypes.byref(parameters), None
        self._submit, self._stream = submit, 0

    def start(self, stream: int, addresses: list[int]) -> None:
        if stream != self._stream:
            self._config[STREAM_WORD] = self._stream = stream
        self._fill_table(*addresses[: self._slots])
        for word, slot, offset in self._offset_pointers:
            self._values[word] = addresses[slot] + offset
        if status := self._submit(*self._call):
            if status == COOPERATIVE_LAUNCH_TOO_LARGE:
                raise LaunchTooLarge
            check(status)


def _words(packed: bytes) -> Any:
    return (ctypes.c_int64 * (len(packed) // 8)).from_buffer_copy(packed)


def _flatten(record: tuple[Any, ...], scalars: list[Any]) -> list[Any]:
    """Numba makes each field of a tuple a parameter of its own."""
    for field in record:
        if isinstance(field, tuple):
            _flatten(field, scalars)
        else:
            scalars.append(field)
    return scalars
