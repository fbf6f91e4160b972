"""Argument checks. Each error names the argument, what was expected and what came.

`x_name` is what the caller calls the tensor that sets the sizes.
"""

import math
import operator
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from .dtypes import FLOAT_NAMES, FLOATS, INT64, Dtype
from .formulas.activations import NO_ACTIVATION, Activation, activations
from .tensor.array import HOST, Array, as_array, numpy_view
from .tensor.layout import ReductionView, grouped_view, laid_out_alike, reduction_view


def floats(value: Any, name: str) -> Array:
    array = as_array(value, name)
    if array.layout.dtype.name not in FLOATS:
        raise TypeError(f"{name} must be {FLOAT_NAMES}, got {array.layout.dtype.name}")
    return array


def tensor(value: Any, channel_axis: Any, x_name: str = "x") -> tuple[Array, ReductionView]:
    """The argument x, and how it divides into channels."""
    x = floats(value, x_name)
    rank = len(x.layout.shape)
    if rank < 2:
        raise ValueError(f"{x_name} must have 2 or more axes, got shape {x.layout.shape}")
    return x, reduction_view(x.layout, _channel_axes(channel_axis, rank))


def grouped(
    value: Any, channel_axis: Any, norm: str, num_groups: Any
) -> tuple[Array, ReductionView]:
    """The argument x of group or instance norm, and how it divides into samples and groups."""
    x, _ = tensor(value, _index(channel_axis, "channel_axis", "one axis"))
    shape, axis = x.layout.shape, operator.index(channel_axis) % len(x.layout.shape)
    if axis == 0:
        raise ValueError(f"channel_axis must not be the samples' axis 0, got {channel_axis}")
    if norm == "instance":
        if len(shape) < 3:
            raise ValueError(f"x must have 3 or more axes for instance norm, got shape {shape}")
        return x, grouped_view(x.layout, axis, shape[axis])
    groups = integer(num_groups, "num_groups", 1)
    if shape[axis] % groups:
        raise ValueError(
            f"num_groups must divide x's {shape[axis]} channels (x has shape {shape}), got {groups}"
        )
    return x, grouped_view(x.layout, axis, groups)


def axes_of(channel_axis: Any) -> list[int]:
    given = channel_axis if isinstance(channel_axis, tuple | list) else (channel_axis,)
    return [_index(axis, "channel_axis", "an axis or a tuple of axes") for axis in given]


def like(value: Any, name: str, x: Array, x_name: str = "x") -> Array:
    """An array of x's shape, dtype and device."""
    array = has_dtype(as_array(value, name), name, x.layout.dtype, x_name)
    if array.layout.shape != x.layout.shape:
        raise ValueError(
            f"{name} must have {x_name}'s shape, {x.layout.shape}, got {array.layout.shape}"
        )
    return beside(array, name, x, x_name)


def optional_like(value: Any, name: str, x: Array) -> Array | None:
    return None if value is None else like(value, name, x)


def has_dtype(array: Array, name: str, dtype: Dtype, owner: str) -> Array:
    if array.layout.dtype is not dtype:
        got = array.layout.dtype.name
        raise TypeError(f"{name} must have {owner}'s dtype, {dtype.name}, got {got}")
    return array


def per_channel(value: Any, name: str, x: Array, view: ReductionView, x_name: str = "x") -> Array:
    array = floats(value, name)
    if array.layout.size != view.channels:
        raise ValueError(
            f"{name} must have one value for each of {x_name}'s {view.channels} channels "
            f"({x_name} has shape {x.layout.shape}), got shape {array.layout.shape}"
        )
    return beside(array, name, x, x_name)


def optional_per_channel(value: Any, name: str, x: Array, view: ReductionView) -> Array | None:
    return None if value is None else per_channel(value, name, x, view)


def counter(value: Any, name: str, x: Array) -> Array:
    """One int64, beside x or on the host."""
    array = as_array(value, name)
    if array.layout.dtype is not INT64:
        raise TypeError(f"{name} must be an int64 array, got {array.layout.dtype.name}")
    if array.layout.size != 1:
        raise ValueError(f"{name} must hold one value, got shape {array.layout.shape}")
    if array.device != HOST and not array.aligned_to(INT64.itemsize):
        raise ValueError(f"{name} must be aligned to 8 bytes, got an unaligned array")
    return array if array.device == HOST else beside(array, name, x, "x")


