"""`torch.ops.nbnorm.batch_norm`, which changes no argument. Frozen layers compile to it."""

import hashlib
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..functional import batch_norm, batch_norm_backward
from ..kernels import checks
from ..kernels.formulas.structs import M2, MEAN, STATISTICS_ROWS
from ..kernels.jobs import statistics_pitch
from ..kernels.tensor.array import as_array
from ..kernels.tensor.layout import row_major
from ..results import Saved, Settings


def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """It writes to no argument, or it could have no derivative."""
    y, table = _forward_results(x)
    training = mean is None
    _, saved = batch_norm(
        x, weight, bias, running_mean=mean, running_var=var, training=training, eps=eps, out=y
    )
    table.copy_(saved._statistics.native[:, : x.shape[1]])
    if not training:
        table[M2] = 0
    return y, table


def _backward(dy: Tensor, x: Tensor, table: Tensor, training: bool) -> tuple[Tensor, ...]:
    """The parameters' gradients have the table's dtype; autograd rounds them to their own."""
    source, layout = checks.tensor(x, 1)
    statistics = as_array(table.contiguous(), "table")
    row = row_major((layout.channels,), statistics.layout.dtype)
    saved = Saved(source, statistics, Settings(layout, row, row, training, ddof=0), {}, None)
    gradients = batch_norm_backward(dy, saved, out=torch.empty_like(x))
    return gradients.dx, gradients.dweight, gradients.dbias


def _forward_results(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    real = torch.promote_types(x.dtype, torch.float32)
    return torch.empty_like(x), x.new_empty((STATISTICS_ROWS, x.shape[1]), dtype=real)


def _backward_results(dy: Tensor, x: Tensor, table: Tensor, training: bool) -> tuple[Tensor, ...]:
    return torch.empty_like(x), table.new_empty(x.shape[1]), table.new_empty(x.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, _, _, mean, _, _ = inputs
    ctx.training = mean is None
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(x, output[1])


def _differentiate(backward: Any, ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    gradients = backward(dy, *ctx.saved_tensors, ctx.training)
    wanted = zip(gradients, ctx.needs_input_grad, strict=False)
    return *(gradient if needed else None for gradient, needed in wanted), None, None, None


def _define(suffix: str) -> Any:
    """Registers both operators, and returns the forward."""
    forward_name, backward_name = f"batch_norm{suffix}", f"batch_norm_backward{suffix}"
    torch.library.custom_op(
        f"nbnorm::{backward_name}",
        _backward,
        mutates_args=(),
        schema="(Tensor dy, Tensor x, Tensor table, bool training) -> (Tensor, Tensor, Tensor)",
    ).register_fake(_backward_results)
    forward = torch.library.custom_op(f"nbnorm::{forward_name}", _forward, mutates_args=())
    forward.register_fake(_forward_results)
    differentiate = partial(_differentiate, getattr(torch.ops.nbnorm, backward_name))
    forward.register_autograd(differentiate, setup_context=_save)
    return getattr(torch.ops.nbnorm, forward_name)


def digest(*paths: str) -> str:
    """Of all that a compiled graph takes in: an operator's files, and the layout of the table."""
    layout = repr((MEAN, M2, STATISTICS_ROWS, statistics_pitch(1))).encode()
    sources = b"".join(Path(path).read_bytes() for path in paths)
    return hashlib.sha256(sources + layout).hexdigest()[:12]


# Inductor's cache knows an operator only by its name, and would outlive a change to its fake or
# its backward. So the layers call a name that changes with them.
VERSIONED = _define(f"_{digest(__file__)}")
_define("")
