"""Changes to a case whose effect on the results is known."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..arrays.transfer import stored_like
from ..oracle.bounds import CaseBounds, Tolerance
from ..oracle.cases import Case, Results
from ..oracle.tolerances import ErrorBound
from ..reference import KINKS, PIECEWISE_LINEAR, Floats, Reference, total

STEP = 1e-4  # of each input's own scale
CURVATURE = 100 * STEP**3  # what a central difference leaves, for each unit of the loss's scale


def shifted(case: Case, exact: Reference) -> CaseBounds:
    """The case far from zero, held to the results that it has where it was."""
    x = np.asarray(case.x, np.float64)
    # With a power of two above every value, taking the shift off the rounded sum is exact.
    largest = np.abs(x).reshape(exact.y.shape).max(exact.reduced_axes, keepdims=True)
    shift = np.broadcast_to(np.ldexp(1.0, np.frexp(largest)[1]), exact.y.shape).reshape(x.shape)
    far = stored_like(case.x, x + shift)
    near = (np.asarray(far, np.float64) - shift).astype(far.dtype)
    case = replace(case, x=near).off_the_kink()  # the rounding has moved z
    bounds = case.bars()
    unmoved = {
        name: bound for name, bound in bounds.items() if name not in ("mean", "running_mean")
    }
    return CaseBounds(replace(case, x=far), unmoved)


def permuted(case: Case, axis: int, seed: int) -> tuple[Case, Callable[[Results], Results]]:
    """The case shuffled along an axis with no channels, and what puts its results back in order."""
    order = np.random.default_rng(seed).permutation(case.x.shape[axis])

    def restore(results: Results) -> Results:
        back = np.argsort(order)
        moved = [*results.keys() & {"y", "dx", "dresidual"}]
        moved += results.keys() & {"mean", "invstd"} if case.num_groups else ()
        return results | {name: results[name].take(back, axis) for name in moved}

    tensors = {
        name: a for name in ("x", "dy", "residual") if (a := getattr(case, name)) is not None
    }
    shuffled = {name: stored_like(a, a.take(order, axis)) for name, a in tensors.items()}
    return replace(case, **shuffled), restore


class Step:
    """A small step either way in each input, and what it does to a channel's or group's dy . y."""

    def __init__(self, case_bounds: CaseBounds, seed: int) -> None:
        case, exact, random = case_bounds.case, case_bounds.exact, np.random.default_rng(seed)
        self._bounds = case_bounds
        self._axes = tuple(sorted({*exact.reduced_axes, *exact.parameter_axes}))
        scales: dict[str, Any] = {
            "x": np.broadcast_to(1 / exact.invstd, exact.y.shape).reshape(case.x.shape),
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
        exact, changes = self._bounds.exact, []
        for name, taken in self._taken.items():
            like = exact.y if name in ("x", "residual") else exact.weight
            changes.append(total((gradients[f"d{name}"] * taken).reshape(like.shape), self._axes))
        change: Floats = np.sum(changes, axis=0)
        return change

    @np.errstate(all="ignore")
    def measured(self, y_ahead: Floats, y_behind: Floats, tolerance: Tolerance) -> ErrorBound:
        exact = self._bounds.exact
        dy = self._bounds.case.dy.reshape(exact.y.shape)
        scale = (1 + np.abs(exact.weight)) * (1 + np.abs(exact.normalized))
        each = CURVATURE * scale + 4 * self._bounds.under(tolerance)["y"].allowed
        rise = (y_ahead - y_behind).reshape(exact.y.shape)
        if exact.activation_slope is not None:
            ahead, behind = (case.forward() for case in self.cases)
            run = ahead.z - behind.z
            activation = self._bounds.case.options["activation"]
            for kink in KINKS.get(activation, ()):
                # A step across it says nothing of the slope, so it gets the tangent's rise.
                sides = [np.sign(end.z - kink) for end in (behind, exact, ahead)]
                straight = (sides[0] == sides[1]) & (sides[1] == sides[2])
                rise = np.where(straight, rise, exact.activation_slope * run)
            if activation not in PIECEWISE_LINEAR:  # its own curvature
                each += np.abs(run) * (run**2 + np.abs(ahead.z + behind.z - 2 * exact.z))
        allowed = np.fmin(total(np.abs(dy) * each, self._axes), np.inf)
        return ErrorBound(total(dy * rise, self._axes), allowed)
