"""A training batch norm with its add and activation, as an operator that a compiled graph can hold.

Inductor lays tensors out as its convolutions like, and would copy round an operator that asked for
the traced strides. These take any, so no layout may be assumed from the forward to the backward.
The sign mask does assume one, and is not used: Inductor takes an add's activation back, in the
kernel that sums the gradients which meet there. That moves no more bytes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..kernels import checks
from ..kernels.formulas.activations import activations
from ..kernels.formulas.structs import STATISTICS_ROWS
from ..kernels.jobs import statistics_pitch
from ..kernels.tensor.array import as_array
from ..kernels.tensor.layout import row_major
from ..results import Saved, Settings
from . import fast_path
from .autograd import FORWARD, first_backward, first_forward
from .operators import digest

_ARGUMENTS = (
    "Tensor x, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
    "Tensor(c!)? counter, Tensor? residual, float? momentum, float eps, "
    "str? activation, float negative_slope"
)
_BACKWARD_ARGUMENTS = "Tensor dy, Tensor x, Tensor table, str? activation, float negative_slope"


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """y, and the table of statistics."""
    x, tensors, options = arguments[0], arguments[:7], (True, *arguments[7:])
    key = "forward", options, x.shape
    if results := fast_path.run(key, tensors):
        return results[:2]
    results, executable = first_forward(tensors, options)
    if (y := _laid_out_like(x, results[0])) is results[0]:
        fast_path.keep(key, tensors, executable, FORWARD, None)
    return y, results[1]


def _backward(
    dy: Tensor, x: Tensor, table: Tensor, activation: str | None, negative_slope: float
) -> tuple[Tensor, ...]:
    """The parameters' gradients have the table's dtype; autograd rounds them to their own."""
    key, arguments = ("backward", activation, negative_slope, x.shape), (x, table, None, dy)
    if not (gradients := fast_path.run(key, arguments)):
        (source, view), statistics = checks.tensor(x, 1), as_array(table, "table")
        row = row_major((view.channels,), statistics.layout.dtype)
        settings = Settings(view, row, row, True, 0, 0.0, activations(negative_slope)[activation])
        gradients = first_backward(key, arguments, Saved(source, statistics, settings, {}, None))
    return _laid_out_like(x, gradients[0]), gradients[1], gradients[2]


def _laid_out_like(x: Tensor, result: Tensor) -> Tensor:
    """The compiler was promised `empty_like`'s strides, which as a rule are the pipeline's."""
    if result.stride() == x.stride():
        return result
    like = torch.empty_like(x)
    strides = zip(x.shape, like.stride(), result.stride(), strict=True)
    return result if all(n == 1 or a == b for n, a, b in strides) else like.copy_(result)


def _forward_results(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    shape = STATISTICS_ROWS, statistics_pitch(x.shape[1])
    return torch.empty_like(x), x.new_empty(shape, dtype=torch.promote_types(x.dtype, torch.float))


def _backward_results(dy: Tensor, x: Tensor, table: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(x), table.new_empty(x.shape[1]), table.new_empty(x.shape[1])


class NbnormFusedBatchNorm(torch.autograd.Function):  # type: ignore[misc]
    """The compiler traces it away, and leaves the two operators."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, *_, residual, _, _, ctx.activation, ctx.slope = arguments
        y, table = _FORWARD(*arguments)
        ctx.adds = residual is not None
        ctx.save_for_backward(x, table, y <= 0 if ctx.adds and ctx.activation else None)
        return y

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, table, below = ctx.saved_tensors
        if below is not None:
            dy = torch.where(below, dy * ctx.slope if ctx.slope else 0, dy)
        gradients = _BACKWARD(dy, x, table, None if ctx.adds else ctx.activation, ctx.slope)
        every = *gradients, None, None, None, dy, None, None, None, None
        wanted = zip(every, ctx.needs_input_grad, strict=True)
        return tuple(gradient if needed else None for gradient, needed in wanted)


def _define(name: str, schema: str, function: Any, fake: Any = None) -> Any:
    """By `Library`, since `custom_op` costs the host 5 to 12 microseconds more on each call."""
    name = f"{name}_{digest(__file__)}"
    _LIBRARY.define(f"{name}{schema}", tags=[torch.Tag.flexible_layout])
    _LIBRARY.impl(name, function, f"Composite{'Explicit' if fake else 'Implicit'}Autograd")
    if fake:
        torch.library.register_fake(f"nbnorm::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.nbnorm, name).default


_LIBRARY = torch.library.Library("nbnorm", "FRAGMENT")
_FORWARD = _define(
    "fused_forward", f"({_ARGUMENTS}) -> (Tensor, Tensor)", _forward, _forward_results
)
_BACKWARD = _define(
    "fused_backward",
    f"({_BACKWARD_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _backward,
    _backward_results,
)
FUSED = _define("fused_batch_norm", f"({_ARGUMENTS}) -> Tensor", NbnormFusedBatchNorm.apply)
