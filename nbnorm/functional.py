"""`batch_norm` and its backward: check the arguments, make them dense, and call a back end."""

from __future__ import annotations

import math
from typing import Any

from . import backends
from .backends import Choice
from .kernels import checks
from .kernels.arrays import Array, numpy_view
from .kernels.forms import Layout, contiguous_form
from .kernels.places import Place, place_of
from .kernels.problem import Backward, Forward, Statistics
from .kernels.staging import Stage
from .results import Gradients, Record, Saved


def batch_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    running_mean: Any = None,
    running_var: Any = None,
    training: bool = True,
    momentum: float | None = 0.1,
    num_batches_tracked: Any = None,
    eps: float = 1e-5,
    channel_axis: int | tuple[int, ...] = 1,
    ddof: int = 0,
    running_ddof: int = 1,
    out: Any = None,
    backend: Choice = "auto",
) -> tuple[Any, Saved]:
    """y = weight * (x - mean) * invstd + bias, for each channel. Returns y and a `Saved`.

    Args:
        x: a NumPy, CuPy, torch or other CUDA array of floats, with two or more axes.
        weight, bias: one value per channel, in any shape and float dtype, or None.
        running_mean, running_var: likewise. Training updates them in place; inference needs them.
        training: normalize with the batch's statistics, rather than with the running ones.
        momentum: the weight of this batch in the running statistics; None for the plain average
            of the `num_batches_tracked` batches so far and this one.
        num_batches_tracked: an int64 array of one element, which training counts up.
        eps: added to the variance, inside the root.
        channel_axis: the axis or axes that keep their own statistics.
        ddof, running_ddof: the normalizing and the running variance divide by the count less this.
        out: where y goes. It may be x itself.
        backend: "auto", "cuda", "cudnn", "cpu", an `nbnorm.cudnn.Backend`, or a tuple of those
            to try in order.

    Raises:
        ValueError, TypeError: a bad argument. Nothing has been written.
        BackendError: no back end asked for is present and takes the problem.
    """
    source, layout = checks.tensor(x, channel_axis)
    scales = checks.optional_per_channel(weight, "weight", source, layout)
    biases = checks.optional_per_channel(bias, "bias", source, layout)
    means = checks.optional_per_channel(running_mean, "running_mean", source, layout)
    variances = checks.optional_per_channel(running_var, "running_var", source, layout)
    counter = None
    if num_batches_tracked is not None:
        counter = checks.counter(num_batches_tracked, "num_batches_tracked", source)
    y = None if out is None else checks.like(out, "out", source)
    training, eps = checks.flag(training, "training"), checks.finite(eps, "eps", 0)
    momentum = None if momentum is None else checks.finite(momentum, "momentum")
    ddof = checks.degrees_of_freedom(ddof, "ddof")
    running_ddof = checks.degrees_of_freedom(running_ddof, "running_ddof")
    _check_running(means, variances, counter, training, momentum)
    if training:
        checks.enough_values(source, layout, ddof, "ddof")
        checks.enough_values(source, layout, running_ddof if means else 0, "running_ddof")

    in_place = y is not None and checks.same_elements(y, source)
    read = {"x": source, "weight": scales, "bias": biases}
    state = {"running_mean": means, "running_var": variances, "num_batches_tracked": counter}
    if in_place:
        del read["x"]
    if training:
        checks.outputs({"out": y, **state}, read)
    elif y is not None:
        checks.outputs({"out": y}, {**read, **state})
    candidates = backends.candidates(backend, source)

    with place_of(source) as place:
        y = y or place.empty(layout.result)
        statistics = Statistics(place, layout)
        record = Record(source, statistics, scales, biases, training, eps, ddof, backend, in_place)
        if source.form.size == 0:
            _fill(place, statistics.array, math.nan)
            return y.native if out is None else out, Saved(record, candidates[0].name)

        counter = counter if training else None
        host_count = None
        if counter is not None and counter.device != source.device:
            host_count, counter = _host_count(counter, place), None
            momentum = 1 / (host_count.item() + 1) if momentum is None else momentum
        stage = Stage(place, layout)
        job = Forward(
            place=place,
            layout=layout,
            x=stage.tensor(source),
            y=stage.tensor(y, read=False, write=True),
            weight=stage.per_channel(scales),
            bias=stage.per_channel(biases),
            running_mean=stage.per_channel(means, write=training),
            running_var=stage.per_channel(variances, write=training),
            counter=counter,
            statistics=statistics,
            training=training,
            momentum=momentum,
            eps=eps,
            ddof=ddof,
            running_ddof=running_ddof,
        )
        name = backends.run(candidates, job)
        stage.commit()
    if host_count is not None:
        host_count += 1
    record.reserve = job.reserve
    return y.native if out is None else out, Saved(record, name)


