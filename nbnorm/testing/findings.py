"""What judging a problem finds."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .cases import Results
from .problem import Problem
from .reference import Floats
from .tolerances import ErrorBound


@dataclass(frozen=True)
class Finding:
    """One disagreement."""

    problem: Problem
    contestant: str  # the implementation that failed
    check: str  # "float64", another property, "error" or "crash"
    output: str  # empty if the fault is in no one array
    detail: str
    share: float | None = None  # the worst error, as a share of what is allowed
    index: tuple[int, ...] | None = None  # where that is
    causes: tuple[str, ...] = ()  # known ones, each of which would give this result
    script: str = ""
    first_seen: Problem | None = None  # before shrinking
    occurrences: int = 1

    @property
    def kind(self) -> tuple[str, str, str]:
        return self.contestant, self.check, self.output

    @property
    def diagnosis(self) -> str | None:
        return f"{self.output} matches {'; or '.join(self.causes)}" if self.causes else None

    def __str__(self) -> str:
        lines = [f"{self.contestant} fails the {self.check} check: {self.detail}"]
        if self.diagnosis:
            lines.append(f"Diagnosis: {self.diagnosis}.")
        lines.append(f"Case: {self.problem}")
        if self.first_seen not in (None, self.problem):
            lines.append(f"Shrunk from: {self.first_seen}")
        return "\n".join([*lines, "To reproduce it:", "", self.script])


class ParityError(AssertionError):
    """A batch norm is wrong. `finding` has the case, the output, a diagnosis and a script."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


@dataclass
class Verdict:
    """All that came of one problem."""

    problem: Problem
    findings: list[Finding] = field(default_factory=list)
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

    def record_accuracy(self, impl: str, strict: dict[str, ErrorBound], results: Results) -> None:
        shares = {name: strict[name].worst(results[name]) for name in strict if name in results}
        self.shares.setdefault(impl, {}).update(shares)

    def compare(
        self, impl: str, check: str, bounds: dict[str, ErrorBound], results: Results
    ) -> bool:
        """Whether the results are within their bars. The first that is not becomes a finding."""
        for name, bound in bounds.items():
            if name not in results:
                continue
            result = results[name]
            shares = judged_shares(bound, result)
            worst = int(shares.argmax())
            if (share := float(shares.flat[worst])) <= 1:
                continue
            index = tuple(map(int, np.unravel_index(worst, result.shape)))
            detail = (
                f"{name}{list(index)} is {float(result[index])!r} and should be "
                f"{float(bound.exact.flat[worst])!r}, which is {share:.3g} times the error "
                f"allowed; {_extent(shares.reshape(result.shape) > 1)}"
            )
            self.findings.append(Finding(self.problem, impl, check, name, detail, share, index))
            return False
        return True


Judge = Callable[[Problem], Verdict]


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


def is_partly_judged(bounds: dict[str, ErrorBound]) -> bool:
    return bool(np.isposinf(bounds["invstd"].allowed).any())


def _extent(wrong: Any) -> str:
    box = ", ".join(f"{places.min()}:{places.max() + 1}" for places in np.nonzero(wrong))
    return f"{np.count_nonzero(wrong)} of {wrong.size} are off, all within [{box}]"
