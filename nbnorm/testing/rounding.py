"""The tolerance, widened by what rounding may cost an honest batch norm: see docs/accuracy.md."""

from dataclasses import replace
from functools import cached_property
from typing import Literal

import ml_dtypes
import numpy as np

from . import reference
from .cases import Case
from .reference import Floats, Reference, total
from .tolerances import ErrorBound, y_scale

# strict: nbnorm's tolerance. two_pass: the variance is taken about a rounded mean.
# one_pass: it may also be E[x^2] - E[x]^2.
Tolerance = Literal["strict", "two_pass", "one_pass"]
STEPS = 16  # roundings besides those of the sum
# Of the activations with no slope to choose. Between kinks their second derivatives stay below 1,
# and at a kink their slopes jump by 1 at most.
STEEPEST = {"silu": 1.1, "mish": 1.1, "gelu": 1.13, "relu6": 1.0, "hardswish": 1.5}


class Standard:
    """The bars of one case under each tolerance. An infinite allowance means: not judged."""

    def __init__(self, case: Case, strict: dict[str, ErrorBound] | None = None) -> None:
        self.case = case
        self._bounds: dict[Tolerance, dict[str, ErrorBound]] = {"strict": strict or case.bars()}

    @cached_property
    def exact(self) -> Reference:
        return self.case.forward()

    def bounds(self, tolerance: Tolerance) -> dict[str, ErrorBound]:
        if tolerance not in self._bounds:
            losses = _losses(self.case, self.exact, tolerance == "one_pass")
            # The strict one allows for rounding the exact value; what is lost gets rounded too.
            case = self.case
            like = {"y": case.x, "dx": case.x, "dweight": case.weight, "dbias": case.bias}
            for name, array in (like | {"dresidual": case.residual}).items():
                if array is not None:
                    losses[name] = losses[name] * (1 + float(ml_dtypes.finfo(array.dtype).eps))
            self._bounds[tolerance] = {
                name: replace(bound, allowed=np.fmin(bound.allowed + losses.get(name, 0.0), np.inf))
                for name, bound in self._bounds["strict"].items()
            }
        return self._bounds[tolerance]


@np.errstate(all="ignore")
def _losses(case: Case, exact: Reference, one_pass: bool) -> dict[str, Floats]:
    """Bounds on the errors of the mean and variance, carried through to each result."""
    roundoff = 2.0**-53 if case.x.dtype == np.float64 else 2.0**-24
    of_a_sum = roundoff * (STEPS + exact.count / 2)  # relative, whatever the order of additions
    size, spread = np.abs(exact.mean), np.sqrt(exact.variance)
    mean, variance = STEPS * roundoff * size, np.zeros_like(size)
    if exact.training:
        mean = of_a_sum * (size + spread)
        variance = of_a_sum * spread**2 + 2 * mean * spread + mean**2
        if one_pass:
            variance += 3 * of_a_sum * size**2
    # Where the error may be as large as variance + eps itself, nothing can be asked of invstd.
    growth = 1 / np.sqrt(np.maximum(1 - variance * exact.invstd**2, 0))
    relative, shift = growth - 1, mean * exact.invstd * growth
    magnitude = np.abs(exact.normalized)
    normalized = shift + relative * magnitude

    dy, axes = np.asarray(case.dy, np.float64), exact.reduced_axes
    y, slope = _through_the_activation(case, exact, np.abs(exact.weight) * normalized)
    gradients, dz = reference.backward(dy, exact), np.abs(dy) * slope
    sum_size = np.abs(gradients.dbias) + np.sqrt(total(gradients.dz**2, axes))
    dot_size = np.abs(gradients.dweight) + np.sqrt(total((gradients.dz * magnitude) ** 2, axes))
    dbias, dweight = of_a_sum * sum_size, (of_a_sum + relative) * dot_size + shift * sum_size
    dx = relative * np.abs(gradients.dx)
    if exact.activation_slope is not None:
        dbias += total(dz, axes)
        dweight += total(dz * (magnitude + normalized), axes)
        dx += np.abs(exact.weight) * exact.invstd * growth * dz
    if exact.training:
        terms = dbias + magnitude * dweight + normalized * (dot_size + dweight)
        dx += np.abs(exact.weight) * exact.invstd * growth * terms / (exact.count - exact.ddof)
    momentum = abs(case.options.get("momentum", 0.1))
    return {
        "y": y,
        "mean": mean,
        "invstd": relative * exact.invstd,
        "running_mean": momentum * mean + STEPS * roundoff * size,
        "running_var": momentum * variance * exact.count / max(exact.count - 1, 1),
        "dx": dx,
        "dweight": dweight,
        "dbias": dbias,
        "dresidual": dz,
    }


def _through_the_activation(case: Case, exact: Reference, z: Floats) -> tuple[Floats, Floats]:
    """From a bound on the error of the activation's input, those on its value and its slope."""
    activation = case.options.get("activation")
    if activation is None:
        return z, np.zeros(())
    if activation in reference.SMOOTH:
        return STEEPEST[activation] * z, z
    # The terms of z may be rounded to x's type before its side of a kink is taken.
    width = z + float(ml_dtypes.finfo(case.x.dtype).eps) * y_scale(exact)
    clear = reference.distance_to_a_kink(exact.z, activation) > width
    if activation in reference.CLAMPED:
        return STEEPEST[activation] * z, np.where(clear, z, 1 + z)
    negative_slope = case.options.get("negative_slope", 0.1)
    below = float(reference.activate(np.array(-1.0), activation, negative_slope)[1])
    return max(abs(below), 1) * z, np.where(clear, 0.0, abs(1 - below))
