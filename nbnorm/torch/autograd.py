"""`nbnorm.batch_norm` and its backward as one node of torch's autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..execution import NO_GRADIENTS, run_backward, run_forward
from ..kernels.arrays import as_array
from ..kernels.problem import Mask, Statistics
from ..replay import Key
from ..results import Saved
from . import repeats
from .composed import composed_backward
from .dispatch import in_memory, served, torch_is_watching

Tensors = tuple[Any, ...]  # x, weight, bias, running mean, running variance, counter, residual
Options = tuple[Any, ...]  # training, momentum, eps, activation, negative slope
Call = tuple[Tensors, Options, Key | None, list[int], repeats.Repeat | None]


def normalize(tensors: Tensors, options: Options) -> Tensor | None:
    """`nbnorm.batch_norm`'s y, with a gradient, or None if the call is one for torch."""
    if torch_is_watching():
        return None
    key, addresses = repeats.identify(tensors, options)
    repeat = repeats.find(key)
    x, weight, bias, mean, var, _, residual = tensors
    if repeat is None and not served(x, weight, bias, mean, var, options[0], options[2]):
        return None
    call = tensors, options, key, addresses, repeat
    if torch.is_grad_enabled():
        return _apply(x, weight, bias, residual, call)
    return _forward(*call)[0]


def _forward(
    tensors: Tensors,
    options: Options,
    key: Key | None,
    addresses: list[int],
    repeat: repeats.Repeat | None,
) -> tuple[Tensor, Tensor, Tensor | None, Any]:
    """y, the table of statistics, the mask, and the layout and settings."""
    if repeat is not None:
        made, (layout, settings, masked) = repeat.run(addresses), repeat.notes
        return made[0], made[1], made[2] if masked else None, (layout, settings)
    (x, *others), (training, momentum, eps, activation, slope) = tensors, options
    options = training, momentum, eps, 1, 0, 1, activation, slope
    y, saved, recipe = run_forward((x, None, *others), options, "auto")
    repeats.keep(key, recipe, x)
    statistics, bits = saved._statistics, saved._reserve and saved._reserve.bits.native
    return y, statistics.array.native, bits, (statistics.layout, saved._settings)


class NbnormBatchNorm(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        call: Call,
    ) -> Tensor:
        y, ctx.table, bits, ctx.notes = _forward(*call)
        ctx.activation = activation = call[1][3:]
        # Not a `Saved`: it would keep x alive behind the back of checkpointing and offloading.
        ctx.save_for_backward(x, weight, bias if activation[0] else None, bits)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, bits = ctx.saved_tensors
        if not (torch.is_grad_enabled() or torch_is_watching()):
            options = ctx.notes, ctx.needs_input_grad
            key, addresses = repeats.identify((dy, x, ctx.table, bits), options)
            if repeat := repeats.find(key):
                gradients = NO_GRADIENTS.copy()
                gradients.update(zip(repeat.notes, repeat.run(addresses), strict=False))
                return *gradients.values(), None
            if in_memory(dy):
                gradients, recipe = run_backward(dy, _saved(ctx, x, bits), None, None)
                repeats.keep(key, recipe, x)
                return *gradients.values(), None
        return *composed_backward(dy, x, weight, bias, _saved(ctx, x, bits), *ctx.activation), None


# `Function.apply` less its preparations for torch.func, whose calls never come here.
_apply = super(torch.autograd.Function, NbnormBatchNorm).apply


def _saved(ctx: Any, x: Tensor, bits: Tensor | None) -> Saved:
    layout, settings = ctx.notes
    if not any(ctx.needs_input_grad[1:3]):  # with frozen statistics too, that spares a reduction
        settings = settings._replace(weight=None, bias=None)
    statistics = Statistics(as_array(ctx.table, "statistics"), layout)
    mask = None if bits is None else Mask(as_array(bits, "mask"))
    return Saved(as_array(x, "x"), statistics, settings, mask, None)
