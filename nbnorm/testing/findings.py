"""What judging a problem finds."""

import re
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from .oracle.bounds import TOLERANCES, CaseBounds, Tolerance
from .oracle.cases import Results
from .oracle.tolerances import ErrorBound
from .problem import Problem
from .reference import Floats

# The check that a NaN or an infinity of the input reaches the results, but stops at an off unit.
NON_FINITE = "non-finite"


@dataclass(frozen=True)
class Finding:
    """One disagreement."""

    problem: Problem
    contestant: str  # the implementation that failed
    check: str  # "float64", another property, "interface", "error", "crash" or "skipped"
    output: str  # empty if the fault is in no one array
    detail: str
    share: float | None = None  # the worst error, as a share of what is allowed
    index: tuple[int, ...] | None = None  # where that is
    causes: tuple[str, ...] = ()  # known ones, each of which would give this result
    script: str = ""
    first_seen: Problem | None = None  # before shrinking
    occurrences: int = 1
    passes_under: Tolerance | None = None  # a looser tolerance, if it is only a loss of precision

    @property
    def rank(self) -> int:
        """Real faults come first, then mishandled NaNs, then losses of precision."""
        return 2 if self.passes_under else 1 if self.check == NON_FINITE else 0

    @property
    def kind(self) -> tuple[str, str, str]:
        return self.contestant, self.check, self.output

    @property
    def parties(self) -> list[str]:
        """The contestant, or both of a pair."""
        return re.split(" into | beside ", self.contestant)

    @property
    def diagnosis(self) -> str | None:
        return f"{self.output} matches {'; or '.join(self.causes)}" if self.causes else None

    def __str__(self) -> str:
        lines = [f"{self.contestant} fails the {self.check} check: {self.detail}"]
        if self.diagnosis:
            lines.append(f"Diagnosis: {self.diagnosis}.")
        if self.passes_under:
            lines.append(
                f"It may be only a loss of precision: tolerance={self.passes_under!r} allows it."
            )
        if self.check == NON_FINITE:
            lines.append("With non_finite=False, no input holds a NaN or an infinity.")
        lines.append(f"Case: {self.problem}")
        if self.first_seen not in (None, self.problem):
            lines.append(f"Shrunk from: {self.first_seen}")
        return "\n".join([*lines, "To reproduce it:", "", self.script])


class ParityError(AssertionError):
    """A norm is wrong. `finding` has the case, the output, a diagnosis and a script."""

    def __init__(self, finding: Finding | Any) -> None:  # `fuzz_kernels` has its own kind
        super().__init__(finding)
        self.finding = finding


