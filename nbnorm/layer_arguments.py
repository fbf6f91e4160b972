"""Checks of what the layers are built from."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np

from .kernels.dtypes import FLOATS, Dtype


def positive_integer(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return int(value)


def channel_shape(value: Any, name: str) -> tuple[int, ...]:
    lengths = value if isinstance(value, tuple | list) and value else (value,)
    return tuple(positive_integer(length, name) for length in lengths)


def float_dtype(value: Any, allowed: tuple[str, ...] = tuple(FLOATS)) -> Dtype:
    """From a name, or a NumPy or torch dtype."""
    name = np.dtype(value).name if isinstance(value, type) else str(value).removeprefix("torch.")
    if name not in allowed:
        raise TypeError(f"dtype must be one of {', '.join(allowed)}, got {value!r}")
    return FLOATS[name]
