"""How tensors lie in memory, and how our results do.

Our group and instance norm's result has x's dtype, under autocast too. It is channels-last if x
is, and else contiguous.
"""

from typing import Any

import torch
from torch import Tensor


def bytes_needed(tensor: Tensor) -> int:
    """Of its storage, up to the end of its last element."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (tensor.storage_offset() + last + 1) * tensor.itemsize if tensor.numel() else 0


def is_channels_last(x: Tensor) -> bool:
    """Of any rank, and a slice of such a tensor's channels too.

    torch's own test knows two ranks, and does not work under vmap.
    """
    return not _is_slice_of_contiguous(x, 1) and _is_slice_of_contiguous(
        x.movedim(1, -1), x.ndim - 1
    )


def _is_slice_of_contiguous(x: Tensor, axis: int) -> bool:
    """Along `axis`; it may be the whole."""
    if not torch.compiler.is_compiling() and x.is_contiguous():
        return True
    dense, may_skip = 1, False
    for each in reversed(range(x.ndim)):
        length, stride = x.shape[each], x.stride(each)
        if not _surely(length == 1):
            if not (_surely(stride == dense) or (may_skip and _surely(stride > dense))):
                return False
            dense = stride * (length if isinstance(length, int) else torch.sym_max(length, 1))
            may_skip = False
        may_skip = may_skip or each == axis
    return True


def _surely(condition: Any) -> bool:
    """A tracer cannot ask if a length that depends on the data is 1, so it is taken not to be."""
    if not torch.compiler.is_compiling():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def laid_out_like(x: Tensor, result: Tensor) -> Tensor:
    """The compiler was promised `empty_like`'s strides, which as a rule are the pipeline's."""
    if result.stride() == x.stride():
        return result
    strides = zip(
        x.shape, torch.empty_like(x, device="meta").stride(), result.stride(), strict=True
    )
    if all(n == 1 or a == b for n, a, b in strides):
        return result
    return torch.empty_like(x).copy_(result)


def in_a_usual_layout(x: Tensor) -> Tensor:
    return x if _is_slice_of_contiguous(x, 1) or is_channels_last(x) else x.contiguous()


def as_ours(y: Tensor, x: Tensor) -> Tensor:
    """torch's norm of x, as our kernels would give it."""
    y = y.to(x.dtype)
    if not is_channels_last(x):
        return y.contiguous()
    if is_channels_last(y):
        return y
    if y.is_cpu:  # torch 2.14 traces its channels-last group norm as contiguous
        y = y.clone(memory_format=torch.contiguous_format)
    # This makes dy contiguous. torch's instance norm misreads a channels-last one of one sample.
    y = y.flatten().view(y.shape)
    return y.movedim(1, -1).contiguous().movedim(-1, 1)
