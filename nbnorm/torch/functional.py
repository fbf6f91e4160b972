"""`torch.nn.functional.batch_norm` on our kernels."""

from functools import partial

import torch
from torch import Tensor

from .autograd import normalize
from .checkpoints import checkpointed, saving_like_ours
from .dispatch import torch_is_watching, warn_of_refusal


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Takes the arguments of `torch.nn.functional.batch_norm`, and raises its errors."""
    refusal = None
    if momentum is not None and not torch_is_watching():
        tensors = input, weight, bias, running_mean, running_var, None, None
        try:
            if (y := normalize(tensors, (training, momentum, eps, None, 0.0))) is not None:
                return y
        except (TypeError, ValueError) as error:  # nothing is written yet; torch words the error
            refusal = str(error)
    arguments = input, running_mean, running_var, weight, bias, training, momentum, eps
    if checkpointed(input):
        run = partial(torch.nn.functional.batch_norm, *arguments)
        y = saving_like_ours(run, input, weight, bias)
    else:
        y = torch.nn.functional.batch_norm(*arguments)
    if refusal is not None:
        warn_of_refusal(refusal)
    return y