@dataclass
class Verdict:
    """All that came of one problem."""

    problem: Problem
    findings: list[Finding] = field(default_factory=list)
    tried: list[str] = field(default_factory=list)  # the implementations that were given it
    shares: dict[str, dict[str, float]] = field(default_factory=dict)  # of the strict tolerance
    checks: list[str] = field(default_factory=list)  # those that were carried out
    refusals: dict[str, str] = field(default_factory=dict)
    ill_conditioned: list[str] = field(default_factory=list)  # implementations judged only in part
    fatal: bool = False  # the process that judged it can judge no more

    def add(self, impl: str, check: str, output: str, detail: str) -> None:
        self.findings.append(Finding(self.problem, impl, check, output, detail))

    def add_error(self, impl: str, doing: str, error: Exception) -> None:
        trace = "".join(traceback.format_exception(error, limit=-6)).rstrip()
        self.add(impl, "error", "", f"{doing} raised {type(error).__name__}\n{trace}")

    def judge(
        self, impl: str, case_bounds: CaseBounds, tolerance: Tolerance, results: Results
    ) -> bool:
        """Compare with float64, and record how near the results are."""
        strict = case_bounds.under("strict")
        shares = {
            name: worst_share(strict[name], results[name]) for name in strict if name in results
        }
        self.shares.setdefault(impl, {}).update(shares)
        # What meets the strict tolerance needs no other, however little that could ask.
        is_exact = max(shares.values()) <= 1
        if case_bounds.is_ill_conditioned("strict" if is_exact else tolerance):
            self.ill_conditioned.append(impl)
        if is_exact or not (off := _off(case_bounds.under(tolerance), results)):
            return True
        passes_under = None
        if wrong := _wrong(case_bounds.under(tolerance), results):
            for looser in TOLERANCES[TOLERANCES.index(tolerance) + 1 :]:
                off, wrong = wrong, _wrong(case_bounds.under(looser), results)
                if not wrong:
                    passes_under = looser
                    break
            off = wrong or off
        self.compare(impl, "float64", {n: case_bounds.under(tolerance)[n] for n in off}, results)
        self.findings[-1] = replace(self.findings[-1], passes_under=passes_under)
        return False

    def compare(
        self, impl: str, check: str, bounds: dict[str, ErrorBound], results: Results
    ) -> bool:
        """Whether the results are within their bounds. The first that is not becomes a finding."""
        found = [
            self._finding(impl, check, name, bounds[name], results[name])
            for name in _off(bounds, results)
        ]
        self.findings += sorted(found, key=lambda finding: finding.rank)[:1]
        return not found

    def _finding(self, impl: str, check: str, name: str, bound: ErrorBound, result: Any) -> Finding:
        where_finite = _where_finite(bound, result)
        swallowed = where_finite.max() <= 1
        shares = (judged_shares(bound, result) if swallowed else where_finite).reshape(result.shape)
        worst = int(shares.argmax())
        share = float(shares.flat[worst])
        index = tuple(map(int, np.unravel_index(worst, result.shape)))
        detail = (
            f"{name}{list(index)} is {float(result[index])!r} and should be "
            f"{float(bound.exact.flat[worst])!r}"
            + f", which is {share:.3g} times the error allowed" * bool(np.isfinite(share))
            + f"; {_extent(shares > 1)}"
        )
        planted, fused = self.problem.non_finite, self.problem.activation
        leaked = fused and planted in ("nan_in_dy", "inf_in_dy") and not np.isfinite(result).all()
        check = NON_FINITE if planted and (swallowed or leaked) else check
        return Finding(self.problem, impl, check, name, detail, share, index)


Judge = Callable[[Problem], Verdict]
# Hears the verdict so far before each implementation runs, in case that never returns.
Announce = Callable[[Verdict], None]


class Script(NamedTuple):
    """How to write the script that judges a problem again."""

    imports: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()

    def of(self, problem: Problem) -> str:
        names = "Plan, Problem, replay" if problem.plan else "Problem, replay"
        call = f"replay({', '.join(['problem', *self.arguments])})"
        made = f"problem = {problem}  # problem.case() has the arrays"
        return "\n".join([f"from nbnorm.testing import {names}", *self.imports, "", made, call, ""])


def script_for(backends: Sequence[str]) -> Script:
    return Script(arguments=(f"backends={list(backends)}",))


def judged_shares(bound: ErrorBound, result: Any) -> Floats:
    """`ErrorBound.shares`, but where any error is allowed, so is NaN."""
    unjudged = np.isposinf(bound.allowed)
    return np.where(unjudged, 0.0, bound.shares(result)) if unjudged.any() else bound.shares(result)


def worst_share(bound: ErrorBound, result: Any) -> float:
    if np.isposinf(bound.allowed).any():
        return float(judged_shares(bound, result).max())
    return bound.worst(result)


def _off(bounds: dict[str, ErrorBound], results: Results) -> list[str]:
    return [
        name for name in bounds if name in results and worst_share(bounds[name], results[name]) > 1
    ]


def _wrong(bounds: dict[str, ErrorBound], results: Results) -> list[str]:
    """Those that are off for more than a swallowed NaN."""
    off = _off(bounds, results)
    return [name for name in off if _where_finite(bounds[name], results[name]).max() > 1]


def _where_finite(bound: ErrorBound, result: Any) -> Floats:
    return np.where(np.isfinite(bound.exact), judged_shares(bound, result), 0.0)


def _extent(wrong: Any) -> str:
    box = ", ".join(f"{places.min()}:{places.max() + 1}" for places in np.nonzero(wrong))
    return f"{np.count_nonzero(wrong)} of {wrong.size} are off, all within [{box}]"