def batch_norm_backward(
    dy: Any, saved: Saved, *, out: Any = None, backend: Choice | None = None
) -> Gradients:
    """The exact gradients of the forward that made `saved`, which may be used again.

    Args:
        dy: the gradient of y, with x's shape and dtype and any strides.
        saved: from `batch_norm` or `Saved.from_statistics`. x must not have changed since.
        out: where dx goes. It may be dy itself.
        backend: as for `batch_norm`; by default, what the forward was given.
    """
    if not isinstance(saved, Saved):
        raise TypeError(f"saved must be batch_norm's second result, got {type(saved).__name__}")
    record = saved._record
    x, layout = record.x, record.statistics.layout
    incoming = checks.like(dy, "dy", x)
    dx = None if out is None else checks.like(out, "out", x)
    if record.x_overwritten and (record.training or record.weight is not None):
        raise ValueError(
            "saved must come from a forward that kept x, but out=x overwrote it, "
            "and this backward needs it"
        )
    if dx is not None:
        read = {
            "dy": None if checks.same_elements(dx, incoming) else incoming,
            "x": None if record.x_overwritten else x,
            "saved": record.statistics.array,
        }
        checks.outputs({"out": dx}, read)
    candidates = backends.candidates(record.choice if backend is None else backend, x)

    with place_of(x) as place:
        dx = dx or place.empty(layout.result)
        dweight = _parameter_gradient(place, record.weight, layout)
        dbias = _parameter_gradient(place, record.bias, layout)
        if x.form.size:
            stage = Stage(place, layout)
            job = Backward(
                place=place,
                layout=layout,
                x=stage.tensor(x),
                dy=stage.tensor(incoming),
                dx=stage.tensor(dx, read=False, write=True),
                dweight=stage.per_channel(dweight, read=False, write=True),
                dbias=stage.per_channel(dbias, read=False, write=True),
                statistics=record.statistics,
                training=record.training,
                eps=record.eps,
                ddof=record.ddof,
                reserve=record.reserve,
            )
            backends.run(candidates, job)
            stage.commit()
    return Gradients(
        dx=dx.native if out is None else out,
        dweight=dweight and dweight.native,
        dbias=dbias and dbias.native,
    )


def _check_running(
    means: Array | None,
    variances: Array | None,
    counter: Array | None,
    training: bool,
    momentum: float | None,
) -> None:
    if (means is None) != (variances is None):
        given = "running_var" if means is None else "running_mean"
        raise ValueError(f"running_mean and running_var must come together, got only {given}")
    if means is None and not training:
        raise ValueError("running_mean and running_var must be given when training=False, got None")
    if training and momentum is None and means is not None and counter is None:
        raise ValueError("num_batches_tracked must be given when momentum=None, got None")


def _host_count(counter: Array, place: Place) -> Any:
    if place.capturing():
        raise ValueError(
            "num_batches_tracked must be on x's device in a captured graph, whose replays "
            "cannot count on the host, got a host array"
        )
    return numpy_view(counter)


def _parameter_gradient(place: Place, parameter: Array | None, layout: Layout) -> Array | None:
    if parameter is None:
        return None
    gradient = place.empty(contiguous_form(parameter.form.shape, parameter.form.dtype))
    if layout.working.size == 0:
        _fill(place, gradient, 0)
    return gradient


def _fill(place: Place, array: Array, value: float) -> None:
    if array.form.size:
        with place.computing():
            place.view(array)[...] = value
