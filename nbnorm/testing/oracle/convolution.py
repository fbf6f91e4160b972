"""The tolerance of batch norm inside a depthwise convolution. docs/accuracy.md explains it."""

from dataclasses import replace
from typing import Any

import numpy as np

from .. import reference
from ..reference import Depthwise, Reference
from .tolerances import (
    ErrorBound,
    backward_bounds,
    excuse_nan_past_the_range,
    forward_bounds,
    tolerances_of,
    y_scale,
)

ARITHMETIC = "float32"  # nothing is rounded to x's type before a result is, so this sets the bounds


@np.errstate(all="ignore")
def convolution_bounds(exact: Reference, follows: Depthwise, dy: Any) -> dict[str, ErrorBound]:
    """The norm's bounds, carried through the sizes of the convolution's terms."""
    bounds, sizes = forward_bounds(exact, ARITHMETIC), follows.of_sizes()
    bounds["y"] = ErrorBound(follows.convolve(exact.y), sizes.convolve(bounds["y"].allowed))
    dy, (_, u) = np.asarray(dy, np.float64), tolerances_of(ARITHMETIC)
    gradients = reference.backward(follows.input_gradient(dy), exact)
    bounds |= backward_bounds(gradients, exact, sizes.input_gradient(np.abs(dy)), ARITHMETIC)
    dfilters = follows.filter_gradient(exact.y, dy)
    norm = np.sqrt(follows.filter_gradient(y_scale(exact) ** 2, dy**2))
    bounds["dfilters"] = ErrorBound(dfilters, 5 * u * (np.abs(dfilters) + norm))
    bounds = excuse_nan_past_the_range(bounds, exact, ARITHMETIC)
    # Where a tap meets the padding, to multiply by its zero is as right as to skip it.
    spoiled = ~np.isfinite(dfilters).all((2, 3), keepdims=True) | bounds["dfilters"].may_be_nan
    return bounds | {"dfilters": replace(bounds["dfilters"], may_be_nan=spoiled)}
