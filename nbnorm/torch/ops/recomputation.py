"""Tells the compiler what to compute again in the backward, and what to save.

It would never repeat an operator of ours, and so must save whatever is made from one's result.
So `recomputed` gives it a batch norm's result in torch's operators.
"""

from typing import Any

import torch
from torch import Tensor

from ...kernels.formulas.structs import BIAS, INVSTD, MEAN, MEAN_LOW, WEIGHT
from .._private import always_recomputed, never_recomputed
from .double_backward import activate


def recomputed(
    x: Tensor, table: Tensor, start: int, stop: int, activation: str | None, negative_slope: float
) -> Tensor:
    """Some channels of y, from the forward's table of statistics. They have no gradient."""
    mean, mean_low, invstd, weight, bias = (
        table[row, start:stop].reshape(-1, *[1] * (x.ndim - 2))
        for row in (MEAN, MEAN_LOW, INVSTD, WEIGHT, BIAS)
    )
    with always_recomputed():
        z = (x.detach()[:, start:stop].to(table.dtype) - mean - mean_low) * (weight * invstd) + bias
        return activate(z, activation, negative_slope).to(x.dtype)


def saved_sum(old: Tensor, step: Tensor) -> Tensor:
    """A buffer's new value, which the backward needs if the model goes on to read the buffer.

    Inductor would compute it again from the buffer, which by then holds the new value.
    """
    with never_recomputed():
        return old + step


class NbnormStandIn(torch.autograd.Function):  # type: ignore[misc]
    """A copy of `value`, whose gradient goes to the `original` that it equals."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, original: Tensor) -> Tensor:
        with always_recomputed():
            return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient
