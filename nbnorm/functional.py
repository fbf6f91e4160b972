"""Batch, group and instance norm, and their backwards."""

from typing import Any

from .backends import Choice
from .calls import run_backward, run_forward
from .kernels import checks
from .results import Gradients, Saved
from .spec import NormSpec, Operands

DEPTHWISE = "batch_norm_depthwise"


def batch_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    running_mean: Any = None,
    running_var: Any = None,
    training: bool = True,
    momentum: float | None = 0.1,
    num_batches_tracked: Any = None,
    eps: float = 1e-5,
    channel_axis: int | tuple[int, ...] = 1,
    ddof: int = 0,
    running_ddof: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.1,
    residual: Any = None,
    out: Any = None,
    backend: Choice = "auto",
) -> tuple[Any, Saved]:
    """y = activation(weight * (x - mean) * invstd + bias + residual). Returns y and a `Saved`.

    Args:
        x: a NumPy, CuPy, torch or other CUDA array of floats, with two or more axes.
        weight, bias: one value per channel, in any shape and float dtype, or None.
        running_mean, running_var: likewise. Training updates them in place; inference needs them.
        training: normalize with the batch's statistics, rather than with the running ones.
        momentum: the weight of this batch in the running statistics; None for the plain average
            of the `num_batches_tracked` batches so far and this one.
        num_batches_tracked: an int64 array of one element, which training counts up.
        eps: added to the variance, inside the root.
        channel_axis: the axis or axes that keep their own statistics.
        ddof, running_ddof: the normalizing and the running variance divide by the count less this.
        activation: None, "relu", "leaky_relu", "relu6", "hardswish", "silu", "mish" or "gelu".
        negative_slope: leaky ReLU's slope below 0.
        residual: an array like x. It goes with no activation, ReLU or leaky ReLU.
        out: where y goes. It may be x itself.
        backend: "auto", "cuda", "cudnn", "cpu", "plain", an `nbnorm.cudnn.Backend`, or a tuple of
            those to try in order.

    Raises:
        ValueError, TypeError: a bad argument. Nothing has been written.
        BackendError: no back end asked for is present and takes the problem.

    Example:
        >>> import numpy as np
        >>> y, saved = batch_norm(np.array([[1.0, 10], [3, 30]]), eps=0)
        >>> y.tolist(), saved.mean.tolist()
        ([[-1.0, -1.0], [1.0, 1.0]], [2.0, 20.0])
    """
    if isinstance(channel_axis, tuple):  # a repeated call is not checked, and (1.0,) equals (1,)
        checks.axes_of(channel_axis)
    spec = NormSpec(
        "batch",
        training,
        momentum,
        eps,
        activation,
        negative_slope,
        channel_axis=channel_axis,
        ddof=ddof,
        running_ddof=running_ddof,
    )
    operands = Operands(
        x,
        weight,
        bias,
        running_mean,
        running_var,
        residual,
        num_batches_tracked=num_batches_tracked,
        out=out,
    )
    y, saved, _ = run_forward(spec, operands, backend)
    return y, saved


def batch_norm_backward(
    dy: Any, saved: Saved, *, out: Any = None, backend: Choice | None = None
) -> Gradients:
    """The exact gradients of the forward that made `saved`, which may be used again.

    Args:
        dy: the gradient of y, with x's shape and dtype and any strides.
        saved: from `batch_norm` or `Saved.from_statistics`. x must not have changed since.
        out: where dx goes. It may be dy itself.
        backend: as for `batch_norm`; by default, what the forward was given.

    Example:
        >>> import numpy as np
        >>> y, saved = batch_norm(np.array([[1.0], [3]]), np.ones(1), np.zeros(1), eps=0)
        >>> grads = batch_norm_backward(np.array([[2.0], [5]]), saved)
        >>> grads.dweight.tolist(), grads.dbias.tolist()
        ([3.0], [7.0])
    """
    return _backward("batch_norm", dy, saved, out, backend)


def batch_norm_depthwise(
    x: Any,
    filters: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    stride: int | tuple[int, int] = 1,
    activation: str | None = None,
    running_mean: Any = None,
    running_var: Any = None,
    momentum: float = 0.1,
    eps: float = 1e-5,
    channel_axis: int = 1,
    backend: Choice = "auto",
) -> tuple[Any, Saved]:
    """`batch_norm` in training, its activation, and then a depthwise convolution, on a GPU.

    The activation is never written to memory. It is padded with K // 2 zeros, so y's height and
    width are x's divided by the stride and rounded up.

    Args:
        x: float16, bfloat16 or float32 images, channels-last in memory. Their shape is
            (N, C, H, W), or (N, H, W, C) with `channel_axis=-1`.
        filters: (C, 1, K, K) of any float dtype, where K is 3 or 5. They are not flipped.
        stride: 1 or 2.
        activation: None, "relu", "relu6", "silu" or "hardswish".
        backend: "auto", "cuda" or "cudnn", which makes the calls one after another.

    Raises:
        ValueError, TypeError: a bad argument. Nothing has been written.
        BackendError: it is none of the cases above. Nothing has been written.

    Example:
        >>> import cupy as cp
        >>> x, filters = cp.ones((8, 56, 56, 96), "float16"), cp.ones((96, 1, 3, 3), "float16")
        >>> y, saved = batch_norm_depthwise(x, filters, stride=2, channel_axis=-1)
        >>> y.shape
        (8, 28, 28, 96)
    """
    if filters is None:
        raise TypeError("filters must be an array of shape (C, 1, K, K), got None")
    if momentum is None:  # there is no count of batches to average over
        raise TypeError("momentum must be a number before a convolution, got None")
    spec = NormSpec(
        "batch", True, momentum, eps, activation, stride=stride, channel_axis=channel_axis
    )
    operands = Operands(x, weight, bias, running_mean, running_var, filters=filters)
    y, saved, _ = run_forward(spec, operands, backend)
    return y, saved


