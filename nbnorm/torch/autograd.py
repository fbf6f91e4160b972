"""`nbnorm.batch_norm` and its backward as one node of torch's autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..functional import batch_norm, batch_norm_backward
from ..kernels.arrays import as_array
from ..results import Saved
from .dispatch import in_memory, torch_is_watching


def normalize(x: Tensor, weight: Tensor | None, bias: Tensor | None, **options: Any) -> Tensor:
    """`nbnorm.batch_norm`'s y, with a gradient."""
    if torch.is_grad_enabled():
        return NbnormBatchNorm.apply(x, weight, bias, options)
    return batch_norm(x, weight, bias, **options)[0]


class NbnormBatchNorm(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, options: dict[str, Any]
    ) -> Tensor:
        y, saved = batch_norm(x, weight, bias, **options)
        # Not `saved` itself: it would keep x alive behind the back of checkpointing and offloading.
        ctx.save_for_backward(x, weight)
        ctx.rest_of_saved = saved._statistics, saved._settings, None, saved.backend
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        saved = Saved(as_array(x, "x"), *ctx.rest_of_saved)
        if torch.is_grad_enabled() or torch_is_watching() or not in_memory(dy):
            return *_composed_backward(dy, x, weight, saved), None
        grads = batch_norm_backward(dy, saved)
        return grads.dx, grads.dweight, grads.dbias, None


def _composed_backward(
    dy: Tensor, x: Tensor, weight: Tensor | None, saved: Saved
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The backward in torch's operators, which can be differentiated and batched.

    Autograd rounds each gradient to its input's dtype.
    """
    settings = saved._settings
    axes = [0, *range(2, x.dim())]
    per_channel = [-1] + [1] * (x.dim() - 2)
    working = torch.promote_types(x.dtype, torch.float32)
    dy = dy.to(working)
    centred = x.to(working) - saved.mean.reshape(per_channel)
    if settings.training:
        # This gives the mean both its gradient and its low part.
        centred = centred - centred.mean(axes, keepdim=True)
        invstd = (centred.square().mean(axes, keepdim=True) + settings.eps).rsqrt()
    else:
        invstd = saved.invstd.reshape(per_channel)
    normalized = centred * invstd
    dbias, dweight = dy.sum(axes, keepdim=True), (dy * normalized).sum(axes, keepdim=True)
    if settings.training:
        dy = dy - (dbias + normalized * dweight) / (x.numel() // x.shape[1])
    return (
        dy * (invstd if weight is None else invstd * weight.reshape(per_channel)),
        None if settings.weight is None else dweight.reshape(settings.weight.shape),
        None if settings.bias is None else dbias.reshape(settings.bias.shape),
    )
