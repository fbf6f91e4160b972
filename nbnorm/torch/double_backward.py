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
    settings, groups = saved._settings, saved._settings.view.groups
    shape, ones = (len(x), groups or x.shape[1], -1, *x.shape[2:]), [1] * (x.dim() - 2)
    per_channel, per_group = (shape[1], -1, *ones), (-1, shape[1], 1, *ones)
    of_a_channel = [0, *range(3, len(shape))]
    of_a_group = [*range(2, len(shape))] if groups else of_a_channel
    working = torch.promote_types(x.dtype, torch.float32)
    centred = x.to(working).reshape(shape) - saved.mean.reshape(per_group)
    if settings.training:
        # This gives the mean both its gradient and its low part.
        centred = centred - centred.mean(of_a_group, keepdim=True)
        invstd = (centred.square().mean(of_a_group, keepdim=True) + settings.eps).rsqrt()
    else:
        invstd = saved.invstd.reshape(per_group)
    normalized = centred * invstd
    scale = 1 if weight is None else weight.reshape(per_channel)

    dy, dresidual = dy.to(working), None
    if settings.had_residual:  # only the kernels can read their mask
        dy = dresidual = dy * batch_norm_backward(torch.ones_like(x), saved).dresidual
    dy = dy.reshape(shape)
    if activation is not None and not settings.had_residual:
        shift = 0 if bias is None else bias.reshape(per_channel)
        dy = dy * _slope(normalized * scale + shift, activation, negative_slope)

    dbias, dweight = dy.sum(of_a_channel), (dy * normalized).sum(of_a_channel)
    dy = dy * scale
    if settings.training:
        along = (dy * normalized).mean(of_a_group, keepdim=True)
        dy = dy - dy.mean(of_a_group, keepdim=True) - normalized * along
    return (
        (dy * invstd).reshape(x.shape),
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
