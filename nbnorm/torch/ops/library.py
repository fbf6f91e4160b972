"""The norms as torch operators, for a compiled graph. None of them writes to an argument.

Inductor treats a buffer that such an operator has written as the operator's result: it drops later
copies of it, and saves it for a recomputation. So `NORM` returns the new running statistics, and
the graph stores them with torch's own operators.

Inductor lays tensors out as its convolutions like, and would copy round an operator that asked for
the traced strides. These take any, so no layout may be assumed from the forward to the backward.
The sign mask does assume one, and is not used: Inductor takes an add's activation back, in the
kernel that sums the gradients which meet there. That moves no more bytes.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ...calls import view_of
from ...kernels import convolution
from ...kernels.formulas.activations import activations
from ...kernels.formulas.structs import COUNT, INVSTD, M2, MEAN, STATISTICS_ROWS, Moments, Sums
from ...kernels.jobs import statistics_pitch
from ...kernels.tensor.array import as_array
from ...kernels.tensor.layout import row_major
from ...results import Settings
from ...spec import NormSpec, Operands
from .._private import never_recomputed
from . import depthwise
from .double_backward import differentiable_backward, without_a_derivative
from .launches import ForwardInfo, first_backward, first_forward, replay
from .layouts import as_ours, laid_out_like
from .ranks import ALONE, first_input_gradients, first_sums, own_moments, traceable_gather
from .recomputation import NbnormStandIn, recomputed, saved_sum
from .schema import GRADIENT_OPERANDS, OPERANDS, RANKS, SPEC, pack, unpack


def _norm(*arguments: Any) -> list[Tensor]:
    """y; the new running mean and variance, if this call updates them; and the table."""
    spec, operands = unpack(arguments)
    read = operands._replace(running_mean=None, running_var=None) if spec.training else operands
    y, table = NbnormCompiledNorm.apply(*pack(spec._replace(momentum=0.0), read))
    if not spec.training or operands.running_mean is None:
        return [y, table]
    x, momentum = operands.x, spec.momentum or 0.0
    # Instance norm tracks the average of its samples' statistics.
    samples, channels = x.shape[0] if spec.norm == "instance" else 1, x.shape[1]
    rows = (table[row][: samples * channels].view(samples, channels) for row in (MEAN, M2))
    mean, m2 = (row.mean(0) for row in rows)
    count = table[COUNT][:channels] if spec.ranks else x.numel() // (samples * channels)
    results = [y]
    for old, new in (operands.running_mean, mean), (operands.running_var, m2 / (count - 1)):
        with never_recomputed():  # for the same reason as `saved_sum`
            blended = (1 - momentum) * (old := old.to(new.dtype)) + momentum * new
            results.append(torch.where(count > 1, blended, old) if spec.ranks else blended)
    return [*results, table]


class NbnormCompiledNorm(torch.autograd.Function):  # type: ignore[misc]
    """The compiler traces it away, and leaves the forward's and the backward's operators."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        spec, operands = unpack(arguments)
        local = spec._replace(ranks=None)
        if spec.ranks:
            own = _MOMENTS(*pack(local, operands._replace(residual=None)))
            operands = operands._replace(totals=traceable_gather(own, spec.ranks))
        y, table = _FORWARD(*pack(local, operands))
        below = y <= 0 if operands.residual is not None and spec.activation else None
        ctx.spec, ctx.filters = spec, operands.filters  # the table has their values
        ctx.save_for_backward(operands.x, operands.weight, operands.bias, table, below)
        ctx.mark_non_differentiable(table)
        return y, table

    @staticmethod
    def backward(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias, table, below), spec = ctx.saved_tensors, ctx.spec
        if ctx.filters is not None:
            operands = Operands(x, weight, bias, filters=ctx.filters)
            return _wanted(ctx, _through_a_convolution(spec, operands, table, dy))
        if below is not None:
            dy = torch.where(below, dy * spec.negative_slope if spec.negative_slope else 0, dy)
            spec = spec._replace(activation=None, negative_slope=0.0)
        if spec.ranks:
            with torch.no_grad():
                gradients = _joint_backward(spec, dy, x, table, ctx.needs_input_grad[0])
            if torch.is_grad_enabled():
                gradients = without_a_derivative(gradients, (dy, x, weight))
        elif torch.is_grad_enabled():
            gradients = differentiable_backward(spec, Operands(x, weight, bias), table, dy)
        else:
            gradients = _BACKWARD(dy, x, table, *spec[: len(SPEC)])
        dx, dweight, dbias = gradients
        return _wanted(ctx, Operands(dx, dweight, dbias, residual=dy))


