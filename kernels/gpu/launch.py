"""Loads cubins and launches them, on the call's stream."""

from __future__ import annotations

import os
from functools import cache
from typing import Any, Protocol

from ..arrays import import_cupy
from ..errors import BackendError
from ..places import Place
from .cubins import OLDEST_ARCH, cubin
from .geometry import OVERLAPPING_ARCH
from .packed import Launch, Packed
from .policy import Card
from .variants import Variant

OVERLAPPING_DRIVER = 12030  # the first whose graphs can capture launches that overlap
STATIC_SHARED, MOST_DYNAMIC_SHARED = 1, 8  # attributes of a function

# Every call asks, and `os.environ.get` raises and catches an error for a name that is unset.
_ENVIRONMENT = vars(os.environ)["_data"]
_COOPERATIVE, _NO = os.environ.encodekey("NBNORM_COOPERATIVE"), os.environ.encodevalue("0")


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
        driver = self._cuda.runtime.driverGetVersion()
        self._overlaps = arch >= OVERLAPPING_ARCH and driver >= OVERLAPPING_DRIVER
        self._functions: dict[Variant, Any] = {}

    @property
    def card(self) -> Card:
        return self._alone if may_cooperate() else self._sharing

    def run(self, launches: list[Launch], place: Place) -> None:
        self._cuda.runtime.setDevice(self._device)  # a new thread has no context until then
        # Loading may fail, so all of it comes before the first launch.
        packed = [
            Packed(self._function(launch.variant).ptr, launch, self._overlaps)
            for launch in launches
        ]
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
    return _ENVIRONMENT.get(_COOPERATIVE) != _NO
