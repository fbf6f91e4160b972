"""The backward in torch's operators, which unlike our kernels can be differentiated and batched."""

import torch
from torch import Tensor

from ..functional import batch_norm_backward
from ..kernels.formulas.activations import PIECEWISE_LINEAR, activations
from ..results import Saved


def differentiable_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    saved: Saved,
    activation: str | None,
    negative_slope: float,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """dx, dweight, dbias and dresidual. Autograd rounds each to its input's dtype."""
    settings = saved._settings
    axes = [0, *range(2, x.dim())]
    per_channel = [-1] + [1] * (x.dim() - 2)
    working = torch.promote_types(x.dtype, torch.float32)
    centred = x.to(working) - saved.mean.reshape(per_channel)
    if settings.training:
        # This gives the mean both its gradient and its low part.
        centred = centred - centred.mean(axes, keepdim=True)
        invstd = (centred.square().mean(axes, keepdim=True) + settings.eps).rsqrt()
    else:
        invstd = saved.invstd.reshape(per_channel)
    normalized = centred * invstd
    scale = 1 if weight is None else weight.reshape(per_channel)

    dy, dresidual = dy.to(working), None
    if settings.had_residual:  # only the kernels can read their mask
        dy = dresidual = dy * batch_norm_backward(torch.ones_like(x), saved).dresidual
    elif activation is not None:
        shift = 0 if bias is None else bias.reshape(per_channel)
        dy = dy * _slope(normalized * scale + shift, activation, negative_slope)

    dbias, dweight = dy.sum(axes, keepdim=True), (dy * normalized).sum(axes, keepdim=True)
    if settings.training:
        dy = dy - (dbias + normalized * dweight) / (x.numel() // x.shape[1])
    return (
        dy * (invstd * scale),
        None if settings.weight is None else dweight.reshape(settings.weight.shape),
        None if settings.bias is None else dbias.reshape(settings.bias.shape),
        dresidual,
    )


def _slope(z: Tensor, activation: str, negative_slope: float) -> Tensor:
    kind, below = activations(negative_slope)[activation]
    if kind == PIECEWISE_LINEAR:
        return torch.ones_like(z).masked_fill(z <= 0, below)
    with torch.inference_mode(False), torch.enable_grad():
        nudge = torch.zeros_like(z, requires_grad=True)  # z itself may need no gradient
        y = getattr(torch.nn.functional, activation)(z + nudge)
        return torch.autograd.grad(y.sum(), nudge, create_graph=True)[0]
