"""Loads cubins and launches them, on the call's stream."""

from ctypes import byref, c_int, c_void_p
from functools import cache
from typing import Protocol

from ...errors import BackendError, LaunchTooLarge
from ...pipeline.plan import Launcher, Start
from ...tensor.array import import_cupy
from ...tensor.driver import check, driver
from ..block.geometry import PDL_ARCH
from ..codegen.cubins import OLDEST_ARCH, cubin
from ..kernel import Variant
from ..policy import DeviceProps
from .launch import Launch, PackedLaunch

PDL_DRIVER = 12030  # the first whose graphs can capture launches that overlap
GREEN_DRIVER = 12040  # the first with green contexts
STATIC_SHARED, MOST_DYNAMIC_SHARED = 1, 8  # attributes of a function
CAPABILITY = 75, 76  # attributes of a device: major and minor


class GpuLauncher(Launcher, Protocol):
    """A GPU, or the tests' simulator."""

    props: DeviceProps


class Gpu:
    """Load and start launches with its device current."""

    def __init__(self, device: int) -> None:
        self._cuda, self._device = import_cupy().cuda, device
        properties = self._cuda.Device(device).attributes
        arch = arch_of(device)
        if arch < OLDEST_ARCH:
            raise BackendError(f"the cuda back end needs sm_{OLDEST_ARCH} or later, got sm_{arch}")
        self.props = DeviceProps(
            arch=arch,
            multiprocessors=properties["MultiProcessorCount"],
            threads_per_sm=properties["MaxThreadsPerMultiProcessor"],
            blocks_per_sm=properties.get("MaxBlocksPerMultiprocessor", 16),
            registers_per_sm=properties["MaxRegistersPerMultiprocessor"],
            shared_per_block=properties["MaxSharedMemoryPerBlockOptin"],
            l2_bytes=properties["L2CacheSize"],
            cooperative=bool(properties["CooperativeLaunch"]),
        )
        version = self._cuda.runtime.driverGetVersion()
        self._has_pdl = arch >= PDL_ARCH and version >= PDL_DRIVER
        self._has_green_contexts = version >= GREEN_DRIVER
        self._functions: dict[Variant, int] = {}

    def load(self, launch: Launch) -> Start:
        function = self._function(launch.variant)
        start = PackedLaunch(launch, function, self._has_pdl, driver().cuLaunchKernelEx).start
        return _on_whole_gpu(start) if launch.cooperative and self._has_green_contexts else start

    def _function(self, variant: Variant) -> int:
        if variant not in self._functions:
            self._functions[variant] = self._load(variant)
        return self._functions[variant]

    def _load(self, variant: Variant) -> int:
        """As a library's kernel, which unlike a module's function runs in any context."""
        cuda, image = driver(), cubin(variant, self.props.arch)
        library, kernel, static = c_void_p(), c_void_p(), c_int()
        check(cuda.cuLibraryLoadData(byref(library), image, None, None, 0, None, None, 0))
        check(cuda.cuLibraryGetKernel(byref(kernel), library, variant.name.encode()))
        check(cuda.cuKernelGetFunction(byref(c_void_p()), kernel))  # or the launch would load it
        if variant.kernel.dynamic_smem:  # past 48 KiB, shared memory must be asked for
            check(cuda.cuKernelGetAttribute(byref(static), STATIC_SHARED, kernel, self._device))
            room = self.props.shared_per_block - static.value
            check(cuda.cuKernelSetAttribute(MOST_DYNAMIC_SHARED, room, kernel, self._device))
        return kernel.value or 0


def _on_whole_gpu(start: Start) -> Start:
    """In a capture the driver accepts a grid too large for a green context, and replays hang."""
    get_green_context, green = driver().cuStreamGetGreenCtx, c_void_p()
    result = byref(green)

    def checked_start(stream: int, addresses: list[int]) -> None:
        if stream:  # the default stream cannot be captured
            check(get_green_context(c_void_p(stream), result))
            if green:
                raise LaunchTooLarge
        start(stream, addresses)

    return checked_start


def arch_of(device: int) -> int:
    """CuPy's `compute_capability` would replace the thread's context, or fail on a full GPU."""
    major, minor = (import_cupy().cuda.runtime.deviceGetAttribute(a, device) for a in CAPABILITY)
    return 10 * major + minor


@cache
def gpu(device: int) -> Gpu:
    return Gpu(device)
