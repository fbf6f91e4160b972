"""`fuzz` and `replay`."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from ..kernels import checks
from .candidate import Candidate, Function
from .diagnosis import says_no_less
from .findings import Finding, Judge, ParityError, Script, script_for
from .implementations import present
from .parity import Parity
from .problem import Problem
from .report import Report
from .scope import LARGEST, RANKS, Scope
from .shrinking import shrink
from .strategies import draw_problems

SECOND_OPINIONS = 6


def fuzz(
    forward: Function,
    backward: Function | None = None,
    *,
    inference: Function | None = None,
    update: Function | None = None,
    device: str = "cpu",
    dtypes: Sequence[str] = ("float32",),
    layouts: Sequence[str] = ("channels_first",),
    examples: int = 200,
    seed: int | None = None,
    strict: bool = False,
    ranks: Sequence[int] = RANKS,
    max_size: int = LARGEST,
    ddof: int = 0,
    running_ddof: int = 1,
) -> Report:
    """Check a batch norm against float64 on generated problems. Channels are on axis 1.

    Args:
        forward: (x, weight, bias, eps) -> y, with the batch's statistics.
        backward: (dy, x, weight, eps) -> (dx, dweight, dbias).
        inference: (x, weight, bias, mean, var, eps) -> y.
        update: (x, mean, var, momentum) -> the new running (mean, var).
        device: "cpu" passes NumPy arrays, and "cuda" CuPy arrays.
        dtypes, layouts, ranks, max_size: what x may be; `max_size` counts elements.
        examples: how many problems.
        seed: fixes the problems. None takes a new one.
        strict: hold the functions to nbnorm's own tolerance, with no allowance for a large mean.
        ddof, running_ddof: the normalizing and the running variance divide by the count less this.

    Raises:
        ParityError: a function is wrong, writes where it should not, or raises.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line and the message
    scope = Scope(dtypes, layouts, ranks, max_size, inference is not None, True, ddof, running_ddof)
    checks.integer(examples, "examples", 1)
    report = Report(chosen_seed(seed))
    functions = {"forward": forward, "backward": backward, "inference": inference, "update": update}
    candidate = Candidate(functions, device, strict)
    for problem in islice(draw_problems(scope, report.seed), examples):
        verdict = candidate(problem)
        report.add(verdict)
        if verdict.findings:
            found = verdict.findings[-1 if verdict.fatal else 0]
            found = found if verdict.fatal else smallest(found, candidate, scope)
            error = ParityError(with_script(found, candidate.script()))
            error.add_note(f"This was problem {report.examples} of seed={report.seed}.")
            raise error
    return report


def replay(
    problem: Problem,
    forward: Function | None = None,
    backward: Function | None = None,
    *,
    inference: Function | None = None,
    update: Function | None = None,
    device: str = "cpu",
    strict: bool = False,
    backends: Sequence[str] = (),
) -> None:
    """Judge one problem as `fuzz` does, and raise ParityError for a fault.

    Without functions, it judges the named back ends, or all that are present.
    """
    __tracebackhide__ = True
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a Problem, got {type(problem).__name__}")
    if not problem.is_valid:
        raise ValueError(f"problem must have {problem.lacks}, got {problem}")
    functions = {"forward": forward, "backward": backward, "inference": inference, "update": update}
    if any(functions.values()):
        if problem.is_fused:
            raise ValueError(
                f"problem must have no activation or residual for your functions, got {problem}"
            )
        candidate = Candidate(functions, device, strict)
        verdict, script = candidate(problem), candidate.script()
        if not verdict.checks:
            raise ValueError("inference must be given for a problem with training=False, got None")
    else:
        implementations, _ = present(backends)
        verdict, script = (
            Parity(implementations)(problem),
            script_for([c.name for c in implementations]),
        )
    if verdict.findings:
        raise ParityError(with_script(verdict.findings[0], script))


def chosen_seed(seed: int | None) -> int:
    if seed is None:
        return secrets.randbelow(10**9)
    return checks.integer(seed, "seed", 0)


def smallest(finding: Finding, judge: Judge, scope: Scope) -> Finding:
    """The same fault, on as plain a problem as shows it."""
    best, judging = finding, True

    def same_fault(problem: Problem) -> Finding | None:
        nonlocal judging
        if not (judging and scope.admits(problem)):
            return None
        verdict = judge(problem)
        judging = not verdict.fatal
        return next((found for found in verdict.findings if found.kind == finding.kind), None)

    def fails(problem: Problem) -> bool:
        nonlocal best
        found = same_fault(problem)
        if found is None or not says_no_less(found.causes, best.causes):
            return False
        best = found
        return True

    problem = shrink(finding.problem, fails)
    causes = best.causes
    # So few values can match a cause by chance, so it must hold for other values too.
    reseeded = [replace(problem, seed=problem.seed + 1 + step) for step in range(SECOND_OPINIONS)]
    for other in [replace(problem, constant=False), *reseeded]:
        if causes and (again := same_fault(other)):
            causes = tuple(cause for cause in causes if cause in again.causes)
    return replace(best, causes=causes, first_seen=finding.problem, occurrences=finding.occurrences)


def with_script(finding: Finding, script: Script) -> Finding:
    return replace(finding, script=script.of(finding.problem))
