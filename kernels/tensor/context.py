"""Where one call works: the device, stream and allocator of the library that owns x."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import numpy as np

from ..dtypes import BYTE
from . import borrowed
from .array import HOST, Array, cupy_stream, import_cupy, numpy_view
from .capture import hold_for_graph
from .driver import primary_context
from .huge_pages import advise_huge_pages
from .layout import TensorLayout, row_major


class ExecutionContext(ABC):
    """A context manager: inside it the device is current, and temporaries are alive.

    Args:
        uses: every argument that the call reads or writes.
        writes: by name, those that torch would count as changed in place. Its own batch norm does
            not count the running statistics.
    """

    library: str

    stream: Any = None  # a CuPy stream, on a device

    def __init__(
        self,
        device: int,
        uses: Iterable[Array | None] = (),
        writes: Mapping[str, Array | None] | None = None,
    ) -> None:
        self.device = device
        self.temporaries: list[Array] = []
        self._borrowed, library = [], self.library
        for array in uses:
            if array and (array.foreign or array.library != library) and array.device != HOST:
                self._borrowed.append(array)
        self._changed = _changed_tensors(writes) if writes else []

    def __enter__(self) -> ExecutionContext:
        if self.device != HOST:
            self._cuda = cuda = _cuda()
            self._outer = device, outer = cuda.runtime.getDevice(), cuda.driver.ctxGetCurrent()
            if device != self.device or not outer:  # a new thread has none
                cuda.driver.ctxSetCurrent(primary_context(self.device))
            self.stream = self._current_stream()
            borrowed.drop_finished(self.stream)
            if self._borrowed:
                borrowed.acquire(self._borrowed, self.stream)
        return self

    def __exit__(self, *error: object) -> None:
        # Our own errors come before any write, but Ctrl-C may come after one.
        if self._changed and not isinstance(error[1], Exception):
            sys.modules["torch"].autograd.graph.increment_version(self._changed)
        if self.device == HOST:
            self.temporaries.clear()
            return
        try:  # after an error too: copies may be queued, and the caller may go on with a capture
            if self._borrowed or self.stream.ptr not in borrowed.LEGACY_STREAMS:
                self._keep_for_queued_work()
        except RuntimeError:
            if error[0] is None:  # otherwise that error has ended the capture, and says why
                raise
        finally:
            self.temporaries.clear()  # the allocators reuse memory in stream order
            device, outer = self._outer
            # On one device too: CuPy goes back to the primary context in places. `setDevice` would
            # create a context on a device that the thread only has by default.
            if outer or device != self.device:
                self._cuda.driver.ctxSetCurrent(outer)

    def _keep_for_queued_work(self) -> None:
        """Only borrowed arrays and captured streams need it."""
        if self._borrowed:
            borrowed.release(self._borrowed, self.stream)

    @abstractmethod
    def empty(self, layout: TensorLayout) -> Array:
        """A new array of a dense layout."""

    @abstractmethod
    def native_view(self, array: Array) -> Any:
        """Part of an array made by `empty` or `temporary`, as an array of this library."""

    def _current_stream(self) -> Any:
        return self._cuda.get_current_stream()

    def temporary(self, layout: TensorLayout) -> Array:
        """Like `empty`, but the memory need not be an array of this library."""
        self.temporaries.append(array := self.empty(layout))
        return array

    def scratch(self, nbytes: int) -> int:
        """The address of uninitialised memory, 16-byte aligned, for this call alone."""
        return self.temporary(row_major((nbytes,), BYTE)).address

    def capturing(self) -> bool:
        return self.stream is not None and borrowed.is_capturing(self.stream)

    def wrap(self, array: Array) -> Any:
        """Any array of this device as NumPy's or CuPy's. Compute on it inside `computing`."""
        if self.device == HOST:
            return numpy_view(array)
        cupy, layout = import_cupy(), array.layout
        low, high = layout.span
        memory = cupy.cuda.UnownedMemory(array.address + low, high - low, array.native, self.device)
        pointer = cupy.cuda.MemoryPointer(memory, -low)
        return cupy.ndarray(layout.shape, layout.dtype.numpy, pointer, layout.strides)

    @contextmanager
    def computing(self) -> Iterator[Any]:
        """Yields NumPy or CuPy, set to work on the call's stream."""
        if self.device == HOST:
            yield np
        else:
            with self.stream:
                yield import_cupy()

    def fill(self, array: Array, value: float) -> None:
        with self.computing():
            self.wrap(array)[...] = value

    def copy(self, target: Array, source: Array) -> None:
        with self.computing() as xp:
            into, values = self.wrap(target), self.wrap(source)
            if into.dtype == values.dtype:  # CuPy compiles a copy of 16-bit floats slowly
                into, values = (each.view(f"u{each.itemsize}") for each in (into, values))
            xp.copyto(into, values, casting="unsafe")


