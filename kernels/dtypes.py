"""The element types, described once for the host, the compilers and the kernels."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Dtype:
    name: str
    itemsize: int
    code: int  # how a kernel is told a parameter's type at run time

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.in_numpy:
            return np.dtype(self.name)
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, self.name))

    @property
    def in_numpy(self) -> bool:
        """If not, it comes from ml_dtypes: NumPy cannot save it, or get it from torch."""
        return hasattr(np, self.name)

    @property
    def acc(self) -> Dtype:
        """The type that arithmetic on this one is done in."""
        return FLOAT64 if self.itemsize == 8 else FLOAT32


ABSENT = 0  # the code of a parameter that was not given
FLOAT16 = Dtype("float16", 2, 1)
BFLOAT16 = Dtype("bfloat16", 2, 2)
FLOAT32 = Dtype("float32", 4, 3)
FLOAT64 = Dtype("float64", 8, 4)
INT64 = Dtype("int64", 8, 5)
BYTE = Dtype("uint8", 1, 6)

FLOATS = {dtype.name: dtype for dtype in (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)}
KNOWN = {**FLOATS, INT64.name: INT64, BYTE.name: BYTE}
DTYPE_OF_CODE = {dtype.code: dtype for dtype in KNOWN.values()}
FLOAT_NAMES = " or ".join(", ".join(FLOATS).rsplit(", ", 1))  # for messages
