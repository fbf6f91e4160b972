"""A convolution's shape arithmetic and memory order."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...kernels.dtypes import Dtype
from ...kernels.tensor.layout import TensorLayout, dense_layout
from ..arguments import Shape, integer
from ..library import MOST_ELEMENTS


class Geometry(NamedTuple):
    """The shapes of input, filters and output, and the options for each spatial axis."""

    x: Shape
    w: Shape
    y: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    def with_two_axes_or_more(self) -> Geometry:
        """cuDNN has no 1-D convolution; a height of 1 gives the same memory."""
        if len(self.stride) > 1:
            return self
        x, w, y = ((*shape[:2], 1, shape[2]) for shape in (self.x, self.w, self.y))
        return Geometry(x, w, y, (1, *self.stride), (0, *self.padding), (1, *self.dilation))


def shape_argument(value: Any, name: str) -> Shape:
    if not isinstance(value, tuple | list):
        raise TypeError(f"{name} must be a tuple of integers, got {type(value).__name__}")
    return tuple(integer(length, f"each length in {name}", 0) for length in value)


def geometry_of(
    x: Shape, w: Shape, stride: Any, padding: Any, dilation: Any, groups: Any
) -> Geometry:
    """Check the shapes of x and w against the options, and find y's."""
    if not 3 <= len(x) <= 5:
        raise ValueError(f"x must have a batch, channels and 1 to 3 spatial axes, got shape {x}")
    if len(w) != len(x):
        raise ValueError(f"w must have {len(x)} axes, as x of shape {x} has, got shape {w}")
    if 0 in x[1:] or 0 in w:
        raise ValueError(f"only the batch may be empty, got shapes {x} for x and {w} for w")
    groups = integer(groups, "groups", 1)
    if x[1] % groups or w[0] % groups:
        raise ValueError(
            f"groups must divide x's {x[1]} channels and w's {w[0]} filters, got {groups}"
        )
    if w[1] * groups != x[1]:
        raise ValueError(
            f"w must have {x[1] // groups} channels on axis 1, as x has {x[1]} and groups is "
            f"{groups}, got shape {w}"
        )
    axes = len(x) - 2
    stride = _per_axis(stride, "stride", axes, least=1)
    padding = _per_axis(padding, "padding", axes, least=0)
    dilation = _per_axis(dilation, "dilation", axes, least=1)
    y = [x[0], w[0]]
    for axis, (step, pad, gap) in enumerate(zip(stride, padding, dilation, strict=True), start=2):
        room, reach = x[axis] + 2 * pad, gap * (w[axis] - 1) + 1
        if room > MOST_ELEMENTS:  # a long stride can keep y small all the same
            raise ValueError(
                f"x must span at most {MOST_ELEMENTS} with its padding, but on axis {axis} it "
                f"spans {room}"
            )
        if reach > room:
            raise ValueError(
                f"w must fit inside x, but on axis {axis} it spans {reach} with its dilation, "
                f"and x spans {room} with its padding"
            )
        y.append((room - reach) // step + 1)
    return Geometry(x, w, tuple(y), stride, padding, dilation)


def is_channels_last(*layouts: TensorLayout) -> bool:
    """As the first layout says whose order shows: one channel, or one position, fits both."""
    for layout in layouts:
        if 1 in layout.order and max(layout.order) > 1:
            return layout.order[-1] == 1
    return False


def layout_in_order(shape: Shape, dtype: Dtype, channels_last: bool) -> TensorLayout:
    """Axes of length 1 get the order's strides too, since cuDNN tells the order by them."""
    axes = range(len(shape))
    return dense_layout(shape, (0, *axes[2:], 1) if channels_last else axes, dtype)


def _per_axis(value: Any, name: str, axes: int, least: int) -> Shape:
    if not isinstance(value, tuple | list):
        return (integer(value, name, least),) * axes
    if len(value) != axes:
        raise ValueError(
            f"{name} must be an integer, or one for each of the {axes} spatial axes, got {value}"
        )
    return tuple(integer(each, name, least) for each in value)
