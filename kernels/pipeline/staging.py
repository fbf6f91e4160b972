"""Dense staging copies of the arguments that the kernels cannot take as they are."""

from typing import overload

from ..tensor.array import Array
from ..tensor.context import ExecutionContext
from ..tensor.layout import ReductionView, TensorLayout, dense_layout, laid_out_alike, row_major
from .plan import PlanBuilder


class Staging:
    """Hands out operands in the kernels' order; `commit` plans the copies back."""

    def __init__(self, plan: PlanBuilder, view: ReductionView) -> None:
        self._plan, self._view = plan, view
        self._write_backs: list[tuple[Array, Array]] = []

    def tensor(self, array: Array, *, read: bool = True, write: bool = False) -> Array:
        return self.in_layout(array, self._view.working, read, write)

    @overload
    def per_channel(self, array: Array, *, read: bool = ..., write: bool = ...) -> Array: ...
    @overload
    def per_channel(
        self, array: Array | None, *, read: bool = ..., write: bool = ...
    ) -> Array | None: ...
    def per_channel(
        self, array: Array | None, *, read: bool = True, write: bool = False
    ) -> Array | None:
        """One value per channel, contiguous, in the order that the channels lie in x."""
        if array is None:
            return None
        view, dtype = self._view, array.layout.dtype
        array = self.in_layout(array, row_major(array.layout.shape, dtype), read, write)
        if view.channels_permuted:
            array = array.seen_as(row_major(view.channel_shape, dtype))
            permuted = dense_layout(view.channel_shape, view.channel_order, dtype)
            array = self.in_layout(array, permuted, read, write)
        return array

    def commit(self) -> None:
        for target, copy in reversed(self._write_backs):
            self._copy(target, copy)

    def in_layout(
        self, array: Array, layout: TensorLayout, read: bool = True, write: bool = False
    ) -> Array:
        if write:
            self._plan.written.append(array)
        usable = laid_out_alike(array.layout, layout) and array.aligned_to(layout.dtype.itemsize)
        if usable or not layout.size:
            return array
        copy = self._plan.temporary(layout)
        if read:
            self._copy(copy, array)
        if write:
            self._write_backs.append((array, copy))
        return copy

    def _copy(self, target: Array, source: Array) -> None:
        self._plan.call(ExecutionContext.copy, target, source)
