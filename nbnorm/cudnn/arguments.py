"""The argument checks that convolutions and RNNs share. None needs a GPU."""

from math import prod
from typing import Any

from ..kernels import checks
from ..kernels.dtypes import Dtype
from ..kernels.errors import BackendError
from ..kernels.tensor.array import HOST, Array
from .library import MOST_ELEMENTS

Shape = tuple[int, ...]


def integer(value: Any, name: str, least: int, most: int = MOST_ELEMENTS) -> int:
    """By default it fits a C int, to which ctypes would silently cut it."""
    return checks.integer(value, name, least, most)


def allows_tensor_cores(value: Any) -> bool:
    return checks.one_of(value, "tensor_cores", ("auto", "always", "never")) != "never"


def typed(value: Any, name: str, dtype: Dtype, owner: str) -> Array:
    return checks.has_dtype(checks.floats(value, name), name, dtype, owner)


def has_shape(array: Array, name: str, shape: Shape, meaning: str) -> None:
    if array.layout.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, {meaning}, got {array.layout.shape}")


def countable(shapes: dict[str, Shape], cure: str = "split the batch") -> None:
    for name, shape in shapes.items():
        if prod(shape) > MOST_ELEMENTS:
            raise BackendError(
                f"cuDNN takes at most {MOST_ELEMENTS} elements, and {name} has shape {shape}; "
                f"{cure}"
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
