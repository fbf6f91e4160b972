"""Loads cubins and launches them, through CuPy's binding of the driver."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

from ..arrays import import_cupy
from ..errors import BackendError
from ..places import Place
from .cubins import OLDEST_ARCH, cubin
from .plan import Card
from .variants import Variant

COOPERATIVE_LAUNCH_TOO_LARGE = 720
STATIC_SHARED, MOST_DYNAMIC_SHARED = 1, 8  # attributes of a function


class Launch(NamedTuple):
    variant: Variant
    grid: tuple[int, int]
    block: tuple[int, int]
    arguments: tuple[Any, ...]
    shared_bytes: int = 0
    mailbox: tuple[int, int] | None = None  # address and bytes: its blocks wait for one another


class Launcher(Protocol):
    """A GPU, or the tests' simulator."""

    @property
    def card(self) -> Card: ...

    def run(self, launches: list[Launch], place: Place) -> None: ...


class Packed:
    """A launch as the driver takes it. It can be made again, on other arrays, by one thread."""

    def __init__(self, cuda: Any, function: int, launch: Launch) -> None:
        # Numba makes each field of a tuple a parameter. The mailbox rides along, after the last.
        scalars = [*_flatten(launch.arguments, []), *(launch.mailbox or (0, 0))]
        layout = "".join(["d" if type(scalar) is float else "q" for scalar in scalars])
        self._values = (ctypes.c_int64 * len(scalars)).from_buffer_copy(
            struct.pack(layout, *scalars)
        )
        first = ctypes.addressof(self._values)
        self._pointers = struct.pack(f"{len(scalars)}Q", *range(first, first + 8 * len(scalars), 8))
        self._parameters = ctypes.cast(ctypes.c_char_p(self._pointers), ctypes.c_void_p).value
        self._cuda, self._layout = cuda, layout
        self._head = function, *launch.grid, 1, *launch.block, 1, launch.shared_bytes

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
        values, driver = self._values, self._cuda.driver
        for slot, index in found:
            values[slot] = addresses[index]
        if not values[-1]:
            driver.launchKernel(*self._head, stream, self._parameters, 0)
            return
        self._cuda.runtime.memsetAsync(values[-2], 0xFF, values[-1], stream)
        try:
            driver.launchCooperativeKernel(*self._head, stream, self._parameters)
        except driver.CUDADriverError as error:
            if error.status != COOPERATIVE_LAUNCH_TOO_LARGE:
                raise
            raise BackendError(
                "this process may use only part of the GPU, too little for a cooperative launch; "
                "set NBNORM_COOPERATIVE=0"
            ) from error


class Gpu:
    """Call its methods with its device current."""

    def __init__(self, device: int) -> None:
        self._cuda, self._device = import_cupy().cuda, device
        properties = self._cuda.Device(device).attributes
        arch = int(self._cuda.Device(device).compute_capability)
        if arch < OLDEST_ARCH:
            raise BackendError(f"the cuda back end needs sm_{OLDEST_ARCH} or later, got sm_{arch}")
        self._alone = Card(
            arch=arch,
            multiprocessors=properties["MultiProcessorCount"],
            threads_per_sm=properties["MaxThreadsPerMultiProcessor"],
            blocks_per_sm=properties.get("MaxBlocksPerMultiprocessor", 16),
            registers_per_sm=properties["MaxRegistersPerMultiprocessor"],
            shared_per_block=properties["MaxSharedMemoryPerBlockOptin"],
            l2_bytes=properties["L2CacheSize"],
            cooperative=bool(properties["CooperativeLaunch"]),
        )
        self._sharing = self._alone._replace(cooperative=False)
        self._functions: dict[Variant, Any] = {}

    @property
    def card(self) -> Card:
        return self._alone if may_cooperate() else self._sharing

    def run(self, launches: list[Launch], place: Place) -> None:
        self._cuda.runtime.setDevice(self._device)  # a new thread has no context until then
        # Loading may fail, so all of it comes before the first launch.
        packed = [Packed(self._cuda, self._function(each.variant).ptr, each) for each in launches]
        for launch in packed:
            launch.start(place.stream.ptr)
        place.launched += packed

    def _function(self, variant: Variant) -> Any:
        function = self._functions.get(variant)
        if function is None:
            module, driver = self._cuda.function.Module(), self._cuda.driver
            module.load(cubin(variant, self._alone.arch))
            function = module.get_function(variant.name)
            if variant.kernel.startswith("slabs"):  # past 48 KiB, shared memory must be asked for
                static = driver.funcGetAttribute(STATIC_SHARED, function.ptr)
                room = self._alone.shared_per_block - static
                driver.funcSetAttribute(function.ptr, MOST_DYNAMIC_SHARED, room)
            function = self._functions.setdefault(variant, function)
        return function


@cache
def gpu(device: int) -> Gpu:
    return Gpu(device)


def may_cooperate() -> bool:
    return os.environ.get("NBNORM_COOPERATIVE") != "0"


def _flatten(record: tuple[Any, ...], scalars: list[Any]) -> list[Any]:
    for field in record:
        if isinstance(field, tuple):
            _flatten(field, scalars)
        else:
            scalars.append(field)
    return scalars
