"""Darknet's ten kernels: their arguments, and their results in float64 with the error allowed."""

from typing import Any, NamedTuple

import numpy as np

from ..oracle.tolerances import TOLERANCE, ErrorBound
from ..reference import total

TENSORS = ("x", "x_norm", "delta")
SCALARS = ("eps", "ddof")


class Signature(NamedTuple):
    """Of a plain kernel. Its tuned function returns the `written` array, unless it `updates` it."""

    parameters: tuple[str, ...]
    written: str
    updates: bool  # it reads what it writes

    @property
    def arrays(self) -> tuple[str, ...]:
        return tuple(name for name in self.parameters if name not in SCALARS)

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(name for name in self.arrays if self.updates or name != self.written)

    @property
    def reduces(self) -> bool:
        return self.written not in TENSORS

    @property
    def passes(self) -> int:
        """How many times it reads or writes a whole tensor."""
        return sum(name in TENSORS for name in (*self.inputs, self.written))


def _sets(written: str, parameters: str) -> Signature:
    return Signature(tuple(parameters.split()), written, updates=False)


def _updates(written: str, parameters: str) -> Signature:
    return Signature(tuple(parameters.split()), written, updates=True)


SIGNATURES = {  # by the tuned function's name. The plain kernel's ends in "_kernel"
    "fast_mean": _sets("mean", "x mean"),
    "fast_variance": _sets("variance", "x mean variance ddof"),
    "normalize": _updates("x", "x mean variance eps"),
    "scale_bias": _updates("x", "x scales"),
    "add_bias": _updates("x", "x biases"),
    "backward_bias": _updates("bias_updates", "bias_updates delta"),
    "backward_scale": _updates("scale_updates", "x_norm delta scale_updates"),
    "fast_mean_delta": _sets("mean_delta", "delta variance mean_delta eps"),
    "fast_variance_delta": _sets("variance_delta", "x delta mean variance variance_delta eps"),
    "normalize_delta": _updates("delta", "x mean variance mean_delta variance_delta delta eps"),
}


@np.errstate(all="ignore")
def bound_for(kernel: str, arrays: dict[str, Any], eps: float = 1e-5, ddof: int = 1) -> ErrorBound:
    """Of what the kernel writes. `arrays` has its inputs, by name."""
    given = {name: arrays[name] for name in SIGNATURES[kernel].inputs}
    tensor = next(array for name, array in given.items() if name in TENSORS)
    axes, m = (0, *range(2, tensor.ndim)), tensor.size // tensor.shape[1]
    per_filter = (1, -1) + (1,) * (tensor.ndim - 2)
    a = {
        name: array.astype(float).reshape(tensor.shape if name in TENSORS else per_filter)
        for name, array in given.items()
    }
    x: Any = a.get("x")
    delta: Any = a.get("delta")
    centred: Any = x - a["mean"] if "mean" in a else None
    root: Any = np.sqrt(a["variance"] + eps) if "variance" in a else None

    def terms(*parts: Any) -> tuple[Any, Any]:
        return sum(parts), sum(map(np.abs, parts))

    def reduced(values: Any, start: Any = 0.0) -> tuple[Any, Any]:
        """As for dweight and dbias, rounding errors may add up like a random walk."""
        exact = total(values, axes)
        return start + exact, np.abs(start) + 5 * (np.abs(exact) + np.sqrt(total(values**2, axes)))

    formulas = {  # each gives the result, and the size that its error is measured against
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
    u = TOLERANCE["float64" if tensor.dtype == np.float64 else "float32"]
    return ErrorBound(np.ascontiguousarray(exact), u * scale)
