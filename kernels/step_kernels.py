"""Darknet's ten batch norm kernels, each one pass over the tensor and one per-channel step."""

from __future__ import annotations

import math
from typing import Any

from . import checks, step_channels
from .operands import Engine, Operands, native_passes
from .passes import NOT_GIVEN, Passes
from .step_channels import Affine, Centres, Delta, Reduction, Spread, Variance


class StepKernels:
    """The package exports the methods of one of these; tests give it other engines.

    Tensors are (batch, filters, ...), with m values for each filter. The other arrays have one
    value for each filter, in any shape and float dtype.
    """

    def __init__(self, engine: Engine = native_passes) -> None:
        self._engine = engine

    def fast_mean(self, x: Any, *, out: Any = None) -> Any:
        """sum(x) / m, for each filter."""
        given = Operands({"x": x}, {"out": out}, "out")
        return _result(out, self._scaled_mean(given, 1.0, 0.0, math.nan))

    def fast_variance(self, x: Any, mean: Any, *, ddof: int = 1, out: Any = None) -> Any:
        """sum((x - mean)**2) / (m - ddof), for each filter."""
        given = Operands({"x": x}, {"mean": mean, "out": out}, "out")
        ddof, count = checks.degrees_of_freedom(ddof, "ddof"), given.layout.count
        if given.x.form.size and count <= ddof:
            raise ValueError(
                f"ddof must be below the number of values per channel, which is {count} for x of "
                f"shape {given.x.form.shape}, got {ddof}"
            )

        def queue(passes: Passes) -> None:
            result, centre = given.parameter("out"), given.parameter("mean")
            job = Variance(result, centre, float(count), float(count - ddof))
            passes.finish(step_channels.variance_about, passes.moments(given.address("x")), job)

        return _result(out, given.run(self._engine, queue, math.nan))

    def normalize(self, x: Any, mean: Any, variance: Any, *, eps: float = 1e-5) -> None:
        """x = (x - mean) / sqrt(variance + eps), in place."""
        self._affine(Operands({"x": x}, {"mean": mean, "variance": variance}, "x"), _eps(eps))

    def scale_bias(self, x: Any, scales: Any) -> None:
        """x *= scales, in place."""
        self._affine(Operands({"x": x}, {"scales": scales}, "x"), 0.0)

    def add_bias(self, x: Any, biases: Any) -> None:
        """x += biases, in place."""
        self._affine(Operands({"x": x}, {"biases": biases}, "x"), 0.0)

    def backward_bias(self, bias_updates: Any, delta: Any) -> None:
        """bias_updates += sum(delta)."""
        given = Operands({"delta": delta}, {"bias_updates": bias_updates}, "bias_updates")
        self._scaled_mean(given, float(given.layout.count), 0.0, None)

    def backward_scale(self, x_norm: Any, delta: Any, scale_updates: Any) -> None:
        """scale_updates += sum(delta * x_norm)."""
        tensors = {"x_norm": x_norm, "delta": delta}
        given = Operands(tensors, {"scale_updates": scale_updates}, "scale_updates")
        self._scaled_products(given, 1.0, 0.0, None)

    def fast_mean_delta(
        self, delta: Any, variance: Any, *, eps: float = 1e-5, out: Any = None
    ) -> Any:
        """-sum(delta) / sqrt(variance + eps), for each filter."""
        given = Operands({"delta": delta}, {"variance": variance, "out": out}, "out")
        return _result(out, self._scaled_mean(given, -float(given.layout.count), _eps(eps), 0.0))

    def fast_variance_delta(
        self, x: Any, delta: Any, mean: Any, variance: Any, *, eps: float = 1e-5, out: Any = None
    ) -> Any:
        """-sum(delta * (x - mean)) / 2 / (variance + eps)**1.5, for each filter."""
        per_channel = {"mean": mean, "variance": variance, "out": out}
        given = Operands({"x": x, "delta": delta}, per_channel, "out")
        return _result(out, self._scaled_products(given, -0.5, _eps(eps), 0.0))

    def normalize_delta(
        self,
        x: Any,
        mean: Any,
        variance: Any,
        mean_delta: Any,
        variance_delta: Any,
        delta: Any,
        *,
        eps: float = 1e-5,
    ) -> None:
        """delta = delta / sqrt(variance + eps) + (2 variance_delta (x - mean) + mean_delta) / m.

        It works in place.
        """
        deltas = {"mean_delta": mean_delta, "variance_delta": variance_delta}
        per_channel = {"mean": mean, "variance": variance, **deltas}
        given, eps = Operands({"x": x, "delta": delta}, per_channel, "delta"), _eps(eps)

        def queue(passes: Passes) -> None:
            job = Delta(
                given.parameter("mean"),
                _spread(given, eps),
                given.parameter("mean_delta"),
                given.parameter("variance_delta"),
                float(given.layout.count),
            )
            coefficients = passes.each_channel(step_channels.delta_map, given.layout.channels, job)
            gradient = given.address("delta")
            passes.input_gradient(given.address("x"), gradient, gradient, coefficients)

        given.run(self._engine, queue, None)

    def _affine(self, given: Operands, eps: float) -> None:
        def queue(passes: Passes) -> None:
            mean, scales, biases = map(given.parameter, ("mean", "scales", "biases"))
            job = Affine(mean, _spread(given, eps), scales, biases)
            coefficients = passes.each_channel(step_channels.affine_map, given.layout.channels, job)
            passes.normalize(given.address("x"), given.address("x"), coefficients)

        given.run(self._engine, queue, None)

    def _scaled_mean(
        self, given: Operands, factor: float, eps: float, if_empty: float | None
    ) -> Any:
        def queue(passes: Passes) -> None:
            partials = passes.moments(given.tensors[0].address)
            passes.finish(step_channels.scaled_mean, partials, _reduction(given, factor, eps))

        return given.run(self._engine, queue, if_empty)

    def _scaled_products(
        self, given: Operands, factor: float, eps: float, if_empty: float | None
    ) -> Any:
        def queue(passes: Passes) -> None:
            x, delta = given.tensors
            partials = passes.gradient_sums(x.address, delta.address, _centres(given, passes))
            passes.finish(step_channels.scaled_products, partials, _reduction(given, factor, eps))

        return given.run(self._engine, queue, if_empty)


def _centres(given: Operands, passes: Passes) -> int:
    """The address of the means, or of zeros, in the type of the arithmetic."""
    mean, real, channels = given.parameter("mean"), given.x.form.dtype.real, given.layout.channels
    if mean.code == real.code:
        return mean.address
    address = given.place.scratch(channels * real.itemsize)
    passes.each_channel(step_channels.rounded_mean, channels, Centres(address, mean))
    return address


def _reduction(given: Operands, factor: float, eps: float) -> Reduction:
    """`out` is overwritten, and any other target is added to."""
    result = given.parameter(given.target)
    addend = NOT_GIVEN if given.target == "out" else result
    return Reduction(result, addend, factor, given.parameter("mean"), _spread(given, eps))


def _spread(given: Operands, eps: float) -> Spread:
    return Spread(given.parameter("variance"), eps)


def _eps(value: Any) -> float:
    return checks.finite(value, "eps", 0)


def _result(out: Any, written: Any) -> Any:
    """Another library's `out` is seen through CuPy, but the caller gets their own object back."""
    return written if out is None else out
