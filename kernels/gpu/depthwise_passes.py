"""The depthwise kernels as launches, with batch norm's own moments and finalizers between them."""

from typing import Any

from ..convolution import Convolution
from ..formulas import batch_norm
from ..formulas.activations import IDENTITY, PIECEWISE_LINEAR
from ..formulas.structs import Fusion, Partials, Sums
from ..jobs import Backward, Forward
from ..passes import backward_params, parameter_of, train_params
from .block.geometry import COLUMN_THREADS
from .depthwise.backward import differentiate, gradient_sums
from .depthwise.forward import convolve
from .depthwise.plan import ADD_UP_FILTERS, SAVE_FILTERS, WalkPlan, plan_add_up, plan_walk
from .kernel import GpuKernel
from .passes import GpuPasses
from .policy import ceil_div


def forward(passes: GpuPasses, job: Forward, convolution: Convolution) -> None:
    x, fusion = job.x.address, _fusion(job)
    planned = _plan(passes, convolution, convolve, fusion)
    sizes = convolution.channels, convolution.taps
    grid = ceil_div(convolution.channels * convolution.taps, COLUMN_THREADS), 1
    arguments = parameter_of(job.filters), fusion.saved, *sizes
    passes.launch(SAVE_FILTERS, grid, (COLUMN_THREADS, 1), arguments)
    coefficients = passes.finalize(batch_norm.train, passes.moments(x), train_params(job))
    _launch(passes, planned, x, job.y.address, coefficients, fusion)


def backward(passes: GpuPasses, job: Backward, convolution: Convolution) -> None:
    x, dy, fusion, channels = job.x.address, job.dy.address, _fusion(job), convolution.channels
    planned = _plan(passes, convolution, gradient_sums, fusion)
    sums = passes.partials(Sums, planned.walk.parts, channels)
    _launch(passes, planned, x, dy, fusion, sums)
    coefficients = passes.finalize(batch_norm.differentiate, sums, backward_params(job))

    planned = _plan(passes, convolution, differentiate, fusion)
    parts, count = planned.walk.parts, channels * convolution.taps
    terms = Partials(
        passes.plan.scratch(parts * count * passes.partials_dtype.itemsize), parts, count
    )
    _launch(passes, planned, x, dy, job.dx.address, coefficients, fusion, terms)
    arguments = terms, parameter_of(job.dfilters), channels, convolution.taps
    passes.launch(ADD_UP_FILTERS, *plan_add_up(parts, count), arguments)


def _fusion(job: Forward | Backward) -> Fusion:
    kind = PIECEWISE_LINEAR if job.activation.kind == IDENTITY else job.activation.kind
    return Fusion(kind, job.activation.slope, 0, 0, job.statistics.table)


def _plan(
    passes: GpuPasses, convolution: Convolution, kernel: GpuKernel, fusion: Fusion
) -> WalkPlan:
    return plan_walk(kernel, convolution, fusion.kind, passes.aligned, passes.props, passes.policy)


def _launch(passes: GpuPasses, planned: WalkPlan, *arguments: Any) -> None:
    grid, block = (planned.blocks, 1), (planned.threads, 1)
    passes.launch(planned.variant, grid, block, (*arguments, planned.walk))
