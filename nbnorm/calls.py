"""The norms and their backward on the pipeline: their planners, and what runs them."""

import math
from typing import Any

from . import backends
from .backends import Backend, Choice
from .backends.sync import TOTALS, SyncBackend
from .kernels import checks, convolution
from .kernels.errors import BackendError
from .kernels.jobs import Backward, Forward, Statistics, statistics_layout
from .kernels.pipeline.plan import PlanBuilder
from .kernels.pipeline.runner import Executable
from .kernels.pipeline.staging import Staging
from .kernels.tensor.array import HOST, Array, as_array, numpy_view
from .kernels.tensor.context import ExecutionContext
from .kernels.tensor.layout import ReductionView, TensorLayout, row_major
from .protocol import NEEDS
from .results import Saved, Settings, layout_or_none
from .spec import NormSpec, Operands

COUNTER = "num_batches_tracked"
_OPTIONAL = list(enumerate(Operands._fields))[1:]


class _Once(float):
    """An option that no later call will have, so its plan must not push others from the cache."""

    __hash__ = None  # type: ignore[assignment]


def run_forward(
    spec: NormSpec, operands: Operands, choice: Choice
) -> tuple[Any, Saved, Executable]:
    arrays = _arrays(operands)
    x = arrays["x"]
    counter = arrays.get(COUNTER)
    if counter is not None and counter.device == HOST:  # a planner cannot read it
        seen = checks.count(counter, COUNTER, x)
        if spec.momentum is None and _is_counted_apart(counter, x):
            spec = spec._replace(momentum=_Once(1 / (seen + 1)))
    backend, results, executable = backends.run(choice, plan_forward, arrays, spec)
    reserve = {}
    for name in backend.reserve:
        if name in results:
            reserve[name] = results[name]
    saved = Saved(x, results["statistics"], executable.plan.metadata, reserve, backend.name, choice)
    return results["y"].native if operands.out is None else operands.out, saved, executable


def run_moments(spec: NormSpec, operands: Operands, backend: SyncBackend) -> tuple[Any, Executable]:
    """The first call of a synchronised forward, for this rank's totals. It checks all operands."""
    _, results, executable = backends.run(backend, plan_forward, _arrays(operands), spec)
    return results[TOTALS].native, executable


def _arrays(operands: Operands) -> dict[str, Array]:
    arrays = {"x": as_array(operands.x, "x")}
    for index, name in _OPTIONAL:
        if operands[index] is not None:
            arrays[name] = as_array(operands[index], name)
    return arrays


def run_backward(
    dy: Any, saved: Saved, out: Any, choice: Choice | None, totals: Any = None
) -> tuple[dict[str, Any], Executable]:
    """Returns the gradients by name. A synchronised one, given no `TOTALS`, returns this rank's."""
    arrays = {"x": saved._x, "saved": saved._statistics, **saved._reserve}
    for name, array in arrays.items():
        if array.storage is not None:
            array.locate(f"the forward's {name}")
    arrays["dy"] = as_array(dy, "dy")
    if out is not None:
        arrays["out"] = as_array(out, "out")
    if totals is not None:
        arrays[TOTALS] = as_array(totals, TOTALS)
    choice = saved._choice if choice is None else choice
    _, results, executable = backends.run(choice, plan_backward, arrays, (saved._settings,))
    gradients = {"dx": out, "dweight": None, "dbias": None, "dresidual": None, "dfilters": None}
    for name in (*gradients, TOTALS):
        if name in results:
            gradients[name] = results[name].native
    return gradients, executable


