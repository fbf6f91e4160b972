"""`nbnorm.batch_norm` and its backward as one node of torch's autograd."""

from __future__ import annotations

from inspect import unwrap
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .. import execution
from ..execution import NO_GRADIENTS
from ..kernels.arrays import as_array
from ..kernels.forms import laid_out_alike
from ..kernels.gpu.launch import or_without_cooperation
from ..kernels.places import element_strides
from ..kernels.problem import Mask, Statistics
from ..results import Saved
from . import repeats
from ._private import bare_apply
from .composed import composed_backward
from .dispatch import has_memory, in_memory, served, span_of, torch_is_watching

Tensors = tuple[Any, ...]  # x, weight, bias, running mean, running variance, counter, residual
Options = tuple[Any, ...]  # training, momentum, eps, activation, negative slope

# A launch that does not fit is retried from here, so that its repeat is kept under the retry's key.
run_forward, run_backward = unwrap(execution.run_forward), unwrap(execution.run_backward)


class Notes:
    """What a backward needs to know of its forward. All repeats of a call share one."""

    def __init__(self, saved: Saved, options: Options) -> None:
        self.layout, self.settings = saved._statistics.layout, saved._settings
        self.activation, self.negative_slope = options[3:]
        self.masked = saved._reserve is not None


@or_without_cooperation
def normalize(tensors: Tensors, options: Options) -> Tensor | None:
    """`nbnorm.batch_norm`'s y, with a gradient, or None if the call is one for torch.

    Call it only if not `torch_is_watching()`.
    """
    x, weight, bias, mean, var, counter, residual = tensors
    if found := repeats.find(tensors, options):
        repeat, addresses = found
        made, notes = repeat.run(addresses), repeat.notes
        if counter is not None:  # torch's batch norm does not count the running statistics
            increment_version(counter)
    elif served(x, weight, bias, mean, var, residual, options[0], options[2]):
        try:
            made, notes = _forward(tensors, options)
        except (TypeError, ValueError):
            _refuse_freed(tensors)
            raise
    else:
        return None
    return _attach(x, weight, bias, residual, made, notes) if torch.is_grad_enabled() else made[0]


def _refuse_freed(tensors: Tensors) -> None:
    """Other refusals are passed on to torch's batch norm, but this one would crash it."""
    names = "input", "weight", "bias", *execution.ARRAYS[4:]
    for name, tensor in zip(names, tensors, strict=True):
        if in_memory(tensor) and not has_memory(tensor, span_of(tensor)):
            held = tensor.untyped_storage().nbytes()
            raise RuntimeError(
                f"{name} has {held} bytes of storage, too few for its shape {tuple(tensor.shape)}; "
                "was it freed or offloaded?"
            ) from None


def _forward(tensors: Tensors, options: Options) -> tuple[list[Tensor], Notes]:
    """Like a repeat, it returns y, the table of statistics, and the mask if there is one."""
    (x, *others), (training, momentum, eps, activation, slope) = tensors, options
    y, saved, recipe = run_forward(
        (x, None, *others), (training, momentum, eps, 1, 0, 1, activation, slope), "auto"
    )
    notes = Notes(saved, options)
    repeats.keep(tensors, options, recipe and recipe._replace(notes=notes))
    mask = [saved._reserve.bits.native] if notes.masked else []
    return [y, saved._statistics.array.native, *mask], notes


class NbnormBatchNorm(torch.autograd.Function):  # type: ignore[misc]
    """Its forward only records work that has been started: the GPU need not wait for that."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        made: list[Tensor],
        notes: Notes,
    ) -> Tensor:
        ctx.table, ctx.notes = made[1], notes
        # Not a `Saved`: it would keep x alive behind the back of checkpointing and offloading.
        ctx.save_for_backward(
            x, weight, bias if notes.activation else None, made[2] if notes.masked else None
        )
        return made[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, bits = ctx.saved_tensors
        if not (torch.is_grad_enabled() or torch_is_watching()) and (
            gradients := _backward(ctx, dy, x, bits)
        ):
            return *gradients.values(), None, None
        saved, activation = _saved(ctx, x, bits), (ctx.notes.activation, ctx.notes.negative_slope)
        return *composed_backward(dy, x, weight, bias, saved, *activation), None, None


_attach = bare_apply(NbnormBatchNorm)  # calls under torch.func never come here


@or_without_cooperation
def _backward(ctx: Any, dy: Tensor, x: Tensor, bits: Tensor | None) -> dict[str, Any] | None:
    """The gradients by name, or None if our kernels cannot read dy."""
    tensors, options = (dy, x, ctx.table, bits), (ctx.notes, ctx.needs_input_grad)
    if found := repeats.find(tensors, options):
        repeat, addresses = found
        gradients = NO_GRADIENTS.copy()
        gradients.update(zip(repeat.notes, repeat.run(addresses), strict=False))
        return gradients
    if not in_memory(dy):
        return None
    wanted = ctx.notes.layout.working
    if not laid_out_alike(as_array(dy, "dy").form, wanted):
        # As after a pool or a sum. A call that makes a copy of its own cannot be repeated.
        dense = dy.new_empty_strided(wanted.shape, element_strides(wanted)).copy_(dy)
        return _backward(ctx, dense, x, bits)
    gradients, recipe = run_backward(dy, _saved(ctx, x, bits), None, None)
    repeats.keep(tensors, options, recipe)
    return gradients


def _saved(ctx: Any, x: Tensor, bits: Tensor | None) -> Saved:
    layout, settings = ctx.notes.layout, ctx.notes.settings
    if not any(ctx.needs_input_grad[1:3]):  # with frozen statistics too, that spares a reduction
        settings = settings._replace(weight=None, bias=None)
    statistics = Statistics(as_array(ctx.table, "statistics"), layout)
    mask = None if bits is None else Mask(as_array(bits, "mask"))
    return Saved(as_array(x, "x"), statistics, settings, mask, None)
