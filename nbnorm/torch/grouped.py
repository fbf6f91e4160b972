"""Group and instance norm on either's kernels, with results that are alike in dtype and layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._private import constant_when_compiled, in_func_transform, is_exporting
from .autograd import normalize, replayed
from .checkpoints import checkpointed, saving_like_ours
from .dispatch import in_memory
from .fused_operator import AS_OURS
from .layouts import as_ours, in_a_usual_layout

Epilogue = tuple[Any, str | None, float]  # the residual, the activation and its slope


def our_group_norm(
    x: Any, num_groups: Any, weight: Any, bias: Any, eps: Any, epilogue: Epilogue
) -> Tensor | None:
    """None if the call is one for torch. Call it only if not `torch_is_watching()`."""
    residual, activation, slope = epilogue
    tensors = x, weight, bias, None, None, None, residual
    options = True, 0.0, eps, activation, slope, "group", num_groups
    if (y := replayed(tensors, options)) is not None:
        return y
    if not (_taken(x, weight, bias) and _has_statistics(x, num_groups)):
        return None
    return normalize((in_a_usual_layout(x), *tensors[1:]), options)


def our_instance_norm(
    x: Any, state: tuple[Any, ...], training: Any, momentum: Any, eps: Any, epilogue: Epilogue
) -> Tensor | None:
    """Likewise. `state` is the weight, the bias, the running mean and the running variance."""
    residual, activation, slope = epilogue
    tensors = x, *state, None, residual
    options = training, momentum, eps, activation, slope, "instance"
    if (y := replayed(tensors, options)) is not None:
        return y
    if not (_taken(x, *state) and x.ndim > 2 and momentum is not None):
        return None
    if training and not _has_statistics(x, x.shape[1]):
        return None
    return normalize((in_a_usual_layout(x), *tensors[1:]), options)


def by_torch(run: Callable[[], Tensor], x: Any, weight: Any, bias: Any) -> Tensor:
    """The result of `run`, which is torch's norm of these tensors, as our kernels would give it."""
    y = saving_like_ours(run, x, weight, bias) if checkpointed(x) else run()
    if not isinstance(x, Tensor) or x.layout is not torch.strided or x.is_nested:
        return y
    marked = is_dynamo_compiling() and type(x) is Tensor and _may_hold_our_operator()
    return AS_OURS(y, x) if marked else as_ours(y, x)


@constant_when_compiled  # or the question would be a node between the norm and its activation
def _may_hold_our_operator() -> bool:
    return not (is_exporting() or in_func_transform())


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