def plan_forward(
    plan: PlanBuilder, arrays: dict[str, Array], backend: Backend, *fields: Any
) -> Settings:
    """`fields` are a `NormSpec`'s, which the pipeline has apart so as to key on their types too."""
    spec = NormSpec(*fields)
    x, view = view_of(arrays["x"], spec)
    out, residual = (checks.optional_like(arrays.get(n), n, x) for n in ("out", "residual"))
    weight, bias, mean, variance = (
        checks.optional_per_channel(arrays.get(name), name, x, view)
        for name in ("weight", "bias", "running_mean", "running_var")
    )
    counter = checks.counter(arrays[COUNTER], COUNTER, x) if COUNTER in arrays else None
    activation = checks.activation(spec.activation, spec.negative_slope, residual is not None)
    follows = None
    if filters := arrays.get("filters"):
        follows = convolution.checked(x, filters, spec.channel_axis, spec.stride, spec.activation)
    settings = Settings(
        view=view,
        weight=layout_or_none(weight),
        bias=layout_or_none(bias),
        training=(training := checks.flag(spec.training, "training")),
        eps=checks.finite(spec.eps, "eps", 0),
        ddof=checks.degrees_of_freedom(spec.ddof, "ddof"),
        activation=activation,
        had_residual=residual is not None,
        x_overwritten=out is not None and checks.same_elements(out, x),
        convolution=follows,
    )
    momentum = None if spec.momentum is None else checks.finite(spec.momentum, "momentum")
    running_ddof = checks.degrees_of_freedom(spec.running_ddof, "running_ddof")
    checks.together(mean, variance)
    if not training and mean is None:
        raise ValueError("running_mean and running_var must be given when training=False")
    if training and not backend.spans_ranks:
        checks.enough_values(x, view, settings.ddof, "ddof")
        checks.enough_values(x, view, 0 if mean is None else running_ddof, "running_ddof")
    if training and mean is not None and momentum is None and counter is None:
        raise ValueError("num_batches_tracked must be given when momentum=None, got None")
    state = {"running_mean": mean, "running_var": variance, COUNTER: counter}
    read = {"x": None if settings.x_overwritten else x, "weight": weight, "bias": bias}
    read |= {"residual": residual, "filters": filters}
    checks.outputs({"out": out, **(state if training else {})}, read if training else read | state)
    _accept(backend, x, settings)
    staging = backend.staging(plan, view)
    if isinstance(backend, SyncBackend) and TOTALS not in arrays:
        backend.share_moments(plan, view, staging.tensor(x))
        return settings

    counter = counter if training else None
    plan.mutated += [name for name, array in (("out", out), (COUNTER, counter)) if array]
    if view.groups is not None and mean:  # torch counts these writes in instance norm only
        plan.mutated += ["running_mean", "running_var"]
    y = out or plan.output("y", follows.y if follows else view.result)
    further_rows = follows.taps if follows else backend.spans_ranks
    # A temporary, because a captured graph writes it even if the caller drops `saved`.
    table = plan.temporary(statistics_layout(view, further_rows), "statistics")
    statistics = Statistics(table, view)
    if _nothing_to_do(view, backend):
        plan.fill(statistics.array, math.nan)
        return settings
    counts_on_host = counter is not None and _is_counted_apart(counter, x)
    if counts_on_host:
        plan.call(_refuse_capture)
    elif counter is not None:
        plan.written.append(counter)
    job = Forward(
        view=view,
        x=_staged(staging, x, settings, view.working),
        y=_staged(staging, y, settings, settings.working_y, read=False, write=True),
        weight=staging.per_channel(weight),
        bias=staging.per_channel(bias),
        running_mean=staging.per_channel(mean, write=training),
        running_var=staging.per_channel(variance, write=training),
        counter=None if counts_on_host else counter,
        statistics=statistics,
        training=training,
        momentum=momentum,
        eps=settings.eps,
        ddof=settings.ddof,
        running_ddof=running_ddof,
        activation=settings.activation,
        residual=residual and staging.tensor(residual),
        totals=arrays.get(TOTALS),
        convolution=follows,
        filters=staging.in_layout(filters, follows.filters) if filters and follows else None,
    )
    backend.forward(plan, job)
    staging.commit()
    if counts_on_host:
        plan.call(_count_on_host, counter)
    return settings


