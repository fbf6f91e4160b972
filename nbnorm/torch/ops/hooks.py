"""Under saved-tensor hooks, we save what torch's norm would: x and the weight.

A hook may round what it is given, and it switches off torch's check for changes in place. So no
sign mask goes through one, and x is copied wherever torch's norm works on a copy.

A non-reentrant checkpoint is such a hook. It pairs the tensors that its two runs save, by their
order, and a FLOP counter or another mode may send only one of the runs to torch's norm. So that
norm shows the checkpoint what ours does, and keeps the rest to itself.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...spec import NormSpec, Operands
from .._private import in_checkpoint, in_func_transform
from ..eligibility import in_memory, only_overrides_functions


def obstacle_under_hooks(spec: NormSpec, operands: Operands) -> str | None:
    if spec.activation or operands.residual is not None or operands.filters is not None:
        return "nothing is fused under saved-tensor hooks"
    if _updates_after_saving(spec.norm, operands) and in_checkpoint():
        return "it is an instance norm with running statistics, in a checkpoint"
    return None


def _updates_after_saving(norm: str, operands: Operands) -> bool:
    """Torch's does, and ours does not. A checkpoint's second run stops at the last tensor saved."""
    return norm == "instance" and operands.running_mean is not None


def as_torch_saves(norm: str, x: Tensor) -> Tensor:
    """x, or a copy if torch's norm may make one, and so lets the caller change x afterwards."""
    if norm == "batch":
        copies = not (x.is_contiguous() or (x.ndim > 3 and x.movedim(1, -1).is_contiguous()))
    else:
        widens = norm == "group" and x.itemsize == 2 and torch.is_autocast_enabled(x.device.type)
        copies = widens or not x.is_contiguous()
    return x.clone() if copies else x


def saving_like_ours(norm: str, operands: Operands, run: Callable[[], Tensor]) -> Tensor:
    """The result of `run`, which is torch's norm of these operands."""
    x, weight, bias = operands.x, operands.weight, operands.bias
    if (
        torch.compiler.is_compiling()
        or not (torch.is_grad_enabled() and in_checkpoint())
        or not (in_memory(x) or only_overrides_functions(x))
        or in_func_transform()  # which refuses hooks
        or not any(isinstance(t, Tensor) and t.requires_grad for t in (x, weight, bias))
        or _updates_after_saving(norm, operands)  # then neither run is ours
    ):
        return run()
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

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        y = run()
    # Last, since a recomputation may stop here.
    holder.append(_Save.apply(as_torch_saves(norm, x), weight, bias))
    return y


class _Save(torch.autograd.Function):  # type: ignore[misc]
    """Its node only holds tensors. No gradient ever reaches it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.dtype, ctx.device = x.dtype, x.device
        return x.new_empty(0)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return torch.empty(0, dtype=ctx.dtype, device=ctx.device)
