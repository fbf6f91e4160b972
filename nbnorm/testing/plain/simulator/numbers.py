"""Numbers that promote as Numba's do."""

from collections.abc import Callable
from typing import Any

import numpy as np


class Single(np.float32):
    """With a Python number it gives a float64. NumPy's would stay float32, and lose precision."""


def _promoting(name: str) -> Callable[[Any, Any], Any]:
    single, double = getattr(np.float32, name), getattr(np.float64, name)

    def method(self: Any, other: Any) -> Any:
        if isinstance(other, np.float32):
            return Single(single(np.float32(self), np.float32(other)))
        return double(np.float64(self), other)

    return method


for _operator in "add", "sub", "mul", "truediv":
    for _name in f"__{_operator}__", f"__r{_operator}__":
        setattr(Single, _name, _promoting(_name))


def caster(dtype: Any) -> Callable[[Any], Any]:
    """What a store does to a value. `dtype` is NumPy's or Numba's."""
    kind = numpy_dtype(dtype).type
    return Single if kind is np.float32 else kind


def numpy_dtype(dtype: Any) -> Any:
    return np.dtype(dtype if isinstance(dtype, type) else str(dtype))


def garbage(dtype: Any) -> Any:
    """What unwritten memory holds. It shows in any result that uses it."""
    kind = numpy_dtype(dtype)
    return caster(dtype)(np.iinfo(kind).max // 3 if kind.kind in "iu" else np.nan)
