"""Judges back ends: against float64, against each other, and against themselves."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from ...backends import Backend
from ..arrays.transfer import context_is_lost
from ..findings import Announce, Verdict
from ..oracle.bounds import TOLERANCES, CaseBounds
from ..oracle.cases import Case, Results
from ..oracle.tolerances import ErrorBound
from ..problem import Problem, policy_of
from . import variations
from .guard_bands import run_between_guard_bands
from .implementations import Implementation


class Parity:
    """A `Judge` of back ends."""

    def __init__(
        self, implementations: Sequence[Implementation], announce: Announce = lambda _: None
    ) -> None:
        self._implementations, self._announce = implementations, announce

    def __call__(self, problem: Problem) -> Verdict:
        trial = _Trial(problem)
        for impl in self._implementations:
            trial.verdict.tried.append(impl.name)
            self._announce(trial.verdict)
            try:
                trial.examine(impl)
            except Exception as error:
                trial.verdict.add_error(impl.name, f"the {trial.check} check", error)
                if not impl.backend.on_host and context_is_lost():
                    trial.verdict.fatal = True
                    break
        return trial.verdict


class _Trial:
    """One problem. Each property is a method that takes an implementation and its own results."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.case, self.verdict = problem, problem.case(), Verdict(problem)
        self.case_bounds, self._earlier = CaseBounds(self.case), problem.earlier_case()
        self.check = "float64"
        self._right: list[tuple[Implementation, Results]] = []  # those that agreed with float64

    def examine(self, impl: Implementation) -> None:
        self.check, faults = "float64", len(self.verdict.findings)
        results = self._float64(impl)
        if not results or len(self.verdict.findings) > faults:
            return  # the other properties would only repeat the news
        properties = {
            "repeat": self._repeat,
            "plan": self._plan,
            "shift": self._shift,
            "permutation": self._permutation,
            "finite differences": self._finite_differences,
            "direct": self._direct,
            "crossed": self._crossed,
        }
        for name, verify in properties.items():
            self.check = name
            verify(impl, results)
        self._right.append((impl, results))

    def _float64(self, impl: Implementation) -> Results:
        name, backend = impl.name, impl.backend
        run = run_between_guard_bands(self.case, self.problem.out, backend, backend, self._earlier)
        if run.refusal:
            self._refused(impl, run.refusal, name)
        if run.trespass:
            self.verdict.add(name, "memory", *run.trespass)
        if run.results:
            self.verdict.checks += ["memory", "float64"]
            self.verdict.judge(name, self.case_bounds, impl.tolerance, run.results)
        return run.results

    def _repeat(self, impl: Implementation, results: Results) -> None:
        if not impl.repeatable:
            return
        self.verdict.checks.append(self.check)
        for name, again in self._run(impl, self.case).items():
            if again.tobytes() != results[name].tobytes():
                gap = np.abs(again.astype(float) - results[name].astype(float)).max()
                detail = f"{name} has other bits the second time, and differs by {gap:.3g}"
                self.verdict.add(impl.name, self.check, name, detail)
                return

    def _plan(self, impl: Implementation, _: Results) -> None:
        if impl.with_policy and self.problem.plan:
            forced = impl.with_policy(policy_of(self.problem.plan))
            results = self._run(replace(impl, backend=forced), self.case)
            self._compare(impl.name, self.case_bounds.under(impl.tolerance), results)

    def _shift(self, impl: Implementation, _: Results) -> None:
        if self.problem.training and not self.problem.non_finite:
            results = self._run(impl, self._shifted.case)
            self._compare(impl.name, self._shifted.under(impl.tolerance), results)

    def _permutation(self, impl: Implementation, _: Results) -> None:
        case, restore = self._permuted
        results = restore(self._run(impl, case))
        self._compare(impl.name, self.case_bounds.under(impl.tolerance), results)

    def _finite_differences(self, impl: Implementation, results: Results) -> None:
        wide = self.problem.dtype == "float64" and self.problem.parameter_dtype in (None, "float64")
        if wide and "dx" in results and not self.problem.non_finite:
            step = variations.Step(self.case_bounds, self.problem.seed)
            ends = [self._run(impl, case, with_backward=False) for case in step.cases]
            if all(ends):
                bound = step.measured(ends[0]["y"], ends[1]["y"], impl.tolerance)
                self._compare(impl.name, {"slope": bound}, {"slope": step.predicted(results)})

    def _direct(self, impl: Implementation, results: Results) -> None:
        if not self._right:
            return
        rival, theirs = self._right[0]
        ours, others = (self.case_bounds.under(each.tolerance) for each in (impl, rival))
        bounds = {
            name: _about(theirs[name], others[name], ours[name]) for name in ours & theirs.keys()
        }
        self._compare(f"{impl.name} beside {rival.name}", dict(sorted(bounds.items())), results)

    def _crossed(self, impl: Implementation, _: Results) -> None:
        on_host = impl.backend.on_host
        # Each back end then keeps the side of the kink in a form of its own.
        masked = self.problem.residual and self.problem.activation is not None
        for rival in [other for other, _ in self._right if other.backend.on_host == on_host][:1]:
            looser = max(impl.tolerance, rival.tolerance, key=TOLERANCES.index)
            for first, second in ((rival, impl), (impl, rival)):
                name = f"{first.name} into {second.name}"
                may_refuse = masked or first.may_refuse or second.may_refuse
                pair = replace(first, may_refuse=may_refuse)
                results = self._run(pair, self.case, second.backend, label=name)
                if "dx" in results:
                    self._compare(name, self.case_bounds.under(looser), results)

    @cached_property
    def _shifted(self) -> CaseBounds:
        return variations.shifted(self.case, self.case_bounds.exact)

    @cached_property
    def _permuted(self) -> tuple[Case, Callable[[Results], Results]]:
        return variations.permuted(self.case, self.problem.reduced_axes[0], self.problem.seed)

    def _run(
        self,
        impl: Implementation,
        case: Case,
        backward: Backend | None = None,
        *,
        with_backward: bool = True,
        label: str | None = None,
    ) -> Results:
        backward = (backward or impl.backend) if with_backward else None
        run = run_between_guard_bands(case, self.problem.out, impl.backend, backward)
        label = label or impl.name
        if run.refusal:
            self._refused(impl, run.refusal, label)
        if run.trespass:
            array, what = run.trespass
            self.verdict.add(label, "memory", array, f"in the {self.check} check, {what}")
        return run.results

    def _compare(self, name: str, bounds: dict[str, ErrorBound], results: Results) -> None:
        if results:
            self.verdict.checks.append(self.check)
            self.verdict.compare(name, self.check, bounds, results)

    def _refused(self, impl: Implementation, refusal: str, label: str) -> None:
        offered = impl.backend.takes_groups or self.case.num_groups is None
        offered &= impl.backend.takes_depthwise or self.case.filters is None
        if offered and not impl.may_refuse:
            self.verdict.add(label, "refusal", "", f"in the {self.check} check, {refusal}")
        # Without the value that was refused, like refusals are counted together.
        reason = re.sub(r"^.*?cannot run this: |, got [^;]*", "", refusal)
        self.verdict.refusals.setdefault(label, reason)


def _about(result: Any, its: ErrorBound, others: ErrorBound) -> ErrorBound:
    """Where another's result must lie, given this one. What overflowed, float64 has judged."""
    limits = ml_dtypes.finfo(result.dtype)
    centre = np.array(result, np.float64, order="C").reshape(its.exact.shape)
    last_place = 2 * float(limits.eps) * (np.abs(centre) + float(limits.smallest_normal))
    allowed = its.allowed + others.allowed + last_place
    in_range = np.abs(centre) < float(limits.max) - allowed
    return ErrorBound(centre, np.where(in_range, allowed, np.inf), others.may_be_nan)
