"""A NumPy, CuPy, torch or other CUDA array as an address, a layout and a device."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..dtypes import FLOAT_NAMES, KNOWN
from ..errors import BackendError
from ..jit.fork_lock import uninterrupted
from . import dlpack
from .layout import TensorLayout, tensor_layout

HOST = -1
DLPACK_CUDA = (2, 13)  # device memory, managed memory
CUDA_INTERFACE = "__cuda_array_interface__"
IMMUTABLE = ("jax", "jaxlib", "tensorflow")  # their DLPack exports do not say so

INSTALL_CUPY = "install nbnorm-cuda's extra for your driver's CUDA version: [cu12] or [cu13]"


@dataclass(slots=True)
class Array:
    native: Any  # the object that keeps the memory alive
    library: str
    address: Any  # an int, or in a launch plan a Pointer
    layout: TensorLayout
    device: int  # a CUDA ordinal, or HOST
    writable: bool = True
    storage: Any = None  # a torch tensor's, which the tensor may let go of
    offset: int = 0  # of `address` in the storage
    foreign: bool = False  # imported through DLPack or the CUDA array interface
    stream: Any = None  # the one that a foreign array is ready on

    def seen_as(self, layout: TensorLayout, offset: int = 0) -> Array:
        """The same memory in another layout, from `offset` bytes on."""
        return Array(
            *(self.native, self.library, self.address + offset, layout, self.device, self.writable),
            *(self.storage, self.offset + offset, self.foreign, self.stream),
        )

    def aligned_to(self, nbytes: int) -> bool:
        return self.address % nbytes == 0

    def starts_at(self, other: Array) -> bool:
        return self.address == other.address

    def overlaps(self, other: Array) -> bool:
        if self.device != other.device or not (self.layout.size and other.layout.size):
            return False
        (low, high), (other_low, other_high) = self.layout.span, other.layout.span
        gap = other.address - self.address
        if gap == 0 or not low - other_high < gap < high - other_low:
            return gap == 0
        try:  # spans can interleave and share nothing, as two columns of one table do
            return bool(np.shares_memory(numpy_view(self), numpy_view(other), max_work=100_000))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def locate(self, name: str) -> None:
        """Update the address of an array that was kept: torch can move or free a storage."""
        if self.storage is not None:
            self.address = self.storage.data_ptr() + self.offset
            _require_memory(self, name)


def import_cupy() -> Any:
    return _import_cupy() if "cupy" in sys.modules else uninterrupted(_import_cupy)


def _import_cupy() -> Any:
    try:
        import cupy
    except Exception as error:  # packages that do not match fail in many ways
        raise BackendError(f"CuPy cannot be imported ({error}); {INSTALL_CUPY}") from error
    return cupy


def as_array(value: Any, name: str) -> Array:
    """Describe the argument called `name`, without copying it."""
    kind: type = type(value)
    try:
        array = _describer(kind)(value)
    except _Unusable as reason:
        raise TypeError(f"{name} must be {reason}") from None
    if array.storage is not None:
        _require_memory(array, name)
    return array


def _require_memory(array: Array, name: str) -> None:
    needed = array.offset + array.layout.span[1]
    held = array.storage.nbytes() if array.address != array.offset else 0  # null, if it is fake
    if held < needed and array.layout.size:
        raise ValueError(
            f"{name} must have {needed} bytes of storage, got {held}; was it freed or offloaded?"
        )


def numpy_view(array: Array) -> np.ndarray[Any, Any]:
    """The array's address and layout as NumPy's. For device memory: only to compare addresses."""
    layout = array.layout
    interface = {
        "version": 3,
        "data": (array.address, False),
        "shape": layout.shape,
        "strides": layout.strides,
        "typestr": f"|V{layout.dtype.itemsize}",
    }
    exporter = SimpleNamespace(__array_interface__=interface, owner=array.native)
    return np.asarray(exporter).view(layout.dtype.numpy)


class _Unusable(Exception):
    """What an argument must be, and what it is."""


@lru_cache(maxsize=64)
def _describer(kind: type) -> Callable[[Any], Array]:
    # Whoever holds a CuPy or torch array has imported that library already.
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    if issubclass(kind, Array):
        return lambda array: array
    if issubclass(kind, np.ndarray):
        return _describe_numpy
    if cupy is not None and issubclass(kind, cupy.ndarray):
        return _describe_cupy
    if torch is not None and issubclass(kind, torch.Tensor):
        return _describe_torch
    if kind.__name__ == "FakeCUDAArray":  # Numba's simulator keeps it on the host
        return lambda array: _describe_numpy(np.asarray(array))
    return _describe_foreign


@lru_cache(maxsize=4096)
def _tensor_layout(
    shape: tuple[int, ...], strides: tuple[int, ...], native_dtype: Any
) -> TensorLayout:
    name = str(native_dtype)
    dtype = KNOWN.get(name.removeprefix("torch."))
    if dtype is None:
        raise _Unusable(f"{FLOAT_NAMES} (a counter: int64) in native byte order, got {name}")
    if name.startswith("torch."):
        strides = tuple(stride * dtype.itemsize for stride in strides)
    return tensor_layout(tuple(shape), strides, dtype)


def _describe_numpy(value: Any) -> Array:
    if hasattr(value, "mask"):
        raise _Unusable("a plain array, got a masked one, whose mask would be ignored")
    layout = _tensor_layout(value.shape, value.strides, value.dtype)
    return Array(value, "numpy", value.ctypes.data, layout, HOST, value.flags.writeable)


def _describe_cupy(value: Any) -> Array:
    layout, data = _tensor_layout(value.shape, value.strides, value.dtype), value.data
    return Array(value, "cupy", data.ptr, layout, data.device_id)


def _describe_torch(value: Any) -> Array:
    if not (value.is_cuda or value.is_cpu):
        raise _Unusable(f"on the CPU or a CUDA device, got a tensor on {value.device}")
    if value.layout is not sys.modules["torch"].strided or value.is_neg() or value.is_nested:
        raise _Unusable("a plain strided tensor, got a sparse, nested or lazily negated one")
    layout = _tensor_layout(value.shape, value.stride(), value.dtype)
    # Autograd would not notice the write, and would go on to wrong gradients.
    writable = not (value.requires_grad and sys.modules["torch"].is_grad_enabled())
    try:
        address, storage = value.data_ptr(), value.untyped_storage()
    except RuntimeError:
        raise _Unusable("a tensor with memory of its own, got one being traced or mapped") from None
    offset = value.storage_offset() * layout.dtype.itemsize
    return Array(value, "torch", address, layout, value.get_device(), writable, storage, offset)


def _describe_foreign(value: Any) -> Array:
    immutable = type(value).__module__.partition(".")[0] in IMMUTABLE
    has_dlpack = hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in DLPACK_CUDA
    interface = None if immutable and has_dlpack else getattr(value, CUDA_INTERFACE, None)
    if has_dlpack:
        cupy, export = import_cupy(), dlpack.Export(value)
        array = _describe_cupy(cupy.from_dlpack(export))
        array.writable, array.stream = export.writable, cupy.cuda.get_current_stream(array.device)
    elif interface is not None:
        # Told of the exporter's stream, CuPy would block the host on it.
        unordered = {**interface, "stream": None}
        exporter = SimpleNamespace(__cuda_array_interface__=unordered, owner=value)
        array = _describe_cupy(import_cupy().asarray(exporter))
    else:
        got = "a NumPy scalar" if isinstance(value, np.generic) else type(value).__name__
        raise _Unusable(f"a NumPy, CuPy, torch or other CUDA array, got {got}")
    if interface is not None:
        array.writable &= not interface["data"][1]
        if interface.get("stream") is not None:
            array.stream = cupy_stream(interface["stream"])
    array.writable &= not immutable
    array.foreign = True
    return array


def cupy_stream(handle: int) -> Any:
    """Another library's stream as CuPy's."""
    exporter = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    return import_cupy().cuda.Stream.from_external(exporter)
