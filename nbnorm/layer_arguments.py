"""Checks of what the layers are built from."""

from typing import Any

import numpy as np

from .kernels import checks
from .kernels.dtypes import FLOATS, Dtype


def channel_shape(value: Any, name: str) -> tuple[int, ...]:
    lengths = value if isinstance(value, tuple | list) and value else (value,)
    return tuple(checks.integer(length, name, 1) for length in lengths)


def float_dtype(value: Any, allowed: tuple[str, ...] = tuple(FLOATS)) -> Dtype:
    """From a name, or a NumPy or torch dtype."""
    name = np.dtype(value).name if isinstance(value, type) else str(value).removeprefix("torch.")
    if name not in allowed:
        raise TypeError(f"dtype must be one of {', '.join(allowed)}, got {value!r}")
    return FLOATS[name]
