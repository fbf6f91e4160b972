"""Device memory as cuDNN needs it: dense, in a given order, and aligned."""

from ..kernels.tensor.array import Array, import_cupy
from ..kernels.tensor.context import ExecutionContext
from ..kernels.tensor.layout import TensorLayout, laid_out_alike

ALIGNMENT = 16


def usable(array: Array, layout: TensorLayout) -> bool:
    aligned = array.address % ALIGNMENT == 0
    return aligned and array.layout.dtype is layout.dtype and laid_out_alike(array.layout, layout)


def readable(ctx: ExecutionContext, array: Array, layout: TensorLayout) -> Array:
    """The array itself if cuDNN can read it as `layout`, or else a copy."""
    if usable(array, layout):
        return array
    staged = ctx.temporary(layout)
    ctx.copy(staged, array)
    return staged


def zeroed(ctx: ExecutionContext, array: Array) -> Array:
    """Clear a dense array, in the call's stream."""
    import_cupy().cuda.runtime.memsetAsync(array.address, 0, array.layout.span[1], ctx.stream.ptr)
    return array
