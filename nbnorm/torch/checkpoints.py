"""Lets a non-reentrant checkpoint run a layer once on our kernels and once on torch's.

The checkpoint pairs the tensors that its two runs save, by their order. A FLOP counter or another
mode may be present in one run only. So torch's norm shows the checkpoint what ours does, x and
the weight, and keeps the rest to itself: in batch norm, a few values for each channel.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._private import in_checkpoint
from .dispatch import in_memory


class _Save(torch.autograd.Function):  # type: ignore[misc]
    """Its node only holds tensors. No gradient ever reaches it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.like = x.dtype, x.device
        return x.new_empty(0)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return torch.empty(0, dtype=ctx.like[0], device=ctx.like[1])


def checkpointed(x: Any) -> bool:
    """Might this call be paired with one on our kernels?"""
    return (
        not torch.compiler.is_compiling()
        and torch.is_grad_enabled()
        and in_checkpoint()
        and in_memory(x)
    )


def saving_like_ours(run: Callable[[], Tensor], x: Tensor, weight: Any, bias: Any) -> Tensor:
    """The result of `run`, which is torch's norm of these tensors."""
    # The hooks live as long as the graph, so they must not refer to x.
    wanted = [id(x)]
    holder: list[Any] = []

    def pack(tensor: Tensor) -> Tensor | None:
        if id(tensor) in wanted:
            wanted.clear()  # a checkpoint gives each tensor back only once
            return None
        return tensor.detach()

    def unpack(kept: Tensor | None) -> Tensor:
        return holder[0].grad_fn.saved_tensors[0] if kept is None else kept

    if not any(isinstance(t, Tensor) and t.requires_grad for t in (x, weight, bias)):
        return run()
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        y = run()
    holder.append(_Save.apply(x, weight, bias))  # last, since a recomputation may stop here
    return y
