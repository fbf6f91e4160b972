"""`nbnorm.batch_norm` and its backward as one node of torch's autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..functional import batch_norm, batch_norm_backward
from ..kernels.arrays import Array, as_array
from ..kernels.problem import Mask
from ..results import Saved
from .composed import composed_backward
from .dispatch import in_memory, torch_is_watching


def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`nbnorm.batch_norm`'s y, with a gradient."""
    if torch.is_grad_enabled():
        return NbnormBatchNorm.apply(x, weight, bias, residual, options)
    return batch_norm(x, weight, bias, residual=residual, **options)[0]


class NbnormBatchNorm(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        options: dict[str, Any],
    ) -> Tensor:
        y, saved = batch_norm(x, weight, bias, residual=residual, **options)
        ctx.activation = options.get("activation"), options.get("negative_slope")
        bits = None
        if saved._reserve is not None:
            bits, ctx.mask_form = saved._reserve.bits.native, saved._reserve.bits.form
        # Not `saved` itself: it would keep x alive behind the back of checkpointing and offloading.
        ctx.save_for_backward(x, weight, bias if ctx.activation[0] else None, bits)
        ctx.statistics, ctx.settings = saved._statistics, saved._settings
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, bits = ctx.saved_tensors
        source, mask = as_array(x, "x"), None
        if bits is not None:
            mask = Mask(Array(bits, "torch", bits.data_ptr(), ctx.mask_form, source.device))
        saved = Saved(source, ctx.statistics, ctx.settings, mask, None)
        if torch.is_grad_enabled() or torch_is_watching() or not in_memory(dy):
            return *composed_backward(dy, x, weight, bias, saved, *ctx.activation), None
        grads = batch_norm_backward(dy, saved)
        return grads.dx, grads.dweight, grads.dbias, grads.dresidual, None