def count(array: Array, name: str, x: Array) -> int:
    """The value of a `counter` on the host. To read one on a device would wait for that."""
    if (value := numpy_view(counter(array, name, x)).item()) < 0:
        raise ValueError(f"{name} must be at least 0, got {value}")
    return value


def finite(value: Any, name: str, least: float = -math.inf) -> float:
    if type(value) is not float and (not isinstance(value, Real) or isinstance(value, bool)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not (math.isfinite(number) and number >= least):
        bound = "" if least == -math.inf else f" and at least {least:g}"
        raise ValueError(f"{name} must be finite{bound}, got {value}")
    return number


def activation(name: Any, negative_slope: Any, after_residual: bool) -> Activation:
    if name is None and type(negative_slope) is float and math.isfinite(negative_slope):
        return NO_ACTIVATION
    known = activations(finite(negative_slope, "negative_slope"))
    if after_residual:
        known = {key: value for key, value in known.items() if value.takes_residual}
    if not isinstance(name, str | None) or name not in known:
        when = " with a residual" if after_residual else ""
        raise ValueError(f"activation must be one of {tuple(known)}{when}, got {name!r}")
    return known[name]


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, int) and type(value).__name__ != "bool":  # NumPy's bool is no int
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def integer(value: Any, name: str, least: int, most: float = math.inf) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    number = int(value)
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most}"
        raise ValueError(f"{name} must be {bound}, got {number}")
    return number


def one_of(value: Any, name: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}")
    return value


def degrees_of_freedom(value: Any, name: str) -> int:
    return integer(_index(value, name, "an integer"), name, 0)


def enough_values(x: Array, view: ReductionView, ddof: int, name: str) -> None:
    """A variance needs more than one value per channel, and a divisor above zero."""
    if x.layout.size == 0:
        return
    if view.count == 1 and view.groups is not None:
        raise ValueError(
            "x must have more than one value per sample and group, "
            f"got shape {x.layout.shape} in {view.groups} groups"
        )
    if view.count == 1:
        raise ValueError(
            f"x must have more than one value per channel in training, got shape {x.layout.shape}"
        )
    if view.count <= ddof:
        raise ValueError(f"{name} must be below the {view.count} values per channel, got {ddof}")


def together(running_mean: Array | None, running_var: Array | None) -> None:
    if (running_mean is None) != (running_var is None):
        given = "running_var" if running_mean is None else "running_mean"
        raise ValueError(f"running_mean and running_var must come together, got only {given}")


def same_elements(a: Array, b: Array) -> bool:
    return a.starts_at(b) and (
        a.layout.strides == b.layout.strides or laid_out_alike(a.layout, b.layout)
    )


def outputs(written: dict[str, Array | None], read: dict[str, Array | None]) -> None:
    """What is written must be writable, and share memory with no other argument."""
    others = [(name, array) for name, array in read.items() if array is not None]
    for name, array in written.items():
        if array is None:
            continue
        if not array.writable:
            got = "a tensor that requires grad" if array.library == "torch" else "a read-only array"
            raise ValueError(f"{name} must be writable, got {got}")
        if array.layout.overlaps_itself:
            strides = array.layout.strides
            raise ValueError(f"{name} must not overlap itself, got byte strides {strides}")
        for other_name, other in others:
            if array.overlaps(other):
                raise ValueError(f"{name} must not overlap {other_name}, but they share memory")
        others.append((name, array))


def beside(array: Array, name: str, x: Array, x_name: str) -> Array:
    if array.device != x.device:
        raise ValueError(
            f"{name} must be where {x_name} is, on {_where(x)}, got an array on {_where(array)}; "
            "nbnorm never moves data between devices"
        )
    return array


def _where(array: Array) -> str:
    return "the host" if array.device == HOST else f"CUDA device {array.device}"


def _index(value: Any, name: str, expected: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be {expected}, got {value!r}")
    return operator.index(value)


def _channel_axes(channel_axis: Any, rank: int) -> tuple[int, ...]:
    if type(channel_axis) is int and -rank <= channel_axis < rank:
        return (channel_axis % rank,)
    axes = axes_of(channel_axis)
    if not all(-rank <= axis < rank for axis in axes):
        raise ValueError(f"channel_axis must be from {-rank} to {rank - 1}, got {channel_axis}")
    distinct = sorted({axis % rank for axis in axes})
    if not axes or len(distinct) != len(axes):
        raise ValueError(f"channel_axis must name one or more distinct axes, got {channel_axis}")
    return tuple(distinct)
