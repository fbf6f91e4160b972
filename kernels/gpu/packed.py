"""A launch, and the same as the driver's cuLaunchKernelEx takes it.

CuPy has no binding for that call, the only one by which a launch can overlap the one before it.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from .driver import check, driver
from .variants import Variant

COOPERATIVE, MAY_START_EARLY = 2, 6  # CUlaunchAttributeID
COOPERATIVE_LAUNCH_TOO_LARGE = 720
ATTRIBUTE = struct.Struct("i4xi60x")  # CUlaunchAttribute, with an int for its value
CONFIG = struct.Struct("7I4xQQI4x")  # CUlaunchConfig: grid, block, shared bytes, stream, attributes
STREAM_WORD = 4


class LaunchTooLarge(RuntimeError):
    """The stream has too few multiprocessors for a cooperative launch. Nothing was written."""


class Launch(NamedTuple):
    variant: Variant
    grid: tuple[int, int]
    block: tuple[int, int]
    arguments: tuple[Any, ...]
    shared_bytes: int = 0
    cooperative: bool = False  # its blocks wait for one another


class Packed:
    """It can be started again, on other arrays, by the thread that made it."""

    def __init__(self, function: int, launch: Launch, early: bool) -> None:
        scalars = _flatten(launch.arguments, [])
        self._layout = "".join(["d" if type(scalar) is float else "q" for scalar in scalars])
        self._values = _words(struct.pack(self._layout, *scalars))
        first, count = ctypes.addressof(self._values), len(scalars)
        pointers = _words(struct.pack(f"{count}Q", *range(first, first + 8 * count, 8)))
        flags = [COOPERATIVE] * launch.cooperative + [MAY_START_EARLY] * early
        self._attributes = _words(b"".join([ATTRIBUTE.pack(flag, 1) for flag in flags]))
        sizes = *launch.grid, 1, *launch.block, 1, launch.shared_bytes
        self._config = _words(
            CONFIG.pack(*sizes, 0, ctypes.addressof(self._attributes), len(flags))
        )
        self._call = self._config, ctypes.c_void_p(function), pointers, None
        self._launch = driver().cuLaunchKernelEx

    def find(self, addresses: Sequence[int]) -> list[tuple[int, int]]:
        """Which of its parameters are which of these addresses."""
        values = zip(self._values, self._layout, strict=True)
        return [
            (slot, addresses.index(value))
            for slot, (value, kind) in enumerate(values)
            if kind == "q" and value and value in addresses
        ]

    def start(
        self, stream: int, found: Sequence[tuple[int, int]] = (), addresses: Sequence[int] = ()
    ) -> None:
        """With new `addresses` in the places that `find` found."""
        values, self._config[STREAM_WORD] = self._values, stream
        for slot, index in found:
            values[slot] = addresses[index]
        if status := self._launch(*self._call):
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