def batch_norm_depthwise_backward(
    dy: Any, saved: Saved, *, backend: Choice | None = None
) -> Gradients:
    """`batch_norm_backward`, for the `saved` of a `batch_norm_depthwise`. It also gives dfilters.

    Example:
        >>> import cupy as cp
        >>> x, filters = cp.ones((8, 56, 56, 96), "float16"), cp.ones((96, 1, 3, 3), "float16")
        >>> y, saved = batch_norm_depthwise(x, filters, channel_axis=-1)
        >>> batch_norm_depthwise_backward(cp.ones_like(y), saved).dfilters.shape
        (96, 1, 3, 3)
    """
    return _backward(DEPTHWISE, dy, saved, None, backend)


def group_norm(
    x: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.1,
    residual: Any = None,
    out: Any = None,
    backend: Choice = "auto",
) -> tuple[Any, Saved]:
    """`batch_norm`, with statistics for each sample and group of neighbouring channels.

    The samples are on axis 0. Weight and bias still have a value for each channel. `num_groups`
    must divide the channels, and a group must hold more than one value.

    Example:
        >>> import numpy as np
        >>> y, saved = group_norm(np.array([[1.0, 3, 10, 30]]), 2, eps=0)
        >>> y.tolist(), saved.mean.tolist()
        ([[-1.0, 1.0, -1.0, 1.0]], [[2.0, 20.0]])
    """
    spec = NormSpec(
        "group",
        True,
        0.0,
        eps,
        activation,
        negative_slope,
        num_groups=num_groups,
        channel_axis=channel_axis,
    )
    y, saved, _ = run_forward(spec, Operands(x, weight, bias, residual=residual, out=out), backend)
    return y, saved


def group_norm_backward(
    dy: Any, saved: Saved, *, out: Any = None, backend: Choice | None = None
) -> Gradients:
    """`batch_norm_backward`, for the `saved` of a `group_norm`.

    Example:
        >>> import numpy as np
        >>> y, saved = group_norm(np.array([[1.0, 3]]), 1, np.ones(2), eps=0)
        >>> group_norm_backward(np.array([[2.0, 5]]), saved).dweight.tolist()
        [-2.0, 5.0]
    """
    return _backward("group_norm", dy, saved, out, backend)


def instance_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    running_mean: Any = None,
    running_var: Any = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.1,
    residual: Any = None,
    out: Any = None,
    backend: Choice = "auto",
) -> tuple[Any, Saved]:
    """`batch_norm`, with statistics for each sample and channel.

    The samples are on axis 0 of three or more axes. As in PyTorch, the running statistics
    follow the average of the samples' means and unbiased variances.

    Example:
        >>> import numpy as np
        >>> y, saved = instance_norm(np.array([[[1.0, 3]], [[10, 30]]]), eps=0)
        >>> y.tolist(), saved.mean.tolist()
        ([[[-1.0, 1.0]], [[-1.0, 1.0]]], [[2.0], [20.0]])
    """
    if momentum is None:  # there is no count of batches to average over
        raise TypeError("momentum must be a number for instance norm, got None")
    spec = NormSpec(
        "instance", training, momentum, eps, activation, negative_slope, channel_axis=channel_axis
    )
    operands = Operands(x, weight, bias, running_mean, running_var, residual, out=out)
    y, saved, _ = run_forward(spec, operands, backend)
    return y, saved


def instance_norm_backward(
    dy: Any, saved: Saved, *, out: Any = None, backend: Choice | None = None
) -> Gradients:
    """`batch_norm_backward`, for the `saved` of an `instance_norm`.

    Example:
        >>> import numpy as np
        >>> y, saved = instance_norm(np.array([[[1.0, 3]]]), np.ones(1), eps=0)
        >>> instance_norm_backward(np.array([[[2.0, 5]]]), saved).dweight.tolist()
        [3.0]
    """
    return _backward("instance_norm", dy, saved, out, backend)


def _backward(forward: str, dy: Any, saved: Saved, out: Any, backend: Choice | None) -> Gradients:
    if not isinstance(saved, Saved):
        raise TypeError(f"saved must be {forward}'s second result, got {type(saved).__name__}")
    if (forward == DEPTHWISE) != (saved._settings.convolution is not None):
        got = "that of a norm with no convolution" if forward == DEPTHWISE else f"{DEPTHWISE}'s"
        raise ValueError(f"saved must be {forward}'s second result, got {got}")
    return Gradients(**run_backward(dy, saved, out, backend)[0])
