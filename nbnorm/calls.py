"""One call's arguments: checked, made dense, and given to a back end as a job."""

from __future__ import annotations

import math
from typing import Any

from . import backends
from .backends import Backend, Choice
from .kernels import checks
from .kernels.activations import IDENTITY
from .kernels.arrays import Array, numpy_view
from .kernels.forms import Form, contiguous_form
from .kernels.places import Place
from .kernels.problem import Backward, Forward, Outline, Statistics
from .kernels.staging import Stage
from .results import Settings, form_or_none


class ForwardCall:
    """Making one raises for any bad argument; `batch_norm` says what they mean."""

    def __init__(
        self,
        arrays: list[Array | None],
        training: Any,
        momentum: Any,
        eps: Any,
        channel_axis: Any,
        ddof: Any,
        running_ddof: Any,
        activation: Any,
        negative_slope: Any,
    ) -> None:
        given, out, weight, bias, running_mean, running_var, counter, residual = arrays
        x, layout = self.x, self.layout = checks.tensor(given, channel_axis)
        self.out = out and checks.like(out, "out", x)
        self.residual = residual and checks.like(residual, "residual", x)
        self.weight = checks.optional_per_channel(weight, "weight", x, layout)
        self.bias = checks.optional_per_channel(bias, "bias", x, layout)
        self.running_mean = checks.optional_per_channel(running_mean, "running_mean", x, layout)
        self.running_var = checks.optional_per_channel(running_var, "running_var", x, layout)
        self.counter = counter and checks.counter(counter, "num_batches_tracked", x)
        self.training, self.eps = checks.flag(training, "training"), checks.finite(eps, "eps", 0)
        self.momentum = None if momentum is None else checks.finite(momentum, "momentum")
        self.ddof = checks.degrees_of_freedom(ddof, "ddof")
        self.running_ddof = checks.degrees_of_freedom(running_ddof, "running_ddof")
        self.activation = checks.activation(activation, negative_slope, residual is not None)
        self.in_place = out is not None and checks.same_elements(out, x)
        self.counter_on_host = counter is not None and counter.device != x.device
        self._check_statistics()
        self._check_overlap()

    def outline(self) -> Outline:
        fused = self.residual is not None or self.activation.kind != IDENTITY
        tensors = self.x, self.out, self.residual
        return Outline(self.layout, tensors, self.training, self.training, fused)

    def settings(self, choice: Choice) -> Settings:
        return Settings(
            weight=form_or_none(self.weight),
            bias=form_or_none(self.bias),
            training=self.training,
            ddof=self.ddof,
            eps=self.eps,
            choice=tuple(choice) if isinstance(choice, list) else choice,
            activation=self.activation,
            had_residual=self.residual is not None,
            x_overwritten=self.in_place,
        )

    def run(
        self, place: Place, candidates: list[Backend], y: Array, statistics: Statistics
    ) -> tuple[str, Any]:
        """Returns the name of the back end that ran it, and its reserve."""
        if self.x.form.size == 0:
            _fill(place, statistics.array, math.nan)
            return candidates[0].name, None
        momentum, host_count = self.momentum, None
        if self.training and self.counter is not None and self.counter_on_host:
            host_count = _host_count(self.counter, place)
            momentum = 1 / (host_count.item() + 1) if momentum is None else momentum
        stage = Stage(place, self.layout)
        job = Forward(
            place=place,
            layout=self.layout,
            x=stage.tensor(self.x),
            y=stage.tensor(y, read=False, write=True),
            weight=stage.per_channel(self.weight),
            bias=stage.per_channel(self.bias),
            running_mean=stage.per_channel(self.running_mean, write=self.training),
            running_var=stage.per_channel(self.running_var, write=self.training),
            counter=self.counter if self.training and host_count is None else None,
            statistics=statistics,
            training=self.training,
            momentum=momentum,
            eps=self.eps,
            ddof=self.ddof,
            running_ddof=self.running_ddof,
            activation=self.activation,
            residual=self.residual and stage.tensor(self.residual),
        )
        name = backends.run(candidates, job)
        stage.commit()
        if host_count is not None:
            host_count += 1
        return name, job.reserve

    def _check_statistics(self) -> None:
        tracked = self.running_mean is not None
        checks.together(self.running_mean, self.running_var)
        if not self.training:
            if not tracked:
                raise ValueError("running_mean and running_var must be given when training=False")
            return
        checks.enough_values(self.x, self.layout, self.ddof, "ddof")
        if tracked:
            checks.enough_values(self.x, self.layout, self.running_ddof, "running_ddof")
            if self.momentum is None and self.counter is None:
                raise ValueError("num_batches_tracked must be given when momentum=None, got None")

    def _check_overlap(self) -> None:
        read = {
            "x": None if self.in_place else self.x,
            "weight": self.weight,
            "bias": self.bias,
            "residual": self.residual,
        }
        state = {
            "running_mean": self.running_mean,
            "running_var": self.running_var,
            "num_batches_tracked": self.counter,
        }
        if self.training:
            checks.outputs({"out": self.out, **state}, read)
        else:
            checks.outputs({"out": self.out}, read | state)


