"""Dense staging copies of the arguments that the kernels cannot take as they are."""

from __future__ import annotations

from typing import overload

from ..tensor.array import Array
from ..tensor.context import Place
from ..tensor.layout import Form, Layout, contiguous_form, dense_form, laid_out_alike
from .plan import PlanBuilder


class Stage:
    """Hands out operands in the kernels' order; `commit` plans the copies back."""

    def __init__(self, plan: PlanBuilder, layout: Layout) -> None:
        self._plan, self._layout = plan, layout
        self._write_backs: list[tuple[Array, Array]] = []

    def tensor(self, array: Array, *, read: bool = True, write: bool = False) -> Array:
        return self._in_form(array, self._layout.working, read, write)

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
        layout, dtype = self._layout, array.form.dtype
        array = self._in_form(array, contiguous_form(array.form.shape, dtype), read, write)
        if layout.channels_permuted:
            array = array.seen_as(contiguous_form(layout.channel_shape, dtype))
            permuted = dense_form(layout.channel_shape, layout.channel_order, dtype)
            array = self._in_form(array, permuted, read, write)
        return array

    def commit(self) -> None:
        for target, copy in reversed(self._write_backs):
            self._plan.call(Place.copy, target, copy)

    def _in_form(self, array: Array, form: Form, read: bool, write: bool) -> Array:
        if write:
            self._plan.written.append(array)
        usable = laid_out_alike(array.form, form) and array.aligned_to(form.dtype.itemsize)
        if usable or not form.size:
            return array
        copy = self._plan.temporary(form)
        if read:
            self._plan.call(Place.copy, copy, array)
        if write:
            self._write_backs.append((array, copy))
        return copy