def _through_a_convolution(
    spec: NormSpec, operands: Operands, table: Tensor, dy: Tensor
) -> Operands:
    """The gradients, each in its operand's place."""
    if torch.is_grad_enabled():
        *gradients, dfilters = depthwise.in_torchs_operators(spec, operands, table, dy)
    else:
        filters = operands.filters  # the graph must not keep them, since they may change
        like = table.new_empty_strided(filters.shape, filters.stride(), dtype=filters.dtype)
        arguments = dy, operands.x, table, like, *spec[: len(SPEC)]
        *gradients, dfilters = _DEPTHWISE_BACKWARD(*arguments)
    return Operands(*gradients)._replace(filters=dfilters)


def _joint_backward(
    spec: NormSpec, dy: Tensor, x: Tensor, table: Tensor, needs_dx: bool
) -> tuple[Tensor | None, ...]:
    assert spec.ranks is not None
    own, dweight, dbias = _SUMS(dy, x, table, *spec[: len(SPEC)])
    totals = traceable_gather(own, spec.ranks)
    if needs_dx:
        return _INPUT_GRADIENT(dy, x, table, totals, *spec[: len(SPEC)]), dweight, dbias
    # The compiler would drop a gather that nothing uses, and another rank's x may need it.
    return None, COPY_AFTER(dweight, totals), COPY_AFTER(dbias, totals)


def _wanted(ctx: Any, gradients: Sequence[Any]) -> tuple[Tensor | None, ...]:
    """One for each argument. `gradients` has those of the first few."""
    return tuple(gradients[i] if needed else None for i, needed in enumerate(ctx.needs_input_grad))


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """y, and the table of statistics."""
    spec, operands = unpack(arguments)
    if convolves := operands.filters is not None:
        operands = operands._replace(x=operands.x.contiguous(memory_format=torch.channels_last))
    y, table, _, _ = replay((spec, operands.x.shape), operands) or first_forward(spec, operands)
    return y if convolves else laid_out_like(operands.x, y), table


def fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    spec, operands = unpack(arguments)
    samples, columns = (x := operands.x).shape[:2]
    if spec.training and spec.norm != "batch":
        columns = torch.sym_max(columns, samples * (spec.num_groups or columns))
    y, rows = torch.empty_like(x), STATISTICS_ROWS + (operands.totals is not None)
    if operands.filters is not None:
        height, width = ((length + spec.stride - 1) // spec.stride for length in x.shape[2:])
        y = x.new_empty(samples, height, width, columns).movedim(-1, 1)
        rows += operands.filters.shape[-1] ** 2
    return y, _empty_table(x, statistics_pitch(columns), rows)


def _moments(*arguments: Any) -> Tensor:
    return own_moments(*unpack(arguments), ALONE)


def _fake_moments(x: Tensor, *_: Any) -> Tensor:
    return _empty_totals(x, Moments)


def _backward(dy: Tensor, x: Tensor, table: Tensor, *fields: Any) -> tuple[Tensor, ...]:
    """dx, dweight and dbias. The last two have the table's dtype, which autograd rounds."""
    table, key = _as_written(table, dy), (fields, x.shape, table.shape)
    if not (gradients := replay(key, (x, table.data_ptr(), None, dy))):
        gradients = first_backward(key, _info(fields, x, dy), x, table, None, dy)
    dx, dweight, dbias, _, _ = gradients
    return laid_out_like(x, dx), dweight, dbias


def _depthwise_backward(
    dy: Tensor, x: Tensor, table: Tensor, filters: Tensor, *fields: Any
) -> tuple[Tensor, ...]:
    """Also dfilters. `filters` only lends its layout, since the table has the values."""
    table, key = _as_written(table, dy), (fields, x.shape, table.shape, filters.dtype)
    dense = x.contiguous(memory_format=torch.channels_last)
    if not (gradients := replay(key, (dense, table.data_ptr(), None, dy))):
        info = _info(fields, dense, dy, filters)
        gradients = first_backward(key, info, dense, table, None, dy, names=depthwise.GRADIENTS)
    dx, dweight, dbias, dfilters, _ = gradients
    return laid_out_like(x, dx), dweight, dbias, laid_out_like(filters, dfilters)


def _sums(dy: Tensor, x: Tensor, table: Tensor, *fields: Any) -> tuple[Tensor, ...]:
    """This rank's totals, and its share of dweight and dbias."""
    table, key = _as_written(table, dy), (fields, x.shape, table.shape, ALONE)
    if not (sums := replay(key, (x, table.data_ptr(), None, dy))):
        sums = first_sums(key, _info(fields, x, dy), x, table, None, dy, ALONE)
    return sums[:-1]


def _input_gradient(dy: Tensor, x: Tensor, table: Tensor, totals: Tensor, *fields: Any) -> Tensor:
    table, key = _as_written(table, dy), (fields, x.shape, table.shape, totals.shape)
    if not (gradients := replay(key, (x, table.data_ptr(), None, dy, totals))):
        gradients = first_input_gradients(key, _info(fields, x, dy), x, table, None, dy, totals)
    return laid_out_like(x, gradients[0])


def _copy(value: Tensor, awaited: Tensor) -> Tensor:
    return value.clone()


def _as_written(table: Tensor, dy: Tensor) -> Tensor:
    """A hook on saved tensors may have changed it."""
    return table.to(torch.promote_types(dy.dtype, torch.float32)).contiguous()


def _info(fields: Sequence[Any], x: Tensor, dy: Tensor, filters: Any = None) -> ForwardInfo:
    spec = NormSpec(*fields)
    array, view = view_of(as_array(x.to(dy.dtype), "x"), spec)
    row = row_major((view.channels,), view.working.dtype.acc)
    activation = activations(spec.negative_slope)[spec.activation]
    planned = Settings(view, row, row, training=spec.training, ddof=0, activation=activation)
    if filters is not None:
        arguments = as_array(filters, "filters"), spec.channel_axis, spec.stride, spec.activation
        planned = planned._replace(convolution=convolution.checked(array, *arguments))
    return ForwardInfo(spec, planned)


def _fake_backward(dy: Tensor, x: Tensor, table: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(x), table.new_empty(x.shape[1]), table.new_empty(x.shape[1])


def _fake_sums(dy: Tensor, x: Tensor, table: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return _empty_totals(x, Sums), table.new_empty(x.shape[1]), table.new_empty(x.shape[1])


def _empty_table(x: Tensor, columns: int, rows: int = STATISTICS_ROWS) -> Tensor:
    return x.new_empty((rows, columns), dtype=torch.promote_types(x.dtype, torch.float32))


def _empty_totals(x: Tensor, record: Any) -> Tensor:
    real = torch.float64 if x.is_cpu else torch.promote_types(x.dtype, torch.float32)
    return x.new_empty(x.shape[1] * len(record._fields), dtype=real)


def digest(folder: Path) -> str:
    """Of all that a compiled graph takes in: this folder's source, and the layout of the table."""
    layout = MEAN, INVSTD, M2, COUNT, statistics_pitch(1), Moments._fields, Sums._fields
    sources = b"".join(path.read_bytes() for path in sorted(folder.glob("[!.]*.py")))
    return hashlib.sha256(sources + repr(layout).encode()).hexdigest()[:12]


def _define(
    name: str, arguments: Sequence[str], results: str, function: Any, fake: Any = None
) -> Any:
    """By `Library`, since `custom_op` costs the host 5 to 12 microseconds more on each call.

    Inductor's cache knows an operator only by its name, and would outlive a change to its fake or
    its backward. So the name changes with them.
    """
    name = f"{name}_{_DIGEST}"
    _LIBRARY.define(f"{name}({', '.join(arguments)}) -> {results}", tags=torch.Tag.flexible_layout)
    _LIBRARY.impl(name, function, f"Composite{'Explicit' if fake else 'Implicit'}Autograd")
    if fake:
        torch.library.register_fake(f"nbnorm::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.nbnorm, name).default


_LIBRARY, _DIGEST = torch.library.Library("nbnorm", "FRAGMENT"), digest(Path(__file__).parent)
_FORWARD = _define("forward", OPERANDS + SPEC, "(Tensor, Tensor)", _forward, fake_forward)
_BACKWARD = _define(
    "backward", GRADIENT_OPERANDS + SPEC, "(Tensor, Tensor, Tensor)", _backward, _fake_backward
)
_DEPTHWISE_BACKWARD = _define(
    "depthwise_backward",
    (*GRADIENT_OPERANDS, "Tensor filters", *SPEC),
    "(Tensor, Tensor, Tensor, Tensor)",
    _depthwise_backward,
    lambda dy, x, table, filters, *_: (*_fake_backward(dy, x, table), torch.empty_like(filters)),
)
_MOMENTS = _define("moments", OPERANDS + SPEC, "Tensor", _moments, _fake_moments)
_SUMS = _define("sums", GRADIENT_OPERANDS + SPEC, "(Tensor, Tensor, Tensor)", _sums, _fake_sums)
_INPUT_GRADIENT = _define(
    "input_gradient",
    (*GRADIENT_OPERANDS, "Tensor totals", *SPEC),
    "Tensor",
    _input_gradient,
    lambda dy, x, *_: torch.empty_like(x),
)
COPY_AFTER = _define("after", ("Tensor value", "Tensor awaited"), "Tensor", _copy, _copy)
NORM = _define("norm", OPERANDS + SPEC + RANKS, "Tensor[]", _norm)
# One node, by which our back end knows a converted layer. Any other traces it away.
AS_OURS = _define("as_ours", ("Tensor y", "Tensor x"), "Tensor", as_ours)
# These three are traced away as well.
RECOMPUTED = _define(
    "recomputed",
    ("Tensor x", "Tensor table", "int start", "int stop", "str? activation", "float slope"),
    "Tensor",
    recomputed,
)
STAND_IN = _define("stand_in", ("Tensor value", "Tensor original"), "Tensor", NbnormStandIn.apply)
SAVED_SUM = _define("saved_sum", ("Tensor old", "Tensor step"), "Tensor", saved_sum)


class Places(NamedTuple):
    """Among an operator's arguments."""

    tensor: int
    x: int


# The tensor of each that the kernels must copy unless it is laid out like x.
LIKE_X = {
    _FORWARD: Places(Operands._fields.index("residual"), x=0),
    **dict.fromkeys((_BACKWARD, _DEPTHWISE_BACKWARD, _SUMS, _INPUT_GRADIENT), Places(0, x=1)),
}


# Plain batch norm on the same two, under the fixed names that the manual shows.
_Maybe: TypeAlias = Tensor | None


@torch.library.custom_op("nbnorm::batch_norm", mutates_args=())  # type: ignore[untyped-decorator]
def _batch_norm(
    x: Tensor, weight: _Maybe, bias: _Maybe, mean: _Maybe, var: _Maybe, eps: float
) -> tuple[Tensor, Tensor]:
    spec = NormSpec("batch", mean is None, 0.0, eps)
    y, padded = _forward(*pack(spec, Operands(x, weight, bias, mean, var)))
    table = _empty_table(x, x.shape[1]).copy_(padded[:, : x.shape[1]])
    if not spec.training:  # nothing has written that row
        table[M2] = 0
    return y, table


@torch.library.custom_op("nbnorm::batch_norm_backward", mutates_args=())  # type: ignore[untyped-decorator]
def _batch_norm_backward(
    dy: Tensor, x: Tensor, table: Tensor, training: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return _backward(dy, x, table, *NormSpec("batch", training, 0.0, 0.0))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    (x, _, _, mean, _, _), (_, table) = inputs, output
    ctx.training = mean is None
    ctx.mark_non_differentiable(table)
    ctx.save_for_backward(x, table)


def _differentiate(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _batch_norm_backward(dy, *ctx.saved_tensors, ctx.training)
    return _wanted(ctx, Operands(*gradients))


_batch_norm.register_fake(lambda x, *_: (torch.empty_like(x), _empty_table(x, x.shape[1])))
_batch_norm.register_autograd(_differentiate, setup_context=_save)
_batch_norm_backward.register_fake(_fake_backward)