class BackwardCall:
    """Making one raises for any bad argument."""

    def __init__(
        self,
        dy: Array,
        out: Array | None,
        x: Array,
        statistics: Statistics,
        settings: Settings,
        reserve: Any,
    ) -> None:
        self.dy, self.out = checks.like(dy, "dy", x), out and checks.like(out, "out", x)
        self.x, self.statistics, self.settings, self.reserve = x, statistics, settings, reserve
        if settings.x_overwritten and settings.needs_x:
            raise ValueError(
                "saved must come from a forward that kept x, but out=x overwrote it, "
                "and this backward needs it"
            )
        if out is not None:
            read = {
                "dy": None if checks.same_elements(out, dy) else dy,
                "x": None if settings.x_overwritten else x,
                "saved": statistics.array,
            }
            checks.outputs({"out": out}, read)

    def outline(self) -> Outline:
        settings, tensors = self.settings, (self.x, self.dy, self.out)
        reduces = settings.training or settings.weight is not None or settings.bias is not None
        fused = settings.had_residual or settings.activation.kind != IDENTITY
        return Outline(self.statistics.layout, tensors, settings.training, reduces, fused)

    def result_forms(self) -> dict[str, Form]:
        """Those of the gradients that must be allocated, by name."""
        tensor, weight, bias = (
            self.statistics.layout.result,
            self.settings.weight,
            self.settings.bias,
        )
        forms = {
            "dx": None if self.out else tensor,
            "dweight": weight and contiguous_form(weight.shape, weight.dtype),
            "dbias": bias and contiguous_form(bias.shape, bias.dtype),
            "dresidual": tensor if self.settings.had_residual else None,
        }
        return {name: form for name, form in forms.items() if form is not None}

    def run(self, place: Place, candidates: list[Backend], results: dict[str, Array]) -> str:
        """Returns the name of the back end that ran it."""
        if self.x.form.size == 0:
            for array in results.values():
                _fill(place, array, 0)
            return candidates[0].name
        settings, dresidual = self.settings, results.get("dresidual")
        stage = Stage(place, self.statistics.layout)
        job = Backward(
            place=place,
            layout=self.statistics.layout,
            x=stage.tensor(self.x),
            dy=stage.tensor(self.dy),
            dx=stage.tensor(self.out or results["dx"], read=False, write=True),
            dweight=stage.per_channel(results.get("dweight"), read=False, write=True),
            dbias=stage.per_channel(results.get("dbias"), read=False, write=True),
            statistics=self.statistics,
            training=settings.training,
            eps=settings.eps,
            ddof=settings.ddof,
            activation=settings.activation,
            dresidual=dresidual and stage.tensor(dresidual, read=False, write=True),
            reserve=self.reserve,
        )
        name = backends.run(candidates, job)
        stage.commit()
        return name


def _host_count(counter: Array, place: Place) -> Any:
    if place.capturing():
        raise ValueError(
            "num_batches_tracked must be on x's device in a captured graph, whose replays "
            "cannot count on the host, got a host array"
        )
    return numpy_view(counter)


def _fill(place: Place, array: Array, value: float) -> None:
    if array.form.size:
        with place.computing():
            place.view(array)[...] = value
