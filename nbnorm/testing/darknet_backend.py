"""Darknet's step kernels, composed into a whole batch norm, so that they face the same judges."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import kernels
from ..kernels.dispatch import check_size
from ..kernels.errors import BackendError
from ..kernels.formulas.activations import IDENTITY
from ..kernels.formulas.structs import BIAS, INVSTD, MEAN, MEAN_LOW, WEIGHT
from ..kernels.jobs import Backward, Forward
from ..kernels.pipeline.plan import PlanBuilder
from ..kernels.tensor.array import Array
from ..kernels.tensor.context import Place
from ..kernels.tensor.layout import contiguous_form
from ..protocol import Backend


class StepsBackend(Backend):
    """A contestant for `check` and `fuzz`, for host arrays or for device arrays.

    What lies between two steps is rounded to its array's type. To keep that within the bar, the
    steps run on a copy of x in float32 or float64 from which a first mean has been subtracted.
    The copies come from CuPy's pool: replay a captured call before its stream allocates again.

    CuPy compiles a kernel for each operation and dtype, so between the steps there are only casts,
    and in float64 a sum of two arrays, and a sum, product or power with a number.
    """

    name = "steps"

    def __init__(self, on_host: bool) -> None:
        self.on_host = on_host

    def forward(self, plan: PlanBuilder, job: Forward) -> None:
        _admit(plan, job, job.residual)
        plan.call(self._forward, job)

    def backward(self, plan: PlanBuilder, job: Backward) -> None:
        _admit(plan, job, job.dresidual)
        plan.call(self._backward, job)

    def _forward(self, place: Place, job: Forward) -> None:
        with place.computing() as xp, np.errstate(all="ignore"):
            view = _Views(place, job)
            y = view.widened(job.x)
            if job.training:
                mean = _wide(kernels.fast_mean(y))
                kernels.add_bias(y, mean * -1.0)
                mean_low = _wide(kernels.fast_mean(y))
                variance = kernels.fast_variance(y, mean_low, ddof=0, out=xp.empty(mean.shape))
            else:
                exact, variance = view.float64(job.running_mean), view.float64(job.running_var)
                mean = _wide(exact.astype(y.dtype))
                mean_low = exact + mean * -1.0
                kernels.add_bias(y, mean * -1.0)
            kernels.normalize(y, mean_low, variance, eps=job.eps)
            if job.weight is not None:
                kernels.scale_bias(y, view.flat(job.weight))
            if job.bias is not None:
                kernels.add_bias(y, view.flat(job.bias))

            view.saved(MEAN)[...], view.saved(MEAN_LOW)[...] = mean, mean_low
            view.saved(INVSTD)[...] = (variance + job.eps) ** -0.5
            for row, given, absent in ((WEIGHT, job.weight, 1.0), (BIAS, job.bias, 0.0)):
                values = xp.zeros(mean.shape) + absent if given is None else view.float64(given)
                view.saved(row)[...] = values
            # All is computed before the caller's arrays are written, since memory may run out.
            updates = _tracked(job, view, mean + mean_low, variance) if job.training else []
            for target, values in [(view.tensor(job.y), y), *updates]:
                target[...] = values

    def _backward(self, place: Place, job: Backward) -> None:
        with place.computing() as xp, np.errstate(all="ignore"):
            view = _Views(place, job)
            x, delta = view.widened(job.x), view.widened(job.dy)
            kernels.add_bias(x, _wide(view.saved(MEAN)) * -1.0)
            mean, variance = view.saved(MEAN_LOW), _wide(view.saved(INVSTD)) ** -2.0
            x_norm = x.copy()
            kernels.normalize(x_norm, mean, variance, eps=0)  # this variance includes eps

            dweight, dbias, mean_delta, variance_delta = xp.zeros((4, job.layout.channels))
            kernels.backward_bias(dbias, delta)
            kernels.backward_scale(x_norm, delta, dweight)
            kernels.scale_bias(delta, view.saved(WEIGHT))
            if job.training:
                kernels.fast_mean_delta(delta, variance, eps=0, out=mean_delta)
                kernels.fast_variance_delta(x, delta, mean, variance, eps=0, out=variance_delta)
                kernels.normalize_delta(x, mean, variance, mean_delta, variance_delta, delta, eps=0)
            else:
                kernels.scale_bias(delta, view.saved(INVSTD))

            view.tensor(job.dx)[...] = delta
            for target, gradient in ((job.dweight, dweight), (job.dbias, dbias)):
                if target is not None:
                    view.flat(target)[...] = gradient


class _Views:
    """A job's arrays as NumPy's or CuPy's, in the shapes that the step kernels take."""

    def __init__(self, place: Place, job: Forward | Backward) -> None:
        self._place, self._job, self._layout = place, job, job.layout

    def tensor(self, array: Array) -> Any:
        return self.shaped(array, self._layout.outer, self._layout.channels, self._layout.inner)

    def widened(self, array: Array) -> Any:
        return self.tensor(array).astype(array.form.dtype.real.numpy)

    def flat(self, array: Array) -> Any:
        return self.shaped(array, self._layout.channels)

    def float64(self, array: Array | None) -> Any:
        return None if array is None else _wide(self.flat(array))

    def saved(self, row: int) -> Any:
        return self.flat(self._job.statistics.row(row))

    def shaped(self, array: Array, *shape: int) -> Any:
        return self._place.view(array.seen_as(contiguous_form(shape, array.form.dtype)))


def _wide(values: Any) -> Any:
    return values.astype(float, copy=False)


def _admit(plan: PlanBuilder, job: Forward | Backward, residual: Array | None) -> None:
    if residual is not None or job.activation.kind != IDENTITY:
        raise BackendError("the step kernels fuse no activation or residual; use backend='auto'")
    if job.training and job.ddof:
        raise BackendError(
            f"Darknet's gradient is exact for ddof=0 only, got {job.ddof}; use backend='auto'"
        )
    check_size(plan.device, job.layout, job.training)


def _tracked(job: Forward, view: _Views, mean: Any, variance: Any) -> list[tuple[Any, Any]]:
    """The counter and the running statistics, each with its next values."""
    share: Any = job.momentum
    updates = []
    if job.counter is not None:
        counter = view.shaped(job.counter, 1)
        batches = counter + 1
        updates.append((counter, batches))
        share = 1 / batches if share is None else share
    if job.running_mean is not None and job.running_var is not None:
        variance = variance * (job.layout.count / (job.layout.count - job.running_ddof))
        for running, batch in ((job.running_mean, mean), (job.running_var, variance)):
            blended = view.float64(running) * (1 - share) + batch * share
            updates.append((view.flat(running), blended))
    return updates