def plan_backward(
    plan: PlanBuilder, arrays: dict[str, Array], backend: Backend, settings: Settings
) -> None:
    x, saved, view = arrays["x"], arrays["saved"], settings.view
    follows, out = settings.convolution, checks.optional_like(arrays.get("out"), "out", x)
    dy = checks.like(arrays["dy"], "dy", *((x.seen_as(follows.y), "y") if follows else (x, "x")))
    if settings.x_overwritten and settings.needs_x:
        raise ValueError(
            "saved must come from a forward that kept x, but out=x overwrote it, "
            "and this backward needs it"
        )
    if out is not None:
        read = {"dy": None if checks.same_elements(out, dy) else dy, "saved": saved}
        checks.outputs({"out": out}, read | {"x": None if settings.x_overwritten else x})
        plan.mutated.append("out")
    _accept(backend, x, settings)

    sums_only = backend.spans_ranks and TOTALS not in arrays
    dx = None if sums_only else out or plan.output("dx", view.result)
    dweight, dbias = (
        plan.output(name, row_major(layout.shape, layout.dtype)) if layout else None
        for name, layout in (("dweight", settings.weight), ("dbias", settings.bias))
    )
    dresidual = plan.output("dresidual", view.result) if dx and settings.had_residual else None
    dfilters = plan.output("dfilters", follows.filters) if follows else None
    if _nothing_to_do(view, backend):
        for gradient in filter(None, (dweight, dbias, dfilters)):
            plan.fill(gradient, 0)
        return
    staging = backend.staging(plan, view)
    job = Backward(
        view=view,
        x=_staged(staging, x, settings, view.working),
        dy=(dy := _staged(staging, dy, settings, settings.working_y)),
        dx=staging.tensor(dx, read=False, write=True) if dx else dy,
        dweight=staging.per_channel(dweight, read=False, write=True),
        dbias=staging.per_channel(dbias, read=False, write=True),
        statistics=Statistics(saved, view),
        training=settings.training,
        eps=settings.eps,
        ddof=settings.ddof,
        activation=settings.activation,
        dresidual=dresidual and staging.tensor(dresidual, read=False, write=True),
        reserve={name: arrays[name] for name in backend.reserve if name in arrays},
        totals=arrays.get(TOTALS),
        convolution=follows,
        dfilters=dfilters,
    )
    if sums_only and settings.had_residual:  # dy stands in for the results, which are not written
        job = job._replace(dresidual=dy)
    backend.backward(plan, job)
    staging.commit()


def view_of(x: Array, spec: NormSpec) -> tuple[Array, ReductionView]:
    """Which values share a mean. With its running statistics, instance norm is batch norm."""
    if spec.norm != "batch":
        grouped = checks.grouped(x, spec.channel_axis, spec.norm, spec.num_groups)
        if checks.flag(spec.training, "training"):
            return grouped
    return checks.tensor(x, spec.channel_axis)


def _staged(
    staging: Staging, array: Array, settings: Settings, dense: TensorLayout, **uses: bool
) -> Array:
    """The kernels with a convolution take no slice of channels."""
    if settings.convolution:
        return staging.in_layout(array, dense, **uses)
    return staging.tensor(array, **uses)


def _accept(backend: Backend, x: Array, settings: Settings) -> None:
    view, norm = settings.view, "depthwise" if settings.convolution else "batch"
    if view.groups is not None:
        norm = "group" if view.group_size > 1 else "instance"
    if not backend.takes(norm):
        raise BackendError(NEEDS[norm])
    backend.accept(x.device)


def _nothing_to_do(view: ReductionView, backend: Backend) -> bool:
    return not view.working.size and not backend.spans_ranks


def _is_counted_apart(counter: Array, x: Array) -> bool:
    """By NumPy, if the kernels cannot reach it. One in a safetensors file can start at any byte."""
    return counter.device != x.device or not counter.aligned_to(counter.layout.dtype.itemsize)


def _refuse_capture(ctx: ExecutionContext) -> None:
    if ctx.capturing():
        raise ValueError(
            "num_batches_tracked must be on x's device in a captured graph, whose replays "
            "cannot count on the host, got a host array"
        )


def _count_on_host(ctx: ExecutionContext, counter: Array) -> None:
    numpy_view(counter)[...] += 1
