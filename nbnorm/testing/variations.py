"""Changes to a case whose effect on the results is known."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .cases import Case, Results
from .reference import KINKS, PIECEWISE_LINEAR, Floats, total
from .standard import Standard, Tolerance
from .tolerances import ErrorBound
from .transfer import stored_like

STEP = 1e-4  # of each input's own scale
CURVATURE = 100 * STEP**3  # what a central difference leaves, for each unit of the loss's scale


def shifted(case: Case, reduced_axes: tuple[int, ...]) -> Standard:
    """The case far from zero, held to the results that it has where it was."""
    x = np.asarray(case.x, np.float64)
    # With a power of two above every value, taking the shift off the rounded sum is exact.
    shift = np.ldexp(1.0, np.frexp(np.abs(x).max(reduced_axes, keepdims=True))[1])
    far = stored_like(case.x, x + shift)
    near = (np.asarray(far, np.float64) - shift).astype(far.dtype)
    case = replace(case, x=near).off_the_kink()  # the rounding has moved z
    bounds = case.bars()
    unmoved = {
        name: bound for name, bound in bounds.items() if name not in ("mean", "running_mean")
    }
    return Standard(replace(case, x=far), unmoved)


def permuted(case: Case, axis: int, seed: int) -> tuple[Case, Callable[[Results], Results]]:
    """The case shuffled along a reduced axis, and what puts its results back in order."""
    order = np.random.default_rng(seed).permutation(case.x.shape[axis])

    def is_tensor(value: Any) -> bool:
        return isinstance(value, np.ndarray) and value.shape == case.x.shape

    def restore(results: Results) -> Results:
        back = np.argsort(order)
        return {name: a.take(back, axis) if is_tensor(a) else a for name, a in results.items()}

    tensors = {name: value for name, value in vars(case).items() if is_tensor(value)}
    shuffled = {name: stored_like(a, a.take(order, axis)) for name, a in tensors.items()}
    return replace(case, **shuffled), restore


class Step:
    """A small step either way in each input, and what it does to each channel's dy . y."""

    def __init__(self, standard: Standard, seed: int) -> None:
        self._standard, self._axes = standard, standard.exact.reduced_axes
        case, random = standard.case, np.random.default_rng(seed)
        scales: dict[str, Any] = {
            "x": 1 / standard.exact.invstd,
            "weight": 1.0,
            "bias": 1.0,
            "residual": 1.0,
        }
        arrays = {name: getattr(case, name) for name in scales if getattr(case, name) is not None}
        steps = {n: STEP * scales[n] * random.uniform(-1, 1, a.shape) for n, a in arrays.items()}
        ahead, behind = (
            {name: stored_like(array, array + sign * steps[name]) for name, array in arrays.items()}
            for sign in (1, -1)
        )
        self.cases = replace(case, **ahead), replace(case, **behind)
        self._taken = {name: ahead[name] - behind[name] for name in arrays}  # after rounding

    @np.errstate(all="ignore")
    def predicted(self, gradients: Results) -> Floats:
        change = np.zeros_like(self._standard.exact.mean)
        for name, taken in self._taken.items():
            terms = gradients[f"d{name}"] * taken
            is_tensor = name in ("x", "residual")
            change += total(terms, self._axes) if is_tensor else terms.reshape(change.shape)
        return change

    @np.errstate(all="ignore")
    def measured(self, y_ahead: Floats, y_behind: Floats, tolerance: Tolerance) -> ErrorBound:
        exact, dy = self._standard.exact, self._standard.case.dy
        scale = (1 + np.abs(exact.weight)) * (1 + np.abs(exact.normalized))
        each = CURVATURE * scale + 4 * self._standard.bounds(tolerance)["y"].allowed
        rise = y_ahead - y_behind
        if exact.activation_slope is not None:
            ahead, behind = (case.forward() for case in self.cases)
            run = ahead.z - behind.z
            activation = self._standard.case.options["activation"]
            for kink in KINKS.get(activation, ()):
                # A step across it says nothing of the slope, so it gets the tangent's rise.
                sides = [np.sign(end.z - kink) for end in (behind, exact, ahead)]
                straight = (sides[0] == sides[1]) & (sides[1] == sides[2])
                rise = np.where(straight, rise, exact.activation_slope * run)
            if activation not in PIECEWISE_LINEAR:  # its own curvature
                each += np.abs(run) * (run**2 + np.abs(ahead.z + behind.z - 2 * exact.z))
        allowed = np.fmin(total(np.abs(dy) * each, self._axes), np.inf)
        return ErrorBound(total(dy * rise, self._axes), allowed)
