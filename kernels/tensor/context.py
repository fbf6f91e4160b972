"""Where one call works: the device, stream and allocator of the library that owns x."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import numpy as np

from ..dtypes import BYTE
from . import borrowed
from .array import HOST, Array, cupy_stream, import_cupy, numpy_view
from .capture import hold_for_graph
from .huge_pages import advise_huge_pages
from .layout import Form, contiguous_form


class Place(ABC):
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
        writes: dict[str, Array | None] | None = None,
    ) -> None:
        self.device = device
        self.temporaries: list[Array] = []
        self._borrowed = [
            array
            for array in uses
            if array and (array.foreign or array.library != self.library) and array.device != HOST
        ]
        self._changed = _changed_tensors(writes) if writes else []

    def __enter__(self) -> Place:
        if self.device != HOST:
            cuda = _cuda()
            self._outer = device, context = cuda.runtime.getDevice(), cuda.driver.ctxGetCurrent()
            if device != self.device or not context:  # a new thread has none
                cuda.runtime.setDevice(self.device)
            self.stream = self._current_stream()
            borrowed.drop_finished(self.stream)
            if self._borrowed:
                borrowed.acquire(self._borrowed, self.stream)
        return self

    def __exit__(self, *error: object) -> None:
        if self._changed and error[0] is None:
            sys.modules["torch"].autograd.graph.increment_version(self._changed)
        try:  # after an error too: copies may be queued, and the caller may go on with a capture
            if self.device != HOST:
                self._keep_for_queued_work()
        except RuntimeError:
            if error[0] is None:  # otherwise that error has ended the capture, and says why
                raise
        finally:
            self.temporaries.clear()  # the allocators reuse memory in stream order
            if self.device != HOST:
                self._restore_context()

    def _keep_for_queued_work(self) -> None:
        if self._borrowed:
            borrowed.release(self._borrowed, self.stream)

    def _restore_context(self) -> None:
        device, context = self._outer
        if context:  # on one device too: CuPy goes back to the primary context in places
            _cuda().driver.ctxSetCurrent(context)
        elif device != self.device:
            _cuda().runtime.setDevice(device)

    @abstractmethod
    def empty(self, form: Form) -> Array:
        """A new array of a dense form."""

    @abstractmethod
    def native_view(self, array: Array) -> Any:
        """Part of an array made by `empty` or `temporary`, as an array of this library."""

    def _current_stream(self) -> Any:
        return _cuda().get_current_stream()

    def temporary(self, form: Form) -> Array:
        array = self._raw(form)
        self.temporaries.append(array)
        return array

    def _raw(self, form: Form) -> Array:
        """Like `empty`, but the memory need not be an array of this library."""
        return self.empty(form)

    def scratch(self, nbytes: int) -> int:
        """The address of uninitialised memory, 16-byte aligned, for this call alone."""
        return self.temporary(contiguous_form((nbytes,), BYTE)).address

    def capturing(self) -> bool:
        return self.stream is not None and borrowed.is_capturing(self.stream)

    def view(self, array: Array) -> Any:
        """Any array of this device as NumPy's or CuPy's. Compute on it inside `computing`."""
        if self.device == HOST:
            return numpy_view(array)
        cupy, form = import_cupy(), array.form
        low, high = form.span
        memory = cupy.cuda.UnownedMemory(array.address + low, high - low, array.native, self.device)
        pointer = cupy.cuda.MemoryPointer(memory, -low)
        return cupy.ndarray(form.shape, form.dtype.numpy, pointer, form.strides)

    @contextmanager
    def computing(self) -> Iterator[Any]:
        """Yields NumPy or CuPy, set to work on this place's stream."""
        if self.device == HOST:
            yield np
        else:
            with self.stream:
                yield import_cupy()

    def fill(self, array: Array, value: float) -> None:
        with self.computing():
            self.view(array)[...] = value

    def copy(self, target: Array, source: Array) -> None:
        with self.computing() as xp:
            into, values = self.view(target), self.view(source)
            if into.dtype == values.dtype:  # CuPy compiles a copy of 16-bit floats slowly
                into, values = (view.view(f"u{view.itemsize}") for view in (into, values))
            xp.copyto(into, values, casting="unsafe")


class NumPyPlace(Place):
    library = "numpy"

    def empty(self, form: Form) -> Array:
        native = np.empty(form.shape, form.dtype.numpy)
        if not form.contiguous:
            native = np.ndarray(form.shape, native.dtype, native.view(np.uint8), 0, form.strides)
        return Array(native, "numpy", native.ctypes.data, form, HOST)

    def native_view(self, array: Array) -> Any:
        return self.view(array)


class CuPyPlace(Place):
    library = "cupy"

    def empty(self, form: Form) -> Array:
        cupy = sys.modules["cupy"]
        if form.contiguous:
            native = cupy.ndarray(form.shape, form.dtype.numpy)
        else:
            memory = cupy.cuda.alloc(form.span[1])
            native = cupy.ndarray(form.shape, form.dtype.numpy, memory, form.strides)
        return Array(native, "cupy", native.data.ptr, form, self.device)

    def native_view(self, array: Array) -> Any:
        return self.view(array)

    def _raw(self, form: Form) -> Array:
        memory = _cuda().alloc(form.span[1])
        return Array(memory, "cupy", memory.ptr, form, self.device)

    def _keep_for_queued_work(self) -> None:
        if self.temporaries and self.capturing():
            hold_for_graph(self.stream.ptr, self.temporaries.copy())
        super()._keep_for_queued_work()


class TorchPlace(Place):
    library = "torch"

    def empty(self, form: Form) -> Array:
        torch = sys.modules["torch"]
        native = torch.empty_strided(
            form.shape,
            element_strides(form),
            dtype=getattr(torch, form.dtype.name),
            device="cpu" if self.device == HOST else self.device,
        )
        if self.device == HOST:
            advise_huge_pages(native.data_ptr(), form.span[1])
        storage = native.untyped_storage()
        return Array(native, "torch", native.data_ptr(), form, self.device, storage=storage)

    def native_view(self, array: Array) -> Any:
        offset = array.offset // array.form.dtype.itemsize
        return array.native.as_strided(array.form.shape, element_strides(array.form), offset)

    def _current_stream(self) -> Any:
        handle = sys.modules["torch"].cuda.current_stream(self.device).cuda_stream
        return _torch_stream(handle, self.device)


@cache
def _cuda() -> Any:
    return import_cupy().cuda


@lru_cache(maxsize=256)
def _torch_stream(handle: int, device: int) -> Any:
    return cupy_stream(handle) if handle else import_cupy().cuda.Stream.null


def element_strides(form: Form) -> list[int]:
    return [stride // form.dtype.itemsize for stride in form.strides]


_PLACES: dict[str, type[Place]] = {"numpy": NumPyPlace, "cupy": CuPyPlace, "torch": TorchPlace}


def place_of(
    x: Array, uses: Iterable[Array | None] = (), writes: dict[str, Array | None] | None = None
) -> Place:
    return _PLACES[x.library](x.device, uses, writes)


def _changed_tensors(writes: dict[str, Array | None]) -> list[Any]:
    tensors = []
    for name, array in writes.items():
        if array is not None and array.storage is not None:
            if array.native.is_inference() and not sys.modules["torch"].is_inference_mode_enabled():
                raise ValueError(
                    f"{name} must be writable, got an inference tensor outside inference mode"
                )
            tensors.append(array.native)
    return tensors
