"""Device functions for `numba.cuda` kernels of your own: the ones that nbnorm's are made of.

They take float32 or float64. Importing this also lets numba-cuda compile under NumPy 2.5.
"""

from typing import Any

from .dtypes import FLOAT32
from .formulas import moments
from .formulas.structs import Acc, Moments
from .gpu.block import reduce
from .gpu.codegen.cubins import OLDEST_ARCH, load_compiler
from .jit.specialize import Specializer

_compiler = load_compiler()  # first, since it names the cause if numba-cuda is unusable

from numba import cuda  # noqa: E402

from .gpu.codegen import emitter, ptx  # noqa: E402

__all__ = [
    "Moments",
    "add",
    "block_reduce",
    "merge_moments",
    "moments_of",
    "no_moments",
    "warp_reduce",
]


def _moments_of(value: Acc) -> Moments:
    """The moments of one value, in its type."""
    kind = type(value)
    return Moments(kind(1), value, kind(0), kind(0))


def _no_moments(like: Acc) -> Moments:
    """The moments of no values, in the type of `like`."""
    zero = type(like)(0)
    return Moments(zero, zero, zero, zero)


def _add(a: Acc, b: Acc) -> Acc:
    """The `combine` of a plain sum."""
    return a + b


def _device_function(source: Any) -> Any:
    function = _specializer.copy(source)
    function.__doc__ = source.__doc__
    return _compiler.device_function(function)


# These functions' intrinsics follow their arguments' types, and ignore the target.
_bindings = {**ptx.build_intrinsics(emitter.Target(FLOAT32, 1, OLDEST_ARCH)), "cuda": cuda}
_specializer = Specializer(_bindings, _compiler.device_function)

moments_of = _device_function(_moments_of)
no_moments = _device_function(_no_moments)
add = _device_function(_add)
merge_moments = _device_function(moments.merge_moments)
warp_reduce = _device_function(reduce.warp_reduce)
block_reduce = _device_function(reduce.block_reduce)
