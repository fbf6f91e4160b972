"""The dtype and layout of our group and instance norm's result.

It has x's dtype, under autocast too. It is channels-last if x is, and else contiguous.
"""

import torch
from torch import Tensor


def is_channels_last(x: Tensor) -> bool:
    """Of any rank. torch's own test knows two, and does not work under vmap."""
    return not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


def in_a_usual_layout(x: Tensor) -> Tensor:
    return x if is_channels_last(x) else x.contiguous()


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
