"""The norms of `torch.nn.functional` on our kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from ..kernels import checks
from .autograd import normalize
from .checkpoints import checkpointed, saving_like_ours
from .dispatch import torch_is_watching, warn_of_refusal
from .grouped import Epilogue, by_torch, our_group_norm, our_instance_norm
from .spellings import Activation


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

    def ours(epilogue: Epilogue) -> Tensor | None:
        tensors = input, weight, bias, running_mean, running_var, None, epilogue[0]
        options = training, momentum, eps, *epilogue[1:]
        return None if momentum is None else normalize(tensors, options)

    def torchs() -> Tensor:
        run = partial(functional.batch_norm, *arguments)
        return saving_like_ours(run, input, weight, bias) if checkpointed(input) else run()

    return _fused(_Ways("batch", ours, torchs), input, residual, activation, negative_slope)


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
    arguments = input, num_groups, weight, bias, eps
    run = partial(functional.group_norm, *arguments)
    torchs = partial(by_torch, run, input, weight, bias)
    ways = _Ways("group", partial(our_group_norm, *arguments), torchs)
    return _fused(ways, input, residual, activation, negative_slope)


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
    running, options = (running_mean, running_var), (use_input_stats, momentum, eps)
    run = partial(functional.instance_norm, input, *running, weight, bias, *options)
    torchs = partial(by_torch, run, input, weight, bias)
    ours = partial(our_instance_norm, input, (weight, bias, *running), *options)
    return _fused(_Ways("instance", ours, torchs), input, residual, activation, negative_slope)


class _Ways(NamedTuple):
    """Of making one call."""

    norm: str
    ours: Callable[[Epilogue], Tensor | None]  # None if it is one for torch
    torchs: Callable[[], Tensor]


def _fused(ways: _Ways, x: Any, residual: Any, activation: Any, negative_slope: Any) -> Tensor:
    if activation is None and residual is None:
        return _unfused(ways)
    checks.activation(activation, negative_slope, after_residual=False)
    chosen = Activation(activation, negative_slope)
    fusable = residual is None or chosen.takes_residual
    if fusable and not (torch_is_watching() or checkpointed(x)):
        try:
            if (y := ways.ours((residual, *chosen))) is not None:
                return y
        except (TypeError, ValueError):  # the unfused call will meet it again, and report it
            pass
    y = _unfused(ways)
    return chosen.apply(y if residual is None else y + residual)


def _unfused(ways: _Ways) -> Tensor:
    refusal = None
    if not torch_is_watching():
        try:
            if (y := ways.ours((None, None, 0.0))) is not None:
                return y
        except (TypeError, ValueError) as error:  # nothing is written yet; torch words the error
            refusal = str(error)
    y = ways.torchs()
    if refusal is not None:
        warn_of_refusal(ways.norm, refusal)
    return y
