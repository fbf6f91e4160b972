"""The tolerance: how far each result may lie from float64's. docs/accuracy.md explains it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from ..reference import Floats, Reference, ReferenceGradients, total

TOLERANCE = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-5, "float64": 1e-11}
LARGEST_SQUARES = {"float32": 3e38, "float64": 1.7e308}  # of count * variance
BLOCK = 1 << 13
PER_CHANNEL = ("dweight", "dbias", "running_mean", "running_var")


@dataclass(frozen=True)
class ErrorBound:
    """The exact value of one result, and the error allowed besides its own rounding."""

    exact: Floats
    allowed: Floats
    may_be_nan: Any = False  # where NaN is right too

    @np.errstate(all="ignore")
    def shares(self, result: Any) -> Floats:
        """Each element's error as a share of what is allowed: above 1 is wrong."""
        limits = ml_dtypes.finfo(result.dtype)
        got = np.asarray(result, np.float64).reshape(self.exact.shape)
        allowed = self.allowed + _last_place(self.exact, limits)
        shares: Floats = np.abs(got - self.exact) / allowed
        if np.isfinite(shares).all():
            return shares
        # Rounding may overflow, and where float64 is not finite, the result must not be either.
        overflowed = np.isinf(got) & (np.sign(got) * self.exact + allowed > float(limits.max))
        right = overflowed | (got == self.exact) | ~(np.isfinite(self.exact) | np.isfinite(got))
        right |= self.may_be_nan & np.isnan(got)
        return np.where(right, 0.0, np.where(np.isnan(shares), np.inf, shares))

    def worst(self, result: Any) -> float:
        return max(float(bound.shares(got).max(initial=0.0)) for bound, got in self._blocks(result))

    @np.errstate(all="ignore")
    def largest_error(self, result: Any) -> float:
        """Over the elements that are finite in float64."""
        errors = [
            np.abs(got - bound.exact).max(initial=0.0, where=np.isfinite(bound.exact))
            for bound, got in self._blocks(result)
        ]
        return float(np.max(errors))

    def _blocks(self, result: Any) -> Iterator[tuple[ErrorBound, Any]]:
        """This bound and the result in pieces whose intermediates stay in the processor's cache."""
        whole = self.exact, self.allowed, self.may_be_nan, result.reshape(self.exact.shape)
        if self.exact.size <= BLOCK:
            yield self, whole[-1]
            return
        flat = [np.broadcast_to(array, self.exact.shape).reshape(-1) for array in whole]
        for start in range(0, self.exact.size, BLOCK):
            *bound, got = (array[start : start + BLOCK] for array in flat)
            yield ErrorBound(*bound), got


@np.errstate(all="ignore")
def forward_bounds(exact: Reference, dtype: str) -> dict[str, ErrorBound]:
    """For y, mean and invstd, and for the running statistics if they were updated."""
    t, u = tolerances_of(dtype)
    bounds = {
        "y": ErrorBound(exact.y, t * y_scale(exact)),
        "mean": ErrorBound(exact.mean, u * (np.abs(exact.mean) + np.sqrt(exact.variance))),
        "invstd": ErrorBound(exact.invstd, u * exact.invstd),
    }
    if exact.training and exact.running_mean is not None and exact.running_var is not None:
        scale = np.abs(exact.running_mean) + np.sqrt(np.abs(exact.running_var))
        bounds["running_mean"] = ErrorBound(exact.running_mean, u * scale)
        bounds["running_var"] = ErrorBound(exact.running_var, u * np.abs(exact.running_var))
    return bounds


@np.errstate(all="ignore")
def backward_bounds(
    gradients: ReferenceGradients, exact: Reference, dy: Any, dtype: str
) -> dict[str, ErrorBound]:
    t, u = tolerances_of(dtype)
    squares = total(np.square(without_what_stops(dy, exact.off, exact)), exact.plane_axes)
    norm = np.sqrt(total(squares, exact.parameter_axes))
    if not exact.training:  # each dx then depends on its own dy alone, whatever else is NaN
        squares = total(np.square(without_what_stops(dy, True, exact)), exact.plane_axes)
    weighted_rms = np.sqrt(total(exact.weight**2 * squares, exact.reduced_axes) / exact.count)
    dx_scale = exact.invstd * weighted_rms * (1 + np.abs(exact.normalized))
    if not exact.training:  # or whatever x is
        dx_scale = np.where(np.isfinite(dx_scale), dx_scale, 0.0)
    bounds = {
        "dx": ErrorBound(gradients.dx, t * (np.abs(gradients.dx) + dx_scale)),
        "dweight": ErrorBound(gradients.dweight, 5 * u * (np.abs(gradients.dweight) + norm)),
        "dbias": ErrorBound(gradients.dbias, 5 * u * (np.abs(gradients.dbias) + norm)),
    }
    if exact.residual is not None:
        bounds["dresidual"] = ErrorBound(gradients.dz, u * np.abs(gradients.dz))
    return bounds


@np.errstate(all="ignore")
def excuse_nan_past_the_range(
    bounds: dict[str, ErrorBound], exact: Reference, dtype: str
) -> dict[str, ErrorBound]:
    """Where a channel's variance does not fit the arithmetic, its results are right or NaN."""
    arithmetic = "float64" if dtype == "float64" else "float32"
    too_wide = exact.training & (exact.count * exact.variance > LARGEST_SQUARES[arithmetic])
    too_narrow = exact.invstd**-2 < np.finfo(arithmetic).smallest_normal

    def excused(name: str) -> Any:
        needs_invstd = name in ("y", "invstd", "dx", "dweight", "dfilters")
        where = too_wide | too_narrow if needs_invstd else too_wide
        return where.any(exact.parameter_axes, keepdims=True) if name in PER_CHANNEL else where

    return {name: replace(bound, may_be_nan=excused(name)) for name, bound in bounds.items()}


def without_what_stops(dy: Any, off: Any, exact: Reference) -> Floats:
    """dy in y's shape, less any NaN or infinity at a unit that is off. Those excuse no error."""
    dy = np.asarray(dy, np.float64).reshape(exact.y.shape)
    return dy if off is False else np.where(off & ~np.isfinite(dy), 0.0, dy)


def y_scale(exact: Reference) -> Floats:
    """The size of the terms that y is the sum of."""
    scale: Floats = 1 + np.abs(exact.weight * exact.normalized) + np.abs(exact.bias)
    return scale if exact.residual is None else scale + np.abs(exact.residual)


def _last_place(values: Floats, limits: Any) -> Floats:
    """One unit in the last place of each value, were it of the type that has these limits."""
    power_of_two = (values.view(np.int64) & 0x7FF0_0000_0000_0000).view(np.float64)
    np.clip(power_of_two, float(limits.smallest_normal), float(limits.max), out=power_of_two)
    return power_of_two * float(limits.eps)


def tolerances_of(dtype: str) -> tuple[float, float]:
    """For tensors, and for per-channel results, which are computed in float32 or better."""
    return TOLERANCE[dtype], TOLERANCE["float64" if dtype == "float64" else "float32"]
