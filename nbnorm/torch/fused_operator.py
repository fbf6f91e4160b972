"""A norm by its input's statistics, with its add and activation, as a compiled graph's operator.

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
from . import fast_path, layouts
from .autograd import FORWARD, first_backward, first_forward
from .operators import digest

EACH_CHANNEL = 0  # as `groups`, for instance norm. None is for batch norm

_ARGUMENTS = (
    "Tensor x, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
    "Tensor(c!)? counter, Tensor? residual, float? momentum, float eps, int? groups, "
    "str? activation, float negative_slope"
)
_BACKWARD_ARGUMENTS = (
    "Tensor dy, Tensor x, Tensor table, int? groups, str? activation, float negative_slope"
)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """y, and the table of statistics."""
    x, tensors, options = arguments[0], arguments[:7], arguments[7:]
    key = "forward", options, x.shape
    if results := fast_path.run(key, tensors):
        return results[:2]
    momentum, eps, groups, *activation = options
    options = True, momentum, eps, *activation, *_norm(groups)
    results, executable = first_forward(tensors, options)
    if (y := _laid_out_like(x, results[0])) is results[0]:
        fast_path.keep(key, tensors, executable, FORWARD, None)
    return y, results[1]


def _backward(
    dy: Tensor, x: Tensor, table: Tensor, groups: int | None, activation: str | None, slope: float
) -> tuple[Tensor, ...]:
    """The parameters' gradients have the table's dtype; autograd rounds them to their own."""
    key, arguments = ("backward", groups, activation, slope, x.shape), (x, table, None, dy)
    if not (gradients := fast_path.run(key, arguments)):
        source, view = (
            checks.tensor(x, 1) if groups is None else checks.grouped(x, 1, *_norm(groups))
        )
        statistics = as_array(table, "table")
        row = row_major((view.channels,), statistics.layout.dtype)
        settings = Settings(view, row, row, True, 0, 0.0, activations(slope)[activation])
        gradients = first_backward(key, arguments, Saved(source, statistics, settings, {}, None))
    return _laid_out_like(x, gradients[0]), gradients[1], gradients[2]


def _norm(groups: int | None) -> tuple[str, int | None]:
    if groups is None:
        return "batch", None
    return ("instance", None) if groups == EACH_CHANNEL else ("group", groups)


def _laid_out_like(x: Tensor, result: Tensor) -> Tensor:
    """The compiler was promised `empty_like`'s strides, which as a rule are the pipeline's."""
    if result.stride() == x.stride():
        return result
    like = torch.empty_like(x)
    strides = zip(x.shape, like.stride(), result.stride(), strict=True)
    return result if all(n == 1 or a == b for n, a, b in strides) else like.copy_(result)


def _forward_results(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    (samples, columns), groups = x.shape[:2], others[-3]
    if groups == EACH_CHANNEL:
        columns = samples * columns
    elif groups is not None:
        columns = torch.sym_max(columns, samples * groups)
    shape = STATISTICS_ROWS, statistics_pitch(columns)
    return torch.empty_like(x), x.new_empty(shape, dtype=torch.promote_types(x.dtype, torch.float))


def _backward_results(dy: Tensor, x: Tensor, table: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(x), table.new_empty(x.shape[1]), table.new_empty(x.shape[1])


class NbnormFusedNorm(torch.autograd.Function):  # type: ignore[misc]
    """The compiler traces it away, and leaves the two operators."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, *_, residual, _, _, ctx.groups, ctx.activation, ctx.slope = arguments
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
        activation = None if ctx.adds else ctx.activation
        gradients = _BACKWARD(dy, x, table, ctx.groups, activation, ctx.slope)
        every = *gradients, None, None, None, dy, None, None, None, None, None
        wanted = zip(every, ctx.needs_input_grad, strict=True)
        return tuple(gradient if needed else None for gradient, needed in wanted)


def _define(name: str, schema: str, function: Any, fake: Any = None) -> Any:
    """By `Library`, since `custom_op` costs the host 5 to 12 microseconds more on each call."""
    name = f"{name}_{digest(__file__, layouts.__file__)}"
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
FUSED = _define("fused_norm", f"({_ARGUMENTS}) -> Tensor", NbnormFusedNorm.apply)
# One node, by which our back end knows a converted layer. Any other traces it away.
AS_OURS = _define("as_ours", "(Tensor y, Tensor x) -> Tensor", layouts.as_ours)
