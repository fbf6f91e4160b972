"""What one case's results are held to, under each tolerance."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, get_args

import ml_dtypes
import numpy as np

from ..reference import Floats, Reference
from .cases import Case
from .rounding import Losses, losses
from .tolerances import ErrorBound, tolerances_of

# From the tightest. strict: nbnorm's own. two_pass: sums may be plain loops, and the variance is
# taken about a rounded mean. one_pass: it may also be E[x^2] - E[x]^2.
Tolerance = Literal["strict", "two_pass", "one_pass"]
TOLERANCES: tuple[Tolerance, ...] = get_args(Tolerance)
ILL_CONDITIONED = 0.1  # where x-hat may be off by this much, a pass says little


class CaseBounds:
    """The bounds of one case. An infinite allowance means: not judged."""

    def __init__(self, case: Case, strict: dict[str, ErrorBound] | None = None) -> None:
        self.case = case
        strict = strict or case.bars(self.exact) | self._more_bounds()
        self._bounds: dict[Tolerance, dict[str, ErrorBound]] = {
            "strict": {name: self._allowing(bound, bound.allowed) for name, bound in strict.items()}
        }
        self._losses: dict[Tolerance, Losses] = {}

    @cached_property
    def exact(self) -> Reference:
        return self.case.forward()

    def under(self, tolerance: Tolerance) -> dict[str, ErrorBound]:
        if tolerance not in self._bounds:
            lost = self._losses[tolerance] = losses(self.case, self.exact, tolerance == "one_pass")
            self._bounds[tolerance] = {
                name: self._widened(name, bound, lost.get(name, 0.0))
                for name, bound in self._bounds["strict"].items()
            }
        return self._bounds[tolerance]

    def is_ill_conditioned(self, tolerance: Tolerance) -> bool:
        """Whether the tolerance can ask little or nothing of some channel."""
        invstd = self.under(tolerance)["invstd"]
        if tolerance == "strict":
            return bool(np.any(invstd.may_be_nan))
        finite = ~np.isnan(self.exact.invstd)
        return not (self._losses[tolerance]["normalized"][finite] < ILL_CONDITIONED).all()

    def _more_bounds(self) -> dict[str, ErrorBound]:
        """For what other implementations may give, besides `batch_norm`'s results."""
        case, exact = self.case, self.exact
        _, u = tolerances_of(case.x.dtype.name)
        with np.errstate(all="ignore"):
            more = {"var": ErrorBound(exact.variance, 2 * u * exact.invstd**-2)}
        unrounded: dict[str, Any] = {}
        if not exact.training:
            unrounded = {"running_mean": exact.running_mean, "running_var": exact.running_var}
        if case.num_batches_tracked is not None:
            unrounded["num_batches_tracked"] = case.num_batches_tracked + float(exact.training)
        return more | {name: ErrorBound(value, np.zeros(())) for name, value in unrounded.items()}

    def _widened(self, name: str, bound: ErrorBound, loss: Floats | float) -> ErrorBound:
        # The strict one allows for rounding the exact value; what is lost gets rounded too.
        like = getattr(self.case, "x" if name == "y" else name.removeprefix("d"), None)
        if name.startswith(("y", "d")) and like is not None:
            loss = loss * (1 + float(ml_dtypes.finfo(like.dtype).eps))
        return self._allowing(bound, np.fmin(bound.allowed + loss, np.inf))

    def _allowing(self, bound: ErrorBound, allowed: Floats) -> ErrorBound:
        """No allowance excuses a finite result where a NaN or an infinity of the input arrives."""
        if not self._is_finite:
            allowed = np.where(np.isfinite(bound.exact), allowed, 0.0)
        return replace(bound, allowed=allowed)

    @cached_property
    def _is_finite(self) -> bool:
        return all(np.isfinite(a).all() for a in (self.case.x, self.case.dy) if a is not None)
