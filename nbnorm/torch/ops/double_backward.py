"""The backward in torch's operators, which unlike our kernels can be differentiated and batched."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, autograd
from torch.nn import functional

from ...kernels.formulas.structs import INVSTD, MEAN
from ...spec import NormSpec, Operands


def differentiable_backward(
    spec: NormSpec, operands: Operands, table: Tensor, dy: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """dx, and flat dweight and dbias. Autograd rounds each to its input's dtype."""
    x, weight, bias = operands.x, operands.weight, operands.bias
    each_sample = spec.training and spec.norm != "batch"
    # The axes are: sample, group, channel in the group, and x's others.
    samples, groups = x.shape[0], spec.num_groups or x.shape[1]
    shape, ones = (samples, groups, -1, *x.shape[2:]), [1] * (x.dim() - 2)
    per_channel, per_group = (groups, -1, *ones), (-1, groups, 1, *ones)
    of_a_channel = [0, *range(3, len(shape))]
    of_a_group = [*range(2, len(shape))] if each_sample else of_a_channel
    statistics = table[:, : samples * groups if each_sample else groups]
    centred = x.to(table.dtype).reshape(shape) - statistics[MEAN].reshape(per_group)
    if spec.training:
        # This gives the mean both its gradient and its low part.
        centred = centred - centred.mean(of_a_group, keepdim=True)
        invstd = (centred.square().mean(of_a_group, keepdim=True) + spec.eps).rsqrt()
    else:
        invstd = statistics[INVSTD].reshape(per_group)
    normalized = centred * invstd
    scale = 1 if weight is None else weight.reshape(per_channel)

    dy = dy.to(table.dtype).reshape(shape)
    if spec.activation is not None:
        z = normalized * scale + (0 if bias is None else bias.reshape(per_channel))
        threads = autograd.is_multithreading_enabled()  # `inference_mode(False)` turns it on
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            autograd.set_multithreading_enabled(threads),
        ):
            nudge = torch.zeros_like(z, requires_grad=True)  # z itself may need no gradient
            y = activate(z + nudge, spec.activation, spec.negative_slope)
            (dy,) = autograd.grad(y, nudge, dy, create_graph=True)

    dbias, dweight = dy.sum(of_a_channel), (dy * normalized).sum(of_a_channel)
    dy = dy * scale
    if spec.training:
        along = (dy * normalized).mean(of_a_group, keepdim=True)
        dy = dy - dy.mean(of_a_group, keepdim=True) - normalized * along
    return (dy * invstd).reshape(x.shape), dweight.reshape(-1), dbias.reshape(-1)


def activate(z: Tensor, activation: str | None, negative_slope: float) -> Tensor:
    """One of our activations, by torch's function of the same name."""
    if activation == "leaky_relu":
        return functional.leaky_relu(z, negative_slope)
    return getattr(functional, activation)(z) if activation else z


def without_a_derivative(gradients: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
    """The same values, plus a zero that depends on the inputs and raises if it is differentiated.

    `once_differentiable` would pass the gradients off as constants whenever dy is one.
    """
    zero: Any = sum(each[:0].sum() for each in inputs if each is not None)
    if zero.requires_grad:
        zero.register_hook(_refuse)
    return tuple(None if gradient is None else gradient + zero for gradient in gradients)


def _refuse(_: Tensor) -> NoReturn:
    raise NotImplementedError("SyncBatchNorm has no second derivative across ranks")
