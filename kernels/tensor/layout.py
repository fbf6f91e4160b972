"""Shape and stride arithmetic: how an array lies in memory, and how a norm sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod

from ..dtypes import Dtype


@dataclass(frozen=True, eq=False)
class TensorLayout:
    """All of an array but its address. Made by `tensor_layout`, which shares equal ones."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: Dtype
    size: int
    span: tuple[int, int]  # the bytes that it reaches, relative to its first element
    order: tuple[int, ...]  # the axes longer than 1, outermost in memory first
    dense: bool  # it fills its span, forwards, each byte once
    contiguous: bool  # dense, in C order
    overlaps_itself: bool


@lru_cache(maxsize=4096)
def tensor_layout(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Dtype) -> TensorLayout:
    size = prod(shape)
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    broadcast = any(strides[axis] == 0 for axis in axes)
    order = axes if broadcast else sorted(axes, key=lambda axis: -abs(strides[axis]))
    low, high, dense, overlaps = 0, dtype.itemsize, True, False
    for axis in reversed(order):
        dense &= strides[axis] == high - low
        overlaps |= abs(strides[axis]) < high - low
        reach = strides[axis] * (shape[axis] - 1)
        low, high = low + min(reach, 0), high + max(reach, 0)
    if size == 0:
        return TensorLayout(shape, strides, dtype, 0, (0, 0), tuple(order), True, True, False)
    contiguous = dense and order == axes
    return TensorLayout(
        shape, strides, dtype, size, (low, high), tuple(order), dense, contiguous, overlaps
    )


def dense_layout(shape: tuple[int, ...], order: Sequence[int], dtype: Dtype) -> TensorLayout:
    """The dense layout whose axes lie in `order`, which may leave out axes of length 1."""
    strides, step = [0] * len(shape), dtype.itemsize
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    step = dtype.itemsize
    for axis in reversed(range(len(shape))):  # the others get the stride that C order gives them
        strides[axis] = strides[axis] or step
        step = strides[axis] * max(shape[axis], 1)
    return tensor_layout(shape, tuple(strides), dtype)


@lru_cache(maxsize=4096)
def row_major(shape: tuple[int, ...], dtype: Dtype) -> TensorLayout:
    return dense_layout(shape, range(len(shape)), dtype)


def laid_out_alike(a: TensorLayout, b: TensorLayout) -> bool:
    return a is b or (a.dense and b.dense and a.order == b.order)


@dataclass(frozen=True, eq=False)
class ReductionView:
    """A tensor seen as dense (samples, outer, channels, inner).

    Statistics run over outer, inner and the channels of a group. To batch norm the whole batch is
    one sample, and there are no groups.
    """

    outer: int
    channels: int
    inner: int
    working: TensorLayout  # the layout that the kernels read and write
    result: TensorLayout  # the layout of y and dx
    channel_shape: tuple[int, ...]
    channel_order: tuple[int, ...]  # the axes of channel_shape as the kernels number them
    channels_permuted: bool  # that order is not C order
    samples: int = 1
    groups: int | None = None  # in a sample

    @property
    def instances(self) -> int:
        """An instance is one channel of one sample."""
        return self.samples * self.channels

    @property
    def group_size(self) -> int:
        return self.channels // self.groups if self.groups else 1

    @property
    def count(self) -> int:
        """Values that share a mean."""
        return self.outer * self.inner * self.group_size


def gap_in(layout: TensorLayout, view: ReductionView) -> int | None:
    """The bytes between two rows of (channels, inner), as in a slice of a wider tensor's channels.

    None unless those gaps are all that tells the layout from the view's working one.
    """
    dense, row = view.working, view.channels * view.inner * layout.dtype.itemsize
    if layout.shape != dense.shape or layout.order != dense.order or not layout.size:
        return None
    outer = [axis for axis in dense.order if dense.strides[axis] >= row]
    pitch = layout.strides[outer[-1]] if outer else row
    for axis in dense.order:
        stride = dense.strides[axis]
        if layout.strides[axis] != (stride // row * pitch if axis in outer else stride):
            return None
    return pitch - row if pitch >= row else None


@lru_cache(maxsize=4096)
def reduction_view(layout: TensorLayout, channel_axes: tuple[int, ...]) -> ReductionView:
    """`channel_axes` is ascending and not negative."""
    shape = layout.shape
    order = layout.order if layout.size else tuple(range(len(shape)))
    result = layout if layout.dense else dense_layout(shape, order, layout.dtype)
    kept = [axis for axis in order if axis in channel_axes]
    reduced = [axis for axis in order if axis not in channel_axes]
    first = order.index(kept[0]) if kept else len(order)
    before, after = reduced[:first], reduced[first:]
    # Channel axes with a reduced axis between them have no three-axis view: gather them.
    gathered = (*before, *kept, *after)
    channel_order = tuple(channel_axes.index(axis) for axis in kept)
    return ReductionView(
        outer=prod(shape[axis] for axis in before),
        channels=prod(shape[axis] for axis in kept),
        inner=prod(shape[axis] for axis in after),
        working=result if gathered == order else dense_layout(shape, gathered, layout.dtype),
        result=result,
        channel_shape=tuple(shape[axis] for axis in channel_axes),
        channel_order=channel_order,
        channels_permuted=list(channel_order) != sorted(channel_order),
    )


@lru_cache(maxsize=4096)
def grouped_view(layout: TensorLayout, channel_axis: int, groups: int) -> ReductionView:
    """The samples are on axis 0. The kernels take them outermost, so others must be gathered."""
    shape, dtype = layout.shape, layout.dtype
    within = [axis for axis in layout.order if axis] if layout.size else range(1, len(shape))
    sample = reduction_view(dense_layout((1, *shape[1:]), within, dtype), (channel_axis,))
    result = reduction_view(layout, (channel_axis,)).result
    gathered = dense_layout(shape, (0, *within), dtype)
    working = result if laid_out_alike(result, gathered) else gathered
    return replace(sample, working=working, result=result, samples=shape[0], groups=groups)
