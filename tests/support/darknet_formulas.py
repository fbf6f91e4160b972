"""Darknet's ten formulas in float64, each with the error allowed besides its result's rounding."""

import numpy as np

from nbnorm.testing.oracle.tolerances import TOLERANCE, ErrorBound
from nbnorm.testing.reference import total

TENSORS = ("x", "x_norm", "delta")
ARGUMENTS = {  # in Darknet's order; the star marks what is written, if not the result
    "fast_mean": "x",
    "fast_variance": "x mean",
    "normalize": "*x mean variance",
    "scale_bias": "*x scales",
    "add_bias": "*x biases",
    "backward_bias": "*bias_updates delta",
    "backward_scale": "x_norm delta *scale_updates",
    "fast_mean_delta": "delta variance",
    "fast_variance_delta": "x delta mean variance",
    "normalize_delta": "x mean variance mean_delta variance_delta *delta",
}


def argument_names(kernel):
    return ARGUMENTS[kernel].replace("*", "").split()


def written_by(kernel):
    return next((name[1:] for name in ARGUMENTS[kernel].split() if name[0] == "*"), None)


@np.errstate(all="ignore")
def bound_for(kernel, arrays, eps=1e-5, ddof=1):
    """`arrays` has all of the arguments of all the kernels."""
    shape = arrays["x"].shape
    axes, m = (0, *range(2, len(shape))), arrays["x"].size // shape[1]
    per_filter = (1, -1) + (1,) * (len(shape) - 2)
    a = {
        name: array.astype(float).reshape(shape if name in TENSORS else per_filter)
        for name, array in arrays.items()
    }
    x, delta, centred = a["x"], a["delta"], a["x"] - a["mean"]
    root = np.sqrt(a["variance"] + eps)

    def terms(*parts):
        return sum(parts), sum(map(np.abs, parts))

    def reduced(values, start=0.0):
        """As for dweight and dbias, rounding errors may add up like a random walk."""
        exact = total(values, axes)
        return start + exact, np.abs(start) + 5 * (np.abs(exact) + np.sqrt(total(values**2, axes)))

    formulas = {
        "fast_mean": lambda: (total(x, axes) / m, np.sqrt(total(x**2, axes) / m)),
        "fast_variance": lambda: terms(total(centred**2, axes) / (m - ddof)),
        "normalize": lambda: terms(centred / root),
        "scale_bias": lambda: terms(x * a["scales"]),
        "add_bias": lambda: terms(x, a["biases"]),
        "backward_bias": lambda: reduced(delta, a["bias_updates"]),
        "backward_scale": lambda: reduced(delta * a["x_norm"], a["scale_updates"]),
        "fast_mean_delta": lambda: reduced(-delta / root),
        "fast_variance_delta": lambda: reduced(-0.5 * delta * centred / root**3),
        "normalize_delta": lambda: terms(
            delta / root, 2 * a["variance_delta"] * centred / m, a["mean_delta"] / m
        ),
    }
    exact, scale = formulas[kernel]()
    u = TOLERANCE["float64" if arrays["x"].dtype == np.float64 else "float32"]
    return ErrorBound(np.ascontiguousarray(exact), u * scale)
