"""`nbnorm.batch_norm` and its backward as one node of torch's autograd."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..calls import ARRAYS, run_backward, run_forward
from ..kernels.passes import MASK
from ..kernels.pipeline.runner import MOST_PLANS
from ..kernels.tensor.array import as_array
from ..kernels.tensor.context import element_strides
from ..kernels.tensor.layout import laid_out_alike
from ..results import Saved, Settings
from . import fast_path
from ._private import bare_apply
from .dispatch import has_memory, in_memory, served, span_of, torch_is_watching
from .double_backward import differentiable_backward

Tensors = tuple[Any, ...]  # x, weight, bias, running mean, running variance, counter, residual
Options = tuple[Any, ...]  # training, momentum, eps, activation, negative slope


class Metadata:
    """What a backward needs to know of its forward. It is hashed by identity, for speed."""

    def __init__(self, settings: Settings, activation: str | None, negative_slope: float) -> None:
        self.settings, self.activation, self.negative_slope = settings, activation, negative_slope


_shared_metadata = lru_cache(maxsize=MOST_PLANS)(Metadata)  # the backward's plans are found by it


def normalize(tensors: Tensors, options: Options) -> Tensor | None:
    """`nbnorm.batch_norm`'s y, with a gradient, or None if the call is one for torch.

    Call it only if not `torch_is_watching()`.
    """
    x, weight, bias, mean, var, counter, residual = tensors
    if found := fast_path.run(tensors, options):
        if counter is not None:  # torch's batch norm does not count the running statistics
            increment_version(counter)
    elif served(x, weight, bias, mean, var, residual, options[0], options[2]):
        try:
            found = _forward(tensors, options)
        except (TypeError, ValueError):
            _refuse_freed(tensors)
            raise
    else:
        return None
    return _attach(x, weight, bias, residual, *found) if torch.is_grad_enabled() else found[0]["y"]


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


def _forward(tensors: Tensors, options: Options) -> tuple[dict[str, Tensor], Metadata]:
    """Like the fast path, it returns y, the statistics and any mask, by name."""
    (x, *others), (training, momentum, eps, activation, slope) = tensors, options
    y, saved, executable = run_forward(
        (x, None, *others), (training, momentum, eps, 1, 0, 1, activation, slope), "auto"
    )
    metadata = _shared_metadata(saved._settings, activation, slope)
    fast_path.keep(tensors, options, executable, metadata)
    reserve = {name: array.native for name, array in saved._reserve.items()}
    return {"y": y, "statistics": saved._statistics.native, **reserve}, metadata


class NbnormBatchNorm(torch.autograd.Function):  # type: ignore[misc]
    """Its forward only records work that has been started: the GPU need not wait for that."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        results: dict[str, Tensor],
        metadata: Metadata,
    ) -> Tensor:
        ctx.statistics, ctx.info = results["statistics"], metadata  # torch has `ctx.metadata`
        # Not a `Saved`: it would keep x alive behind the back of checkpointing and offloading.
        ctx.save_for_backward(x, weight, bias if metadata.activation else None, results.get(MASK))
        return results["y"]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, mask = ctx.saved_tensors
        if not (torch.is_grad_enabled() or torch_is_watching()) and (
            gradients := _backward(ctx, dy, x, mask)
        ):
            get = gradients.get
            return get("dx"), get("dweight"), get("dbias"), get("dresidual"), None, None
        saved, activation = _saved(ctx, x, mask), (ctx.info.activation, ctx.info.negative_slope)
        return *differentiable_backward(dy, x, weight, bias, saved, *activation), None, None


_attach = bare_apply(NbnormBatchNorm)  # calls under torch.func never come here


def _backward(ctx: Any, dy: Tensor, x: Tensor, mask: Tensor | None) -> dict[str, Any] | None:
    """The gradients by name, or None if our kernels cannot read dy."""
    tensors, options = (x, ctx.statistics, mask, dy), (ctx.info, ctx.needs_input_grad)
    if found := fast_path.run(tensors, options):
        return found[0]
    if not in_memory(dy):
        return None
    wanted = ctx.info.settings.view.working
    if not laid_out_alike(as_array(dy, "dy").layout, wanted):
        # As after a pool or a sum. A plan that makes a copy of its own has no fast path.
        dense = dy.new_empty_strided(wanted.shape, element_strides(wanted)).copy_(dy)
        return _backward(ctx, dense, x, mask)
    gradients, executable = run_backward(dy, _saved(ctx, x, mask), None, None)
    fast_path.keep(tensors, options, executable, None)
    return gradients


def _saved(ctx: Any, x: Tensor, mask: Tensor | None) -> Saved:
    settings = ctx.info.settings
    if not any(ctx.needs_input_grad[1:3]):  # with frozen statistics too, that spares a reduction
        settings = settings._replace(weight=None, bias=None)
    reserve = {} if mask is None else {MASK: as_array(mask, MASK)}
    return Saved(as_array(x, "x"), as_array(ctx.statistics, "statistics"), settings, reserve, None)
