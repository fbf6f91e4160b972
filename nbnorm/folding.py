"""Inference batch norm is an affine map, so the layer before it can do its work."""

from typing import Any

from .kernels import checks
from .kernels.tensor.context import context_of
from .kernels.tensor.layout import row_major


def fold(
    conv_weight: Any,
    conv_bias: Any,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    eps: float = 1e-5,
    *,
    channel_axis: int = 0,
) -> tuple[Any, Any]:
    """The weight and bias of one convolution or dense layer that also does the batch norm after it.

    The arithmetic is in float64. The results are new arrays of `conv_weight`'s kind: the weight
    has its dtype and memory order, and the bias has `conv_bias`'s dtype, or else the weight's.

    Args:
        conv_bias, weight, bias: one value per output channel, or None.
        channel_axis: the axis of `conv_weight` that holds the output channels.

    Example:
        >>> import numpy as np
        >>> mean, var = np.array([1.0]), np.array([4.0])
        >>> fold(np.array([[2.0, 6]]), None, None, None, mean, var, eps=0)
        (array([[1., 3.]]), array([-0.5]))
    """
    if isinstance(channel_axis, tuple | list):
        raise TypeError(f"channel_axis must be one axis, got {channel_axis!r}")
    optional = {"conv_bias": conv_bias, "weight": weight, "bias": bias}
    values = {name: value for name, value in optional.items() if value is not None}
    values |= {"running_mean": running_mean, "running_var": running_var}
    filters, view = checks.tensor(conv_weight, channel_axis, "conv_weight")
    arrays = {
        name: checks.per_channel(value, name, filters, view, "conv_weight")
        for name, value in values.items()
    }
    eps = checks.finite(eps, "eps", 0)

    with context_of(filters, (filters, *arrays.values())) as ctx, ctx.computing():
        bias_dtype = arrays.get("conv_bias", filters).layout.dtype
        folded_weight = ctx.empty(view.result)
        folded_bias = ctx.empty(row_major((view.channels,), bias_dtype))
        if view.channels:
            exact = {name: ctx.wrap(arrays[name]).astype(float).ravel() for name in arrays}
            scale = exact.get("weight", 1.0) * (exact["running_var"] + eps) ** -0.5
            offset = exact.get("conv_bias", 0.0) - exact["running_mean"]
            ctx.wrap(folded_bias)[...] = offset * scale + exact.get("bias", 0.0)
        if filters.layout.size:
            shape = [1] * len(filters.layout.shape)
            shape[channel_axis] = -1
            scaled = ctx.wrap(filters).astype(float) * scale.reshape(shape)
            ctx.wrap(folded_weight)[...] = scaled
    return folded_weight.native, folded_bias.native
