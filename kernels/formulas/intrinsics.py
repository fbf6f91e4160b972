"""The holes that the GPU and the CPU both fill. Shared kernel source uses no others."""

from typing import Any, Literal

import numpy as np

from ..dtypes import Dtype
from ..jit.specialize import constant, primitive
from .structs import Real

# What a variant can fuse. One for "activation" also runs with none.
Fused = Literal["plain", "activation", "residual"]

real = constant("real")  # the scalar type of the arithmetic: np.float32 or np.float64
SMALLEST_NORMAL = constant("SMALLEST_NORMAL")
FUSED = constant("FUSED")  # there may be an activation or a residual
RESIDUAL = constant("RESIDUAL")  # there is a residual
RECOMPUTES = constant("RECOMPUTES")  # fused, with no residual: x gives the activation's input
step = constant("step")  # the function from `channels` that a per-channel kernel runs


def fusion_constants(fused: Fused) -> dict[str, bool]:
    return {
        "FUSED": fused != "plain",
        "RESIDUAL": fused == "residual",
        "RECOMPUTES": fused == "activation",
    }


def real_constants(dtype: Dtype) -> dict[str, Any]:
    return {"real": dtype.numpy.type, "SMALLEST_NORMAL": np.finfo(dtype.numpy).smallest_normal}


@primitive
def quotient(a: Real, b: Real) -> Real:
    """a / b to within two units in the last place, for b from 1 to 2**126."""


@primitive
def inverse_root(a: Real) -> Real:
    """1 / sqrt(a) to within two units in the last place, for a that is 0 or normal."""


@primitive
def exponential(a: Real) -> Real:
    """exp(a) for a up to 40, to within about 1e-7 (1 + |a|) in float32; tiny results may be 0."""


@primitive
def load_scalar(address: int, index: int, code: int) -> Any:
    """Entry `index` of an array of the `Dtype` with the constant `code`; 16-bit floats widened."""


@primitive
def store_scalar(address: int, index: int, code: int, value: Any) -> None:
    """Round `value` to the `Dtype` with the constant `code`, and store it."""


@primitive
def load_record(address: int, index: int, like: Any) -> Any:
    """Entry `index` of an array of reals, or of named tuples of reals, that look like `like`."""


@primitive
def store_record(address: int, index: int, record: Any) -> None:
    """The counterpart of `load_record`."""
