"""Loads cubins and launches them, on the call's stream."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextvars import ContextVar
from ctypes import byref, c_int, c_void_p
from functools import cache, wraps
from typing import ParamSpec, Protocol, TypeVar

from ..arrays import import_cupy
from ..errors import BackendError
from ..places import Place
from .cubins import OLDEST_ARCH, cubin
from .driver import check, driver
from .geometry import OVERLAPPING_ARCH
from .packed import Launch, LaunchTooLarge, Packed
from .policy import Card
from .variants import Variant

OVERLAPPING_DRIVER = 12030  # the first whose graphs can capture launches that overlap
STATIC_SHARED, MOST_DYNAMIC_SHARED = 1, 8  # attributes of a function

# Every call asks, and `os.environ.get` raises and catches an error for a name that is unset.
_ENVIRONMENT = vars(os.environ)["_data"]
_COOPERATIVE, _NO = os.environ.encodekey("NBNORM_COOPERATIVE"), os.environ.encodevalue("0")
_REFUSED = ContextVar("refused", default=False)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Launcher(Protocol):
    """A GPU, or the tests' simulator."""

    @property
    def card(self) -> Card: ...

    def run(self, launches: list[Launch], place: Place) -> None: ...


class Gpu:
    """Call its methods with its device current."""

    def __init__(self, device: int) -> None:
        self._cuda, self._device = import_cupy().cuda, device
        properties = self._cuda.Device(device).attributes
        arch = 10 * properties["ComputeCapabilityMajor"] + properties["ComputeCapabilityMinor"]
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
        version = self._cuda.runtime.driverGetVersion()
        self._overlaps = arch >= OVERLAPPING_ARCH and version >= OVERLAPPING_DRIVER
        self._functions: dict[Variant, int] = {}

    @property
    def card(self) -> Card:
        return self._alone if may_cooperate() else self._sharing

    def run(self, launches: list[Launch], place: Place) -> None:
        # Loading may fail, so all of it comes before the first launch.
        packed = [
            Packed(self._function(launch.variant), launch, self._overlaps) for launch in launches
        ]
        for launch in packed:
            launch.start(place.stream.ptr)
        place.launched += packed

    def _function(self, variant: Variant) -> int:
        if variant not in self._functions:
            self._functions[variant] = self._load(variant)
        return self._functions[variant]

    def _load(self, variant: Variant) -> int:
        """As a library's kernel, which unlike a module's function runs in any context."""
        cuda, image = driver(), cubin(variant, self._alone.arch)
        library, kernel, static = c_void_p(), c_void_p(), c_int()
        check(cuda.cuLibraryLoadData(byref(library), image, None, None, 0, None, None, 0))
        check(cuda.cuLibraryGetKernel(byref(kernel), library, variant.name.encode()))
        check(cuda.cuKernelGetFunction(byref(c_void_p()), kernel))  # or the launch would load it
        if variant.kernel.startswith("slabs"):  # past 48 KiB, shared memory must be asked for
            check(cuda.cuKernelGetAttribute(byref(static), STATIC_SHARED, kernel, self._device))
            room = self._alone.shared_per_block - static.value
            check(cuda.cuKernelSetAttribute(MOST_DYNAMIC_SHARED, room, kernel, self._device))
        return kernel.value or 0


@cache
def gpu(device: int) -> Gpu:
    return Gpu(device)


def may_cooperate() -> bool:
    return _ENVIRONMENT.get(_COOPERATIVE) != _NO and not _REFUSED.get()


def or_without_cooperation(call: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Repeat the call on the general path if its stream has only part of the GPU.

    That is so in a green context and under MPS, and only the launch finds it out.
    """

    @wraps(call)
    def attempt(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return call(*arguments, **keywords)
        except LaunchTooLarge:
            token = _REFUSED.set(True)
        try:
            return call(*arguments, **keywords)
        finally:
            _REFUSED.reset(token)

    return attempt
