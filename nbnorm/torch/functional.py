"""`torch.nn.functional.batch_norm` on our kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..kernels import checks
from .autograd import normalize
from .checkpoints import checkpointed, saving_like_ours
from .dispatch import torch_is_watching, warn_of_refusal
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
        >>> x = torch.tensor([[1.0], [3.0]])
        >>> batch_norm(x, None, None, training=True, activation="relu").round().tolist()
        [[0.0], [1.0]]
    """
    arguments = input, running_mean, running_var, weight, bias, training, momentum, eps
    if activation is None and residual is None:
        return _unfused(*arguments)
    checks.activation(activation, negative_slope, after_residual=False)
    activate = Activation(activation, negative_slope)
    if (
        momentum is not None
        and (residual is None or activate.takes_residual)
        and not (torch_is_watching() or checkpointed(input))
    ):
        tensors = input, weight, bias, running_mean, running_var, None, residual
        try:
            if (y := normalize(tensors, (training, momentum, eps, *activate))) is not None:
                return y
        except (TypeError, ValueError):  # the unfused call will meet it again, and report it
            pass
    y = _unfused(*arguments)
    return activate(y if residual is None else y + residual)


def _unfused(*arguments: Any) -> Tensor:
    x, running_mean, running_var, weight, bias, training, momentum, eps = arguments
    refusal = None
    if momentum is not None and not torch_is_watching():
        tensors = x, weight, bias, running_mean, running_var, None, None
        try:
            if (y := normalize(tensors, (training, momentum, eps, None, 0.0))) is not None:
                return y
        except (TypeError, ValueError) as error:  # nothing is written yet; torch words the error
            refusal = str(error)
    run = partial(torch.nn.functional.batch_norm, *arguments)
    y = saving_like_ours(run, x, weight, bias) if checkpointed(x) else run()
    if refusal is not None:
        warn_of_refusal(refusal)
    return y
