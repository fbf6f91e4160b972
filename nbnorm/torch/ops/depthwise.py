"""Batch norm inside a depthwise convolution, as one node of torch's autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional, grad

from ...kernels.formulas.structs import MEAN, TAPS
from ...spec import NormSpec, Operands
from .._private import bare_apply, never_compiled
from ..eligibility import in_memory, torch_is_watching
from .double_backward import activate, differentiable_backward
from .launches import ForwardInfo, first_backward, replay

GRADIENTS = "dx", "dweight", "dbias", "dfilters"


class NbnormDepthwise(torch.autograd.Function):  # type: ignore[misc]
    """As `NbnormBatchNorm`, its forward only records work that has been started."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, filters: Any, results: Any) -> Tensor:
        y, ctx.table, _, ctx.info = results
        ctx.filters = filters  # the table has their values, so they may change before the backward
        ctx.save_for_backward(x, weight, bias)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        return _backward(ctx.info, Operands(x, weight, bias, filters=ctx.filters), ctx.table, dy)


@never_compiled
def _backward(
    info: ForwardInfo, operands: Operands, table: Tensor, dy: Tensor
) -> tuple[Tensor | None, ...]:
    if in_memory(dy) and not (torch.is_grad_enabled() or torch_is_watching()):
        return replay(info, (operands.x, table.data_ptr(), None, dy)) or first_backward(
            info, info, operands.x, table, None, dy, names=GRADIENTS
        )
    dx, dweight, dbias, dfilters = in_torchs_operators(info.spec, operands, table, dy)
    dweight = None if operands.weight is None else dweight.reshape(operands.weight.shape)
    dbias = None if operands.bias is None else dbias.reshape(operands.bias.shape)
    return dx, dweight, dbias, dfilters, None


def in_torchs_operators(
    spec: NormSpec, operands: Operands, table: Tensor, dy: Tensor
) -> tuple[Tensor, ...]:
    """The `GRADIENTS`, which can be differentiated again."""
    columns = table[:, : operands.x.shape[1]]
    x = operands.x.to(table.dtype) - columns[MEAN].view(-1, 1, 1)  # torch's norm is inexact far off
    # The forward's values, with the gradient of the caller's tensor.
    filters = operands.filters - operands.filters.detach()
    filters = filters.to(table.dtype) + columns[TAPS:].T.reshape(filters.shape)
    weight, bias = (p if p is None else p.to(table.dtype) for p in (operands.weight, operands.bias))
    options = {"stride": spec.stride, "padding": filters.shape[-1] // 2, "groups": x.shape[1]}
    z = functional.batch_norm(x, None, None, weight, bias, True, 0.0, spec.eps)
    activated, dy = activate(z, spec.activation, 0.0), dy.to(table.dtype)
    dfilters = grad.conv2d_weight(activated, filters.shape, dy, **options)
    gradient = grad.conv2d_input(x.shape, filters, dy, **options)
    return *differentiable_backward(spec, operands, table, gradient), dfilters


attach = bare_apply(NbnormDepthwise)
