"""cuDNN's batch norm and then its depthwise convolution, with CuPy for the activation between."""

from typing import Any

from ...kernels.convolution import Convolution
from ...kernels.dtypes import FLOAT32, Dtype
from ...kernels.errors import BackendError
from ...kernels.formulas import activations
from ...kernels.formulas.structs import TAPS
from ...kernels.jobs import Backward, Forward
from ...kernels.pipeline.plan import PlanBuilder
from ...kernels.tensor.array import Array
from ...kernels.tensor.context import ExecutionContext
from ...kernels.tensor.layout import row_major, tensor_layout
from ...protocol import Backend
from ..buffers import readable
from ..conv.api import DEFAULTS
from ..conv.operation import IDS, ConvComputation
from ..conv.shapes import geometry_of
from ..graph.autotune import execute
from ..graph.engines import Rules
from .calls import elementwise

NORMALIZED, ACTIVATED = RESERVE = "normalized", "activated"
# In CUDA C: each activation of z, and the gradient at z from the gradient g at the activation.
FORMULAS = {
    activations.IDENTITY: ("z", "g"),
    activations.PIECEWISE_LINEAR: ("z <= 0 ? 0 : z", "z <= 0 ? 0 : g"),
    activations.RELU6: ("z <= 0 ? 0 : z >= 6 ? 6 : z", "z <= 0 || z >= 6 ? 0 : g"),
    activations.SILU: ("z / (1 + expf(-z))", "g / (1 + expf(-z)) * (1 + z / (1 + expf(z)))"),
    activations.HARDSWISH: (
        "z <= -3 ? 0 : z >= 3 ? z : z * (z + 3) / 6",
        "z <= -3 ? 0 : z >= 3 ? g : g * (z / 3 + 0.5f)",
    ),
}
UNFUSED: dict[str, Any] = {"convolution": None, "activation": activations.NO_ACTIVATION}


def forward(norm: Backend, plan: PlanBuilder, job: Forward, convolution: Convolution) -> None:
    """The running statistics are updated in copies, since the convolution may yet refuse."""
    view = job.view
    z = plan.temporary(view.working, NORMALIZED)
    activated = plan.temporary(row_major((view.working.size,), _dtype(convolution)), ACTIVATED)
    given = {
        name: array for name in ("running_mean", "running_var") if (array := getattr(job, name))
    }
    copies: dict[str, Any] = {name: plan.temporary(array.layout) for name, array in given.items()}
    for name, copy in copies.items():
        plan.call(ExecutionContext.copy, copy, given[name])
    norm.forward(plan, job._replace(y=z, **copies, **UNFUSED))
    plan.call(_convolve, job, convolution, z, activated)
    for name, copy in copies.items():
        plan.call(ExecutionContext.copy, given[name], copy)


def backward(norm: Backend, plan: PlanBuilder, job: Backward, convolution: Convolution) -> None:
    if ACTIVATED not in job.reserve:
        raise BackendError("cuDNN's backward through a convolution needs cuDNN's own forward")
    dz = plan.temporary(job.view.working)
    plan.call(_differentiate, job, convolution, dz)
    norm.backward(plan, job._replace(dy=dz, **UNFUSED))


def _convolve(
    ctx: ExecutionContext, job: Forward, convolution: Convolution, z: Array, activated: Array
) -> None:
    assert job.filters is not None
    formula, _ = FORMULAS[job.activation.kind]
    with ctx.computing():
        by_channel = row_major((convolution.channels, convolution.taps), convolution.filters.dtype)
        ctx.copy(_saved_filters(job, convolution), job.filters.seen_as(by_channel))
        code = f"float z = input; output = U(float({formula}))"
        elementwise("T input", "U output", code)(ctx.wrap(_flat(z)), ctx.wrap(activated))
        filters = _as_dtype(ctx, _saved_filters(job, convolution), _dtype(convolution))
        _run(ctx, convolution, "y", job.y, x=activated, w=filters)


def _differentiate(
    ctx: ExecutionContext, job: Backward, convolution: Convolution, dz: Array
) -> None:
    assert job.dfilters is not None
    dtype, activated, z = _dtype(convolution), job.reserve[ACTIVATED], job.reserve[NORMALIZED]
    _, formula = FORMULAS[job.activation.kind]
    with ctx.computing():
        filters = _as_dtype(ctx, _saved_filters(job, convolution), dtype)
        dy, gradient = _as_dtype(ctx, _flat(job.dy), dtype), ctx.temporary(activated.layout)
        # Some of cuDNN's 16-bit engines miss this gradient by several units in the last place.
        wide_x, wide_dy = (_as_dtype(ctx, each, FLOAT32) for each in (activated, dy))
        _run(ctx, convolution, "w", job.dfilters, x=wide_x, y=wide_dy)
        _run(ctx, convolution, "x", gradient, w=filters, y=dy)
        code = f"float z = input, g = gradient; output = T(float({formula}))"
        arrays = (ctx.wrap(_flat(each)) for each in (z, gradient, dz))
        elementwise("T input, U gradient", "T output", code)(*arrays)


def _run(
    ctx: ExecutionContext, convolution: Convolution, written: str, result: Array, **given: Array
) -> None:
    """Of x, w and y, or their gradients, two are given, in the dtype to compute in."""
    channels, padding = convolution.channels, convolution.size // 2
    (dtype,) = {each.layout.dtype for each in given.values()}
    x_shape = convolution.samples, channels, convolution.height, convolution.width
    w_shape = convolution.filters.shape
    geometry = geometry_of(x_shape, w_shape, convolution.stride, padding, 1, channels)
    layout, result = row_major((result.layout.size,), dtype), _flat(result)
    target = result if result.layout.dtype is dtype else ctx.temporary(layout)
    rules = Rules(
        autotune=False,
        deterministic=False,
        tensor_cores=dtype is not FLOAT32,  # or they would round it to TF32
        workspace_limit=DEFAULTS["workspace_limit"],
    )
    addresses = ((given | {written: target})[name].address for name in "xwy")
    computation = ConvComputation(written, geometry, dtype, channels_last=True)
    execute(ctx, computation, rules, dict(zip(IDS, addresses, strict=True)))
    if target is not result:
        ctx.copy(result, target)


def _dtype(convolution: Convolution) -> Dtype:
    """cuDNN convolves tensors of one type. Filters of another must not be rounded to x's."""
    return convolution.y.dtype if convolution.filters.dtype is convolution.y.dtype else FLOAT32


def _saved_filters(job: Forward | Backward, convolution: Convolution) -> Array:
    """Their rows of the table, as (channels, taps)."""
    table = job.statistics.array
    pitch, itemsize = table.layout.strides
    shape = convolution.channels, convolution.taps
    return table.seen_as(tensor_layout(shape, (itemsize, pitch), table.layout.dtype), TAPS * pitch)


def _as_dtype(ctx: ExecutionContext, array: Array, dtype: Dtype) -> Array:
    """Aligned, and in C order."""
    return readable(ctx, array, row_major(array.layout.shape, dtype))


def _flat(dense: Array) -> Array:
    return dense.seen_as(row_major((dense.layout.size,), dense.layout.dtype))
