"""Device functions for `numba.cuda` kernels of your own: the ones that nbnorm's are made of.

They take float32 or float64, and also run under NUMBA_ENABLE_CUDASIM=1. Importing this lets
numba-cuda compile under NumPy 2.5.
"""

from collections.abc import Callable
from typing import Any

from .dtypes import FLOAT32
from .formulas import moments
from .formulas.structs import Acc, Moments
from .gpu.block import reduce
from .gpu.codegen.cubins import OLDEST_ARCH, load_compiler, simulating
from .jit.specialize import Specializer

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


def _target() -> tuple[dict[str, Any], Callable[[Any], Any]]:
    """What the intrinsics are bound to, and what makes a function a device function."""
    if simulating():
        from .gpu.codegen import cudasim

        return cudasim.BINDINGS, lambda function: function
    compiler = load_compiler()  # first, since it names the cause if numba-cuda is unusable
    from .gpu.codegen import emitter, ptx

    # These functions' intrinsics follow their arguments' types, and ignore the target.
    intrinsics = ptx.build_intrinsics(emitter.Target(FLOAT32, 1, OLDEST_ARCH))
    return {**intrinsics, "cuda": compiler.cuda}, compiler.device_function


def _device_function(source: Any) -> Any:
    function = _specializer.copy(source)
    function.__doc__ = source.__doc__
    return _decorate(function)


_bindings, _decorate = _target()
_specializer = Specializer(_bindings, _decorate)

moments_of = _device_function(_moments_of)
no_moments = _device_function(_no_moments)
add = _device_function(reduce.add)
merge_moments = _device_function(moments.merge_moments)
warp_reduce = _device_function(reduce.warp_reduce)
block_reduce = _device_function(reduce.block_reduce)