class NumPyContext(ExecutionContext):
    library = "numpy"

    def empty(self, layout: TensorLayout) -> Array:
        native = np.empty(layout.shape, layout.dtype.numpy)
        if not layout.contiguous:
            native = np.ndarray(
                layout.shape, native.dtype, native.view(np.uint8), 0, layout.strides
            )
        return Array(native, "numpy", native.ctypes.data, layout, HOST)

    def native_view(self, array: Array) -> Any:
        return self.wrap(array)


class CuPyContext(ExecutionContext):
    library = "cupy"

    def empty(self, layout: TensorLayout) -> Array:
        cupy = sys.modules["cupy"]
        if layout.contiguous:
            native = cupy.ndarray(layout.shape, layout.dtype.numpy)
        else:
            memory = cupy.cuda.alloc(layout.span[1])
            native = cupy.ndarray(layout.shape, layout.dtype.numpy, memory, layout.strides)
        return Array(native, "cupy", native.data.ptr, layout, self.device)

    def native_view(self, array: Array) -> Any:
        return self.wrap(array)

    def temporary(self, layout: TensorLayout) -> Array:
        memory = _cuda().alloc(layout.span[1])
        self.temporaries.append(array := Array(memory, "cupy", memory.ptr, layout, self.device))
        return array

    def _keep_for_queued_work(self) -> None:
        if self.temporaries and borrowed.is_capturing(self.stream):
            hold_for_graph(self.stream.ptr, self.temporaries.copy())
        if self._borrowed:
            super()._keep_for_queued_work()


class TorchContext(ExecutionContext):
    library = "torch"

    def empty(self, layout: TensorLayout) -> Array:
        torch = sys.modules["torch"]
        native = torch.empty_strided(
            layout.shape,
            element_strides(layout),
            dtype=getattr(torch, layout.dtype.name),
            device="cpu" if self.device == HOST else self.device,
        )
        if type(native) is not torch.Tensor:
            raise TypeError(f"a dispatch mode made the result a {type(native).__name__}; leave it")
        if self.device == HOST:
            advise_huge_pages(native.data_ptr(), layout.span[1])
        storage = native.untyped_storage()
        return Array(native, "torch", native.data_ptr(), layout, self.device, storage=storage)

    def native_view(self, array: Array) -> Any:
        offset = array.offset // array.layout.dtype.itemsize
        return array.native.as_strided(array.layout.shape, element_strides(array.layout), offset)

    def _current_stream(self) -> Any:
        handle = sys.modules["torch"].cuda.current_stream(self.device).cuda_stream
        return _torch_stream(handle, self.device)


@cache
def _cuda() -> Any:
    return import_cupy().cuda


@lru_cache(maxsize=256)
def _torch_stream(handle: int, device: int) -> Any:
    return cupy_stream(handle) if handle else import_cupy().cuda.Stream.null


def element_strides(layout: TensorLayout) -> list[int]:
    return [stride // layout.dtype.itemsize for stride in layout.strides]


_CONTEXTS: dict[str, type[ExecutionContext]] = {
    "numpy": NumPyContext,
    "cupy": CuPyContext,
    "torch": TorchContext,
}


def context_of(
    x: Array, uses: Iterable[Array | None] = (), writes: Mapping[str, Array | None] | None = None
) -> ExecutionContext:
    return _CONTEXTS[x.library](x.device, uses, writes)


def _changed_tensors(writes: Mapping[str, Array | None]) -> list[Any]:
    tensors = []
    for name, array in writes.items():
        if array is not None and array.storage is not None:
            if array.native.is_inference() and not sys.modules["torch"].is_inference_mode_enabled():
                raise ValueError(
                    f"{name} must be writable, got an inference tensor outside inference mode"
                )
            tensors.append(array.native)
    return tensors
