"""The norms of `torch.nn.functional` on our kernels, and the one step back to torch's code."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from ..kernels import checks
from ..kernels.convolution import strides_of
from ..spec import NormSpec, Operands
from ._private import constant_when_compiled, in_func_transform, is_exporting
from .eligibility import SUBCLASS, Refusal, torch_is_watching
from .ops.autograd import normalize
from .ops.double_backward import activate
from .ops.hooks import saving_like_ours
from .ops.layouts import as_ours
from .ops.library import AS_OURS
from .patterns import ActivationCall
from .subclasses import Interception


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(torch.nn.functional.batch_norm(...) + residual)`, with that function's errors.

    Args:
        activation: as for `nbnorm.batch_norm`. After a residual only ReLU and leaky ReLU are fused,
            and torch computes the others.
        residual: it is fused if it has the input's shape and dtype.

    Example:
        >>> import torch
        >>> x = torch.tensor([[1.0], [3.0]])
        >>> batch_norm(x, None, None, training=True, activation="relu").round().tolist()
        [[0.0], [1.0]]
    """
    arguments = input, running_mean, running_var, weight, bias, training, momentum, eps
    spec = NormSpec("batch", training, momentum, eps, activation, negative_slope)
    operands = Operands(input, weight, bias, running_mean, running_var, residual)
    return _fused(spec, operands, partial(functional.batch_norm, *arguments))


def batch_norm_depthwise(
    x: Tensor,
    filters: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    stride: int | tuple[int, int] = 1,
    activation: str | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`nbnorm.batch_norm_depthwise` with autograd: batch norm in training, then `conv2d`.

    What its kernels do not take, such as a tensor on the CPU, runs as those two calls.

    Example:
        >>> import torch
        >>> x, filters = torch.randn(8, 96, 56, 56), torch.randn(96, 1, 3, 3)
        >>> batch_norm_depthwise(x, filters, stride=2, activation="relu6").shape
        torch.Size([8, 96, 28, 28])
    """
    _check_convolution(x, filters)
    stride = strides_of(stride)
    device = x.device.type
    recasts = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is not x.dtype
    if not (torch_is_watching() or recasts):
        spec = NormSpec("batch", True, momentum, eps, activation, stride=stride)
        operands = Operands(x, weight, bias, running_mean, running_var, filters=filters)
        if not isinstance(y := normalize(spec, operands), str):
            return y
    filters = filters if recasts else filters.to(x.dtype)
    statistics = running_mean, running_var
    y = batch_norm(x, *statistics, weight, bias, True, momentum, eps, activation=activation)
    padding = filters.shape[2] // 2, filters.shape[3] // 2
    return functional.conv2d(y, filters, None, stride, padding, 1, x.shape[1])


def _check_convolution(x: Any, filters: Any) -> None:
    """Before the norm updates its statistics. And `conv2d` would take 3 axes for one image."""
    for name, tensor in ("x", x), ("filters", filters):
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
            got = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"{name} must be a tensor of floats, got {got}")
    if x.ndim != 4:
        raise ValueError(f"x must have shape (N, C, H, W), got {tuple(x.shape)}")
    if filters.ndim != 4 or filters.shape[:2] != (x.shape[1], 1):
        raise ValueError(
            f"filters must have shape ({x.shape[1]}, 1, K, K), one for each of x's channels, "
            f"got {tuple(filters.shape)}"
        )


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
) -> Tensor:
    """As `batch_norm`, for `torch.nn.functional.group_norm`. It keeps x's dtype and layout.

    Example:
        >>> import torch
        >>> group_norm(torch.tensor([[1.0, 3, 10, 30]]), 2, activation="relu").round().tolist()
        [[0.0, 1.0, 0.0, 1.0]]
    """
    spec = NormSpec("group", True, 0.0, eps, activation, negative_slope, num_groups)
    torchs = partial(functional.group_norm, input, num_groups, weight, bias, eps)
    return _fused(spec, Operands(input, weight, bias, residual=residual), torchs)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
) -> Tensor:
    """As `batch_norm`, for `torch.nn.functional.instance_norm`. It keeps x's layout.

    Example:
        >>> import torch
        >>> instance_norm(torch.tensor([[[1.0, 3]], [[10, 30]]])).round().tolist()
        [[[-1.0, 1.0]], [[-1.0, 1.0]]]
    """
    arguments = input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    spec = NormSpec("instance", use_input_stats, momentum, eps, activation, negative_slope)
    operands = Operands(input, weight, bias, running_mean, running_var, residual)
    return _fused(spec, operands, partial(functional.instance_norm, *arguments))


def _fused(spec: NormSpec, operands: Operands, torchs: Callable[[], Tensor]) -> Tensor:
    """In one kernel if it can be. `torchs` is torch's norm, with no add or activation."""
    residual, activation, slope = operands.residual, spec.activation, spec.negative_slope

    def finish(y: Tensor) -> Tensor:
        return activate(y if residual is None else y + residual, activation, slope)

    if activation is not None or residual is not None:
        kind = checks.activation(activation, slope, after_residual=False)
        if not torch_is_watching() and (residual is None or kind.takes_residual):
            if (y := normalize(spec, operands)) is SUBCLASS:
                call = ActivationCall(activation, slope=slope * (activation == "leaky_relu"))
                with Interception(call, residual):
                    return finish(torchs())
            if not isinstance(y, str):
                return y
        spec, operands = spec._replace(activation=None), operands._replace(residual=None)

    def intercepted(_: Any, mode: Interception) -> Tensor:
        with mode:
            return torchs()

    y = ours_or_torchs(
        spec.norm,
        operands.x,
        lambda _: normalize(spec, operands),
        lambda _: by_torch(spec.norm, operands, torchs),
        intercepted,
    )
    return finish(y)


def ours_or_torchs(
    norm: str,
    x: Any,
    ours: Callable[[Any], Tensor | str],
    torchs: Callable[[Any], Tensor],
    intercepted: Callable[[Any, Interception], Tensor] | None = None,
) -> Tensor:
    """Every unfused call comes here. `ours` gives a reason in place of y to leave it to torch.

    `intercepted` makes torch's call inside the mode that it is given, for a tensor subclass.
    """
    if torch_is_watching():
        return torchs(x)
    if not isinstance(outcome := ours(x), str):
        return outcome
    if outcome is SUBCLASS and intercepted is not None:
        return intercepted(x, Interception())
    y = torchs(x)  # it words the error for a bad argument
    if isinstance(outcome, Refusal):
        warnings.warn(f"torch's {norm} norm ran in place of nbnorm's: {outcome}", stacklevel=3)
    return y


def by_torch(norm: str, operands: Operands, run: Callable[[], Tensor]) -> Tensor:
    """The result of `run`, torch's norm of these operands, as our kernels would give it."""
    x, y = operands.x, saving_like_ours(norm, operands, run)
    if norm == "batch" or not isinstance(x, Tensor) or x.layout is not torch.strided or x.is_nested:
        return y
    marked = is_dynamo_compiling() and type(x) is Tensor and may_hold_our_operator()
    return AS_OURS(y, x) if marked else as_ours(y, x)


@constant_when_compiled  # or the question would be a node between the norm and its activation
def may_hold_our_operator() -> bool:
    return not (is_exporting() or in_func_transform())
