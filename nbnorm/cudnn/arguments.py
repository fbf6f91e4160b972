"""The argument checks that convolutions and RNNs share. None needs a GPU."""

from __future__ import annotations

from collections.abc import Collection
from math import prod
from numbers import Integral
from typing import Any

from ..kernels import checks
from ..kernels.arrays import HOST, Array
from ..kernels.dtypes import Dtype
from ..kernels.errors import BackendError
from .library import MOST_ELEMENTS

Shape = tuple[int, ...]


def integer(value: Any, name: str, least: int, most: int = MOST_ELEMENTS) -> int:
    """By default it fits a C int, to which ctypes would silently cut it."""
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


def allows_tensor_cores(value: Any) -> bool:
    return one_of(value, "tensor_cores", ("auto", "always", "never")) != "never"


def typed(value: Any, name: str, dtype: Dtype, owner: str) -> Array:
    array = checks.floats(value, name)
    if array.form.dtype is not dtype:
        got = array.form.dtype.name
        raise TypeError(f"{name} must have {owner}'s dtype, {dtype.name}, got {got}")
    return array


def has_shape(array: Array, name: str, shape: Shape, meaning: str) -> None:
    if array.form.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, {meaning}, got {array.form.shape}")


def countable(shapes: dict[str, Shape]) -> None:
    for name, shape in shapes.items():
        if prod(shape) > MOST_ELEMENTS:
            raise BackendError(
                f"cuDNN takes at most {MOST_ELEMENTS} elements, and {name} has shape {shape}; "
                "split the batch"
            )


def on_one_gpu(arrays: dict[str, Array | None]) -> None:
    given = [(name, array.device) for name, array in arrays.items() if array is not None]
    first, expected = given[0]
    for name, device in given:
        if device == HOST:
            raise BackendError(
                f"cuDNN takes GPU arrays, and {name} is on the host; use cupy.asarray({name})"
            )
        if device != expected:
            raise ValueError(
                f"{name} must be on CUDA device {expected} with {first}, got an array on CUDA "
                f"device {device}; nbnorm never moves data between devices"
            )
