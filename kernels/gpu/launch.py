"""Loads cubins and launches them, through CuPy."""

from __future__ import annotations

import os
from functools import cache
from typing import Any, NamedTuple, Protocol

from ..arrays import import_cupy
from ..errors import BackendError
from ..places import Place
from .cubins import OLDEST_ARCH, cubin
from .plan import Card
from .variants import Variant

COOPERATIVE_LAUNCH_TOO_LARGE = 720


class Launch(NamedTuple):
    variant: Variant
    grid: tuple[int, int]
    block: tuple[int, int]
    arguments: tuple[Any, ...]
    mailbox: tuple[int, int] | None = None  # address and bytes: its blocks wait for one another


class Launcher(Protocol):
    """A GPU, or the tests' simulator."""

    @property
    def card(self) -> Card: ...

    def run(self, launches: list[Launch], place: Place) -> None: ...


class Gpu:
    """Call its methods with its device current."""

    def __init__(self, device: int) -> None:
        self._cuda = import_cupy().cuda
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
            cooperative=bool(properties["CooperativeLaunch"]),
        )
        self._sharing = self._alone._replace(cooperative=False)
        self._functions: dict[Variant, Any] = {}

    @property
    def card(self) -> Card:
        return self._sharing if os.environ.get("NBNORM_COOPERATIVE") == "0" else self._alone

    def run(self, launches: list[Launch], place: Place) -> None:
        functions = [self._function(launch.variant) for launch in launches]  # may fail: do it first
        for function, (_, grid, block, arguments, mailbox) in zip(functions, launches, strict=True):
            scalars = tuple(_flatten(arguments, []))
            if mailbox is None:
                function(grid, block, scalars, 0, place.stream)
                continue
            self._cuda.runtime.memsetAsync(mailbox[0], 0xFF, mailbox[1], place.stream.ptr)
            try:
                function(grid, block, scalars, 0, place.stream, True)
            except self._cuda.driver.CUDADriverError as error:
                if error.status != COOPERATIVE_LAUNCH_TOO_LARGE:
                    raise
                raise BackendError(
                    "this process may use only part of the GPU, too little for a cooperative "
                    "launch; set NBNORM_COOPERATIVE=0"
                ) from error

    def _function(self, variant: Variant) -> Any:
        function = self._functions.get(variant)
        if function is None:
            module = self._cuda.function.Module()
            module.load(cubin(variant, self._alone.arch))
            function = self._functions.setdefault(variant, module.get_function(variant.name))
        return function


@cache
def gpu(device: int) -> Gpu:
    return Gpu(device)


def _flatten(record: tuple[Any, ...], scalars: list[Any]) -> list[Any]:
    """Numba passes a kernel each field of a tuple as a parameter of its own."""
    for field in record:
        if isinstance(field, tuple):
            _flatten(field, scalars)
        else:
            scalars.append(field)
    return scalars
