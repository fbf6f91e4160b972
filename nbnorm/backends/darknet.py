"""Darknet's kernels, composed into a whole batch norm, so that they can be checked like one."""

from functools import partial
from typing import Any

import numpy as np

from .. import kernels
from ..kernels.dispatch import check_size
from ..kernels.errors import BackendError
from ..kernels.formulas.structs import BIAS, INVSTD, MEAN, MEAN_LOW, WEIGHT
from ..kernels.jobs import Backward, Forward
from ..kernels.pipeline.plan import PlanBuilder
from ..kernels.tensor.array import Array
from ..kernels.tensor.context import ExecutionContext
from ..kernels.tensor.layout import row_major
from ..protocol import Backend


class DarknetBackend(Backend):
    """The tuned ten, as `steps` in `check` and `fuzz`, for host arrays or for device arrays.

    What lies between two steps is rounded to its array's type. To stay within tolerance, the
    steps run on a copy of x in float32 or float64 from which a first mean has been subtracted.
    The copies come from CuPy's pool: replay a captured call before its stream allocates again.

    CuPy compiles a kernel for each operation and dtype, so between the steps there are only casts,
    and in float64 a sum of two arrays, and a sum, product or power with a number.
    """

    name = "steps"

    def __init__(self, on_host: bool) -> None:
        self.on_host = on_host

    def forward(self, plan: PlanBuilder, job: Forward) -> None:
        _check_options(job)
        self.admit(plan, job)
        plan.call(self._forward, job)

    def backward(self, plan: PlanBuilder, job: Backward) -> None:
        _check_options(job)
        self.admit(plan, job)
        plan.call(self._backward, job)

    def admit(self, plan: PlanBuilder, job: Forward | Backward) -> None:
        check_size(plan.device, job.view, job.training)

    def run(self, ctx: ExecutionContext, name: str, *arrays: Any, **options: Any) -> None:
        """One of the ten, by the arguments of its tuned function."""
        getattr(kernels, name)(*arrays, **options)

    def _forward(self, ctx: ExecutionContext, job: Forward) -> None:
        with ctx.computing() as xp, np.errstate(all="ignore"):
            arrays, run = _Views(ctx, job), partial(self.run, ctx)
            y = arrays.widened(job.x)
            if job.training:
                mean = xp.empty(job.view.channels, y.dtype)
                run("fast_mean", y, out=mean)
                mean, (mean_low, variance) = _wide(mean), xp.empty((2, job.view.channels))
                run("add_bias", y, mean * -1.0)
                run("fast_mean", y, out=mean_low)
                run("fast_variance", y, mean_low, out=variance, ddof=0)
            else:
                exact, variance = arrays.float64(job.running_mean), arrays.float64(job.running_var)
                mean = _wide(exact.astype(y.dtype))
                mean_low = exact + mean * -1.0
                run("add_bias", y, mean * -1.0)
            run("normalize", y, mean_low, variance, eps=job.eps)
            if job.weight is not None:
                run("scale_bias", y, arrays.float64(job.weight))
            if job.bias is not None:
                run("add_bias", y, arrays.float64(job.bias))

            arrays.saved(MEAN)[...], arrays.saved(MEAN_LOW)[...] = mean, mean_low
            arrays.saved(INVSTD)[...] = (variance + job.eps) ** -0.5
            for row, given, absent in ((WEIGHT, job.weight, 1.0), (BIAS, job.bias, 0.0)):
                values = xp.zeros(mean.shape) + absent if given is None else arrays.float64(given)
                arrays.saved(row)[...] = values
            # All is computed before the caller's arrays are written, since memory may run out.
            updates = _tracked(job, arrays, mean + mean_low, variance) if job.training else []
            for target, values in [(arrays.tensor(job.y), y), *updates]:
                target[...] = values

    def _backward(self, ctx: ExecutionContext, job: Backward) -> None:
        with ctx.computing() as xp, np.errstate(all="ignore"):
            arrays, run = _Views(ctx, job), partial(self.run, ctx)
            x, delta = arrays.widened(job.x), arrays.widened(job.dy)
            run("add_bias", x, _wide(arrays.saved(MEAN)) * -1.0)
            mean, weight, invstd = (_wide(arrays.saved(row)) for row in (MEAN_LOW, WEIGHT, INVSTD))
            variance = invstd**-2.0
            x_norm = x.copy()
            run("normalize", x_norm, mean, variance, eps=0.0)  # this variance includes eps

            dweight, dbias, mean_delta, variance_delta = xp.zeros((4, job.view.channels))
            run("backward_bias", dbias, delta)
            run("backward_scale", x_norm, delta, dweight)
            run("scale_bias", delta, weight)
            if job.training:
                run("fast_mean_delta", delta, variance, eps=0.0, out=mean_delta)
                run("fast_variance_delta", x, delta, mean, variance, eps=0.0, out=variance_delta)
                run(
                    "normalize_delta", x, mean, variance, mean_delta, variance_delta, delta, eps=0.0
                )
            else:
                run("scale_bias", delta, invstd)

            arrays.tensor(job.dx)[...] = delta
            for target, gradient in ((job.dweight, dweight), (job.dbias, dbias)):
                if target is not None:
                    arrays.flat(target)[...] = gradient


class _Views:
    """A job's arrays as NumPy's or CuPy's, in the shapes that Darknet's kernels take."""

    def __init__(self, ctx: ExecutionContext, job: Forward | Backward) -> None:
        self._ctx, self._job, self._view = ctx, job, job.view

    def tensor(self, array: Array) -> Any:
        return self.shaped(array, self._view.outer, self._view.channels, self._view.inner)

    def widened(self, array: Array) -> Any:
        return self.tensor(array).astype(array.layout.dtype.acc.numpy)

    def flat(self, array: Array) -> Any:
        return self.shaped(array, self._view.channels)

    def float64(self, array: Array | None) -> Any:
        return None if array is None else _wide(self.flat(array))

    def saved(self, row: int) -> Any:
        return self.flat(self._job.statistics.row(row))

    def shaped(self, array: Array, *shape: int) -> Any:
        return self._ctx.wrap(array.seen_as(row_major(shape, array.layout.dtype)))


def _wide(values: Any) -> Any:
    return values.astype(float, copy=False)


def _check_options(job: Forward | Backward) -> None:
    if job.fused:
        raise BackendError("Darknet's kernels fuse no activation or residual; use backend='auto'")
    if job.training and job.ddof:
        raise BackendError(
            f"Darknet's gradient is exact for ddof=0 only, got {job.ddof}; use backend='auto'"
        )


def _tracked(job: Forward, arrays: _Views, mean: Any, variance: Any) -> list[tuple[Any, Any]]:
    """The counter and the running statistics, each with its next values."""
    share: Any = job.momentum
    updates = []
    if job.counter is not None:
        counter = arrays.shaped(job.counter, 1)
        batches = counter + 1
        updates.append((counter, batches))
        share = 1 / batches if share is None else share
    if job.running_mean is not None and job.running_var is not None:
        variance = variance * (job.view.count / (job.view.count - job.running_ddof))
        for running, batch in ((job.running_mean, mean), (job.running_var, variance)):
            blended = arrays.float64(running) * (1 - share) + batch * share
            updates.append((arrays.flat(running), blended))
    return updates
