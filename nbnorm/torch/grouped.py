"""Group and instance norm on either's kernels, with results that are alike in dtype and layout.

The result has x's dtype, under autocast too. It is channels-last if x is, and else contiguous.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .autograd import normalize
from .checkpoints import checkpointed, saving_like_ours
from .dispatch import in_memory

Epilogue = tuple[Any, str | None, float]  # the residual, the activation and its slope


def our_group_norm(
    x: Any, num_groups: Any, weight: Any, bias: Any, eps: Any, epilogue: Epilogue
) -> Tensor | None:
    """None if the call is one for torch. Call it only if not `torch_is_watching()`."""
    residual, *activation = epilogue
    if not (_taken(x, weight, bias) and _has_statistics(x, num_groups)):
        return None
    tensors = _in_a_usual_layout(x), weight, bias, None, None, None, residual
    return normalize(tensors, (True, 0.0, eps, *activation, "group", num_groups))


def our_instance_norm(
    x: Any, state: tuple[Any, ...], training: Any, momentum: Any, eps: Any, epilogue: Epilogue
) -> Tensor | None:
    """Likewise. `state` is the weight, the bias, the running mean and the running variance."""
    residual, *activation = epilogue
    if not (_taken(x, *state) and x.ndim > 2 and momentum is not None):
        return None
    if training and not _has_statistics(x, x.shape[1]):
        return None
    tensors = _in_a_usual_layout(x), *state, None, residual
    return normalize(tensors, (training, momentum, eps, *activation, "instance"))


def by_torch(run: Callable[[], Tensor], x: Any, weight: Any, bias: Any, training: Any) -> Tensor:
    """The result of `run`, which is torch's norm of these tensors, as our kernels would give it."""
    # torch saves a view or a copy of x, which pairing keeps alive. So pair only where we might run.
    paired = checkpointed(x) and (x.is_cpu or not training)
    y = saving_like_ours(run, x, weight, bias) if paired else run()
    if not isinstance(x, Tensor) or x.layout is not torch.strided or x.is_nested:
        return y
    y = y.to(x.dtype)
    if not _channels_last(x):
        return y.contiguous()
    if _channels_last(y):
        return y
    # This makes dy contiguous. torch's instance norm misreads a channels-last one of one sample.
    y = y.flatten().view(y.shape)
    return y.movedim(1, -1).contiguous().movedim(-1, 1)


def _taken(x: Any, *per_channel: Any) -> bool:
    """torch refuses parameters that are not flat, or of two dtypes."""
    given = [each for each in per_channel if each is not None]
    return (
        in_memory(x)
        and x.ndim > 1
        and all(in_memory(each) and each.ndim == 1 for each in given)
        and len({each.dtype for each in given}) < 2
    )


def _has_statistics(x: Tensor, groups: Any) -> bool:
    """Our functions refuse a group of one value."""
    return x.numel() > x.shape[0] * groups


def _channels_last(x: Tensor) -> bool:
    """Of any rank. torch's own test knows two, and does not work under vmap."""
    return not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


def _in_a_usual_layout(x: Tensor) -> Tensor:
    return x if _channels_last(x) else x.contiguous()
