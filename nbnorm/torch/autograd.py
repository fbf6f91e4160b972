"""A norm and its backward as one node of torch's autograd."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from ..calls import ARRAYS, run_backward, run_forward
from ..kernels.passes import MASK
from ..kernels.pipeline.runner import MOST_PLANS, Executable
from ..kernels.tensor.array import as_array
from ..kernels.tensor.context import element_strides
from ..kernels.tensor.layout import laid_out_alike
from ..results import Saved, Settings
from . import fast_path
from ._private import bare_apply, call_backward_directly, increment_versions
from .dispatch import has_memory, in_memory, served, span_of, torch_is_watching
from .double_backward import differentiable_backward
from .replay import Arguments

Tensors = tuple[Any, ...]  # x, weight, bias, running mean, running variance, counter, residual
Options = tuple[Any, ...]  # training, momentum, eps, activation, slope; any other norm, its groups
Results = tuple[Any, ...]  # those that `FORWARD` names, then the `Metadata`

FORWARD, GRADIENTS = ("y", "statistics", MASK), ("dx", "dweight", "dbias", "dresidual")


class Metadata:
    """What a backward needs to know of its forward. It is hashed by identity, for speed."""

    def __init__(self, settings: Settings, activation: str | None, negative_slope: float) -> None:
        self.settings, self.activation, self.negative_slope = settings, activation, negative_slope


_shared_metadata = lru_cache(maxsize=MOST_PLANS)(Metadata)  # the backward's plans are found by it


def normalize(tensors: Tensors, options: Options) -> Tensor | None:
    """The norm's y, with a gradient, or None if the call is one for torch.

    Call it only if not `torch_is_watching()`.
    """
    if (y := replayed(tensors, options)) is not None:
        return y
    x, weight, bias, mean, var, _, residual = tensors
    if not served(x, weight, bias, mean, var, residual, options[0], options[2]):
        return None
    try:
        results, executable = first_forward(tensors, options)
    except (TypeError, ValueError):
        _refuse_freed(tensors)
        raise
    fast_path.keep((options, x.shape), tensors, executable, FORWARD, results[-1])
    return _attach(x, weight, bias, residual, results) if is_grad_enabled() else results[0]


def replayed(tensors: Tensors, options: Options) -> Tensor | None:
    """`normalize`, if it has had a call like this one. That has passed its caller's checks."""
    x, weight, bias, mean, var, counter, residual = tensors
    try:
        key = options, x.shape
    except (AttributeError, RuntimeError):  # no tensor, or a nested one
        return None
    if not (results := fast_path.run(key, tensors)):
        return None
    if counter is not None:  # torch's batch norm does not count the running statistics
        increment_versions((counter,))
    elif mean is not None and options[0] and options[-1] == "instance":  # its instance norm does
        increment_versions((mean, var))
    return _attach(x, weight, bias, residual, results) if is_grad_enabled() else results[0]


def _refuse_freed(tensors: Tensors) -> None:
    """Other refusals are passed on to torch's batch norm, but this one would crash it."""
    names = "input", "weight", "bias", *ARRAYS[4:]
    for name, tensor in zip(names, tensors, strict=True):
        if in_memory(tensor) and not has_memory(tensor, span_of(tensor)):
            held = tensor.untyped_storage().nbytes()
            raise RuntimeError(
                f"{name} has {held} bytes of storage, too few for its shape {tuple(tensor.shape)}; "
                "was it freed or offloaded?"
            ) from None


def first_forward(tensors: Tensors, options: Options) -> tuple[Results, Executable]:
    (x, *others), (training, momentum, eps, activation, slope, *norm) = tensors, options
    y, saved, executable = run_forward(
        (x, None, *others), (training, momentum, eps, 1, 0, 1, activation, slope, *norm), "auto"
    )
    settings = saved._settings
    if not any(each is not None and each.requires_grad for each in others[:2]):
        # With frozen statistics too, that spares the backward a reduction.
        settings = settings._replace(weight=None, bias=None)
    metadata = _shared_metadata(settings, activation, slope)
    mask = saved._reserve[MASK].native if MASK in saved._reserve else None
    return (y, saved._statistics.native, mask, metadata), executable


class NbnormBatchNorm(torch.autograd.Function):  # type: ignore[misc]
    """Its forward only records work that has been started: the GPU need not wait for that."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        results: Results,
    ) -> Tensor:
        y, statistics, mask, metadata = results
        ctx.statistics, ctx.info = statistics, metadata  # torch has `ctx.metadata`
        # Not a `Saved`: it would keep x alive behind the back of checkpointing and offloading.
        ctx.save_for_backward(x, weight, bias if metadata.activation else None, mask)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, mask = ctx.saved_tensors
        if not (is_grad_enabled() or torch_is_watching()):
            arguments = x, ctx.statistics.data_ptr(), mask, dy
            if gradients := fast_path.run(ctx.info, arguments):
                return gradients
            if in_memory(dy):
                return first_backward(ctx.info, arguments, _saved(ctx, x, mask))
        saved, activation = _saved(ctx, x, mask), (ctx.info.activation, ctx.info.negative_slope)
        return *differentiable_backward(dy, x, weight, bias, saved, *activation), None


call_backward_directly(NbnormBatchNorm)
_attach = bare_apply(NbnormBatchNorm)  # calls under torch.func never come here


def first_backward(key: Any, arguments: Arguments, saved: Saved) -> tuple[Any, ...]:
    """The `GRADIENTS` and a None, for arguments that have no fast path: x, table, mask and dy."""
    dy, wanted = arguments[-1], saved._settings.view.working
    if not laid_out_alike(as_array(dy, "dy").layout, wanted):
        # As after a pool or a sum. A plan that makes a copy of its own has no fast path.
        dy = dy.new_empty_strided(wanted.shape, element_strides(wanted)).copy_(dy)
        if found := fast_path.run(key, arguments := (*arguments[:-1], dy)):
            return found
    gradients, executable = run_backward(dy, saved, None, None)
    fast_path.keep(key, arguments, executable, GRADIENTS, None)
    return *(gradients[name] for name in GRADIENTS), None


def _saved(ctx: Any, x: Tensor, mask: Tensor | None) -> Saved:
    settings = ctx.info.settings
    reserve = {} if mask is None else {MASK: as_array(mask, MASK)}
    return Saved(as_array(x, "x"), as_array(ctx.statistics, "statistics"), settings, reserve, None)
