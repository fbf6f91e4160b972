"""The arrays of one call in one allocation, between guard bands.

The bands are NaN, so a stray read spoils a result, and they are compared afterwards, so a stray
write shows. One allocation also means one copy to the GPU and one back.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from ...kernels.tensor.array import as_array
from .transfer import aligned_bytes, to_device, to_host, view_like

GUARD_BYTES = 4096
NAN_BYTE = 0xFF


class Arena:
    """`arrays` holds a copy of each model, with its strides and alignment; `blank` ones are NaN."""

    def __init__(self, models: dict[str, Any], on_host: bool, blank: Collection[str] = ()) -> None:
        self._models = models
        self._origins: dict[str, int] = {}
        self._spans: dict[str, range] = {}
        end = 0
        for name, model in models.items():
            low, high = as_array(model, name).layout.span
            start = end + GUARD_BYTES + -end % 256 + (model.ctypes.data + low) % 16
            end = start + high - low
            self._origins[name], self._spans[name] = start - low, range(start, end)
        self._before = aligned_bytes(end + GUARD_BYTES)
        self._before.fill(NAN_BYTE)
        self._filled = models.keys() - blank
        self._write(models)
        if on_host:
            self._memory = aligned_bytes(self._before.size)
            self._memory[:] = self._before
        else:
            self._memory = to_device(self._before)
        self.arrays = {name: self._view(self._memory, name) for name in models}

    def refill(self, values: dict[str, Any]) -> None:
        """Put other values at the same addresses."""
        self._write(values)
        if isinstance(self._memory, np.ndarray):
            self._memory[:] = self._before
        else:
            self._memory.set(self._before)

    def collect(self, written: Collection[str]) -> tuple[dict[str, Any], tuple[str, str] | None]:
        """The written arrays, on the host; and if anything else changed, near which, and how."""
        after = to_host(self._memory).copy()
        results = {}
        for name in written:
            view = self._view(after, name)
            results[name] = view.copy("K")
            view[...] = self._view(self._before, name)
        changed = after != self._before
        return results, self._describe(int(changed.argmax())) if changed.any() else None

    def _write(self, values: dict[str, Any]) -> None:
        for name in self._filled:
            self._view(self._before, name)[...] = values[name]

    def _view(self, memory: Any, name: str) -> Any:
        return view_like(self._models[name], memory, self._origins[name])

    def _describe(self, byte: int) -> tuple[str, str]:
        name, span = min(
            self._spans.items(), key=lambda item: max(item[1].start - byte, byte - item[1].stop)
        )
        if byte < span.start:
            return name, f"memory was written {span.start - byte} bytes before {name}"
        if byte >= span.stop:
            return name, f"memory was written {byte - span.stop} bytes past the end of {name}"
        return name, f"byte {byte - span.start} of {name} was written, and should have been left"
