"""The compile-time constants and intrinsics that the GPU and the CPU both implement."""

from typing import Any, Literal

import numpy as np

from ..dtypes import Dtype
from ..jit.specialize import constant, intrinsic
from .structs import Acc, Address

# What a variant can fuse. One for "activation" also runs with none.
Fused = Literal["plain", "activation", "residual"]

acc_t = constant("acc_t")  # the accumulator type, for all arithmetic: np.float32 or np.float64
partial_t = constant("partial_t")  # of the records in a `Partials`: acc_t, or on the CPU np.float64
FLOAT64 = constant("FLOAT64")  # acc_t is np.float64
SMALLEST_NORMAL = constant("SMALLEST_NORMAL")
RESIDUAL = constant("RESIDUAL")  # there is a residual
RECOMPUTES = constant("RECOMPUTES")  # fused, with no residual: x gives the activation's input
MAY_BE_FROZEN = constant("MAY_BE_FROZEN")  # a backward's statistics may be the running ones
GROUPED = constant("GROUPED")  # for group and instance norm, where the code is not batch norm's
finalizer = constant("finalizer")  # what a per-channel kernel runs: see `finalizers`


def fusion_constants(fused: Fused) -> dict[str, bool]:
    return {
        "RESIDUAL": fused == "residual",
        "RECOMPUTES": fused == "activation",
        "MAY_BE_FROZEN": fused != "plain",
    }


def acc_constants(dtype: Dtype) -> dict[str, Any]:
    return {
        "acc_t": dtype.numpy.type,
        "FLOAT64": dtype.itemsize == 8,
        "SMALLEST_NORMAL": np.finfo(dtype.numpy).smallest_normal,
    }


@intrinsic
def fast_div(a: Acc, b: Acc) -> Acc:
    """a / b to within two units in the last place, for b from 1 to 2**126. Above, it may be 0."""


@intrinsic
def rsqrt(a: Acc) -> Acc:
    """1 / sqrt(a) to within two units in the last place, for a that is 0 or normal."""


@intrinsic
def fast_exp2(a: Acc) -> Acc:
    """2**a for a float32, to within about 2e-7 of itself.

    Near the ends of float32's range, the result may be 0 or infinite instead.
    """


@intrinsic
def load_scalar(address: Address, index: int, code: int) -> Any:
    """Entry `index` of an array of the `Dtype` with the constant `code`; 16-bit floats widened."""


@intrinsic
def store_scalar(address: Address, index: int, code: int, value: Any) -> None:
    """Round `value` to the `Dtype` with the constant `code`, and store it."""


@intrinsic
def load_record(address: Address, index: int, like: Any) -> Any:
    """Entry `index` of an array of `acc_t`, or of named tuples of it, that look like `like`."""


@intrinsic
def store_record(address: Address, index: int, record: Any) -> None:
    """The counterpart of `load_record`."""
