"""The depthwise convolution that may follow a batch norm: which ones are taken, and their sizes."""

from typing import Any, NamedTuple

from . import checks
from .errors import BackendError
from .tensor.array import Array
from .tensor.layout import TensorLayout, dense_layout, row_major

SIZES, STRIDES = (3, 5), (1, 2)
ACTIVATIONS = None, "relu", "relu6", "silu", "hardswish"
DTYPES = "float16", "bfloat16", "float32"


class Convolution(NamedTuple):
    """Of channels-last images, each channel with a filter of its own."""

    size: int  # a filter's side. The padding is size // 2
    stride: int
    samples: int
    height: int  # of x
    width: int
    channels: int
    filters: TensorLayout  # dense, as their gradient is
    y: TensorLayout

    @property
    def taps(self) -> int:
        return self.size**2

    @property
    def y_height(self) -> int:
        return -(-self.height // self.stride)

    @property
    def y_width(self) -> int:
        return -(-self.width // self.stride)


def checked(
    x: Array, filters: Array, channel_axis: Any, stride: Any, activation: str | None
) -> Convolution:
    """A convolution that makes sense but is not one of ours raises BackendError."""
    shape, dtype = x.layout.shape, x.layout.dtype
    if len(shape) != 4:
        raise BackendError(f"x must be a batch of 2-D images, with 4 axes, got shape {shape}")
    if (axes := [axis % 4 for axis in checks.axes_of(channel_axis)]) not in ([1], [3]):
        raise ValueError(f"channel_axis must be 1 or -1, got {channel_axis}")
    order = (0, 2, 3, 1) if axes == [1] else (0, 1, 2, 3)
    samples, height, width, channels = (shape[axis] for axis in order)
    size, step = _size(checks.beside(filters, "filters", x, "x"), channels), _stride(stride)
    if x.layout.size and x.layout.order != tuple(axis for axis in order if shape[axis] > 1):
        raise BackendError(
            f"x must be channels-last in memory, got byte strides {x.layout.strides} for shape "
            f"{shape} and channel_axis={channel_axis}"
        )
    if dtype.name not in DTYPES:
        raise BackendError(f"x must be one of {DTYPES} before a convolution, got {dtype.name}")
    if activation not in ACTIVATIONS:
        raise BackendError(
            f"activation must be one of {ACTIVATIONS} before a convolution, got {activation!r}"
        )
    y_shape = tuple(-(-n // step) if axis in order[1:3] else n for axis, n in enumerate(shape))
    given = filters.layout  # torch's optimizers want a gradient with the very same strides
    dense_filters = given if given.contiguous else row_major(given.shape, given.dtype)
    y = dense_layout(y_shape, order, dtype)
    return Convolution(size, step, samples, height, width, channels, dense_filters, y)


def _size(filters: Array, channels: int) -> int:
    shape = checks.floats(filters, "filters").layout.shape
    if len(shape) != 4 or shape[:2] != (channels, 1):
        raise ValueError(
            f"filters must have shape ({channels}, 1, K, K), one for each of x's channels, "
            f"got {shape}"
        )
    if shape[2] != shape[3] or shape[2] not in SIZES:
        raise BackendError(f"filters must be 3x3 or 5x5, got {shape[2]}x{shape[3]}")
    return shape[2]


def strides_of(stride: Any) -> tuple[int, int]:
    """Down and across. It may be one integer, or a pair as a layer of torch's keeps it."""
    is_pair = isinstance(stride, tuple | list) and len(stride) == 2
    down, across = stride if is_pair else (stride, stride)
    return checks.integer(down, "stride", 1), checks.integer(across, "stride", 1)


def _stride(stride: Any) -> int:
    down, across = strides_of(stride)
    if down != across or down not in STRIDES:
        raise BackendError(f"stride must be 1 or 2, the same along both axes, got {stride}")
    return down
