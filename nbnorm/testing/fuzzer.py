"""`fuzz`, `fuzz_module` and `replay`."""

import math
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from ..kernels import checks
from .findings import Finding, Judge, ParityError, Script, script_for
from .generate.scope import RANKS, Scope, scope_of_a_candidate
from .generate.shrinking import shrink
from .generate.strategies import draw_problems
from .judges.candidate import Candidate, Subject, chosen_tolerance
from .judges.diagnosis import says_no_less
from .judges.functions import Function, Functions, modes_of
from .judges.implementations import present
from .judges.modules import Modules
from .judges.parity import Parity
from .problem import Problem
from .report import Report, chosen_seed

SECOND_OPINIONS = 6
PROGRESS_SECONDS = 10
NOT_SHRUNK = ("interface", "skipped")  # checks whose case does not matter


def fuzz(
    forward: Function | None = None,
    backward: Function | None = None,
    *,
    inference: Function | None = None,
    update: Function | None = None,
    norm: str = "batch",
    num_groups: int | Sequence[int] | None = None,
    activation: str | None = None,
    negative_slope: float = 0.1,
    saved: Sequence[str] = (),
    ddof: int = 0,
    running_ddof: int = 1,
    backward_ddof: int | None = None,
    device: str = "cpu",
    arrays: str | None = None,
    tolerance: str | None = None,
    strict: bool = False,
    dtypes: Sequence[str] = ("float32",),
    layouts: Sequence[str] = ("channels_first",),
    ranks: Sequence[int] = RANKS,
    max_size: int | None = None,
    shapes: Any = None,
    eps: float | Sequence[float] | None = None,
    momentum: float | Sequence[float] | None = None,
    non_finite: bool = True,
    examples: int = 200,
    seed: int | None = None,
    time_limit: float | None = None,
) -> Report:
    """Check a norm against float64 on generated problems. Channels are on axis 1.

    Any of the functions may be left out. One that raises NotImplementedError, or fails a
    `hypothesis.assume`, skips that problem.

    Args:
        forward: (x, weight, bias, eps) -> y, with the batch's statistics.
        backward: (dy, x, weight, eps) -> (dx, dweight, dbias).
        inference: (x, weight, bias, mean, var, eps) -> y.
        update: (x, mean, var, momentum) -> the new running (mean, var).
        norm: "batch", "instance" or "group". Group norm's functions take the groups after x.
        num_groups: the count or counts of groups, if not any.
        activation, negative_slope: what is fused. The backward then takes bias after weight.
        saved: some of "mean", "invstd" and "var". The forward returns them after y, and the
            backward takes them before eps.
        ddof, running_ddof: the normalizing and the running variance divide by the count less this.
        backward_ddof: the same for dx's term for the variance, if not ddof. Darknet's is 0.
        device: "cpu" passes NumPy arrays, and "cuda" CuPy arrays.
        arrays: "torch" or "jax", to be passed those instead.
        tolerance: "two_pass", the default; "one_pass", for E[x^2] - E[x]^2; or nbnorm's "strict".
        strict: the same as tolerance="strict".
        dtypes, layouts, ranks, max_size: what x may be; `max_size` counts elements.
        shapes: a list of x's shapes or a strategy for them, in place of ranks and max_size.
        eps, momentum: the value or values to keep to.
        non_finite: now and then put a NaN or an infinity in x or dy, which must come through.
        examples: how many problems.
        seed: fixes the problems. None takes a new one.
        time_limit: seconds after which no problem is begun.

    Raises:
        ParityError: a function is wrong, writes where it should not, raises, or skips everything.

    Example:
        >>> from torch.nn.functional import group_norm
        >>> report = fuzz(group_norm, norm="group", arrays="torch", examples=20, seed=0)
        >>> report.summary()[0]
        'No disagreement in 20 problems from seed 0.'
    """
    __tracebackhide__ = True  # pytest then shows the caller's line and the message
    functions = {"forward": forward, "backward": backward, "inference": inference, "update": update}
    subject = Functions(functions, saved)
    scope = scope_of_a_candidate(
        modes_of([role for role, function in functions.items() if function is not None], norm),
        dtypes=dtypes,
        layouts=layouts,
        ranks=ranks,
        max_size=max_size,
        shapes=shapes,
        norm=norm,
        num_groups=num_groups,
        activation=activation,
        negative_slope=negative_slope,
        eps=eps,
        momentum=momentum,
        ddof=ddof,
        running_ddof=running_ddof,
        backward_ddof=backward_ddof,
        non_finite=non_finite,
    )
    candidate = Candidate(subject, device, arrays, chosen_tolerance(tolerance, strict), dtypes)
    return _run(candidate, scope, examples, seed, time_limit)


def fuzz_module(
    factory: Function,
    *,
    ranks: Sequence[int] = (4,),
    device: str = "cpu",
    tolerance: str | None = None,
    strict: bool = False,
    examples: int = 200,
    seed: int | None = None,
    time_limit: float | None = None,
    **options: Any,
) -> Report:
    """`fuzz` for a torch module: its forward, its backward by autograd, and its running statistics.

    Args:
        factory: makes the module from the channels, or for group norm from the groups and the
            channels. Its weight, bias, running_mean, running_var, eps and momentum are then set.
        options: any of `fuzz`'s that say what the norm is, or what to draw.

    Example:
        >>> from torch import nn
        >>> fuzz_module(nn.BatchNorm1d, ranks=(2, 3), examples=20, seed=0).findings
        []
    """
    __tracebackhide__ = True
    subject = Modules(factory, device)
    scope = subject.fitted(scope_of_a_candidate((True, False), ranks=ranks, **options))
    candidate = Candidate(
        subject, device, "torch", chosen_tolerance(tolerance, strict), scope.dtypes
    )
    return _run(candidate, scope, examples, seed, time_limit)


def replay(
    problem: Problem,
    forward: Function | None = None,
    backward: Function | None = None,
    *,
    inference: Function | None = None,
    update: Function | None = None,
    module: Function | None = None,
    saved: Sequence[str] = (),
    device: str = "cpu",
    arrays: str | None = None,
    tolerance: str | None = None,
    strict: bool = False,
    backends: Sequence[str] = (),
) -> Report:
    """Judge one problem as `fuzz` does, and raise ParityError for a fault.

    `module` is a factory, as for `fuzz_module`. With neither that nor functions, it judges the
    named back ends, or all that are present.

    Example:
        >>> report = replay(Problem((4, 3), offset=1e4), backends=["cpu"])
        >>> report.accuracy["cpu", "float32"].problems
        1
    """
    __tracebackhide__ = True
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a Problem, got {type(problem).__name__}")
    if not problem.is_valid:
        raise ValueError(f"problem must have {problem.lacks}, got {problem}")
    functions = {"forward": forward, "backward": backward, "inference": inference, "update": update}
    if module is not None and any(functions.values()):
        raise ValueError("module must not be given together with functions")
    if module is not None or any(functions.values()):
        if problem.residual or problem.filter_size:
            extra = "residual" if problem.residual else "convolution"
            raise ValueError(f"problem must have no {extra} for your norm, got {problem}")
        subject: Subject = Modules(module, device) if module else Functions(functions, saved)
        if not subject.calls(problem):
            role = "forward" if problem.training else "inference"
            raise ValueError(f"{role} must be given for a problem with training={problem.training}")
        arrays, held_to = "torch" if module else arrays, chosen_tolerance(tolerance, strict)
        candidate = Candidate(subject, device, arrays, held_to, [problem.dtype])
        verdict, script = candidate(problem), candidate.script()
    else:
        if problem.backward_ddof not in (None, problem.ddof):
            raise ValueError(f"problem must have no backward_ddof for the back ends, got {problem}")
        implementations, _ = present(backends)
        verdict = Parity(implementations)(problem)
        script = script_for([impl.name for impl in implementations])
    report = Report(problem.seed)
    report.add(verdict)
    report.conclude()
    if report.findings:
        raise ParityError(with_script(report.findings[0], script))
    return report


def _run(
    candidate: Candidate, scope: Scope, examples: int, seed: int | None, time_limit: float | None
) -> Report:
    """It stops at a real fault. It goes on after a lesser one, which may hide a real one."""
    __tracebackhide__ = True
    checks.integer(examples, "examples", 1)
    limit = math.inf if time_limit is None else checks.finite(time_limit, "time_limit", 0)
    report, fatal = Report(chosen_seed(seed)), []
    started = shown = time.monotonic()
    for problem in islice(draw_problems(scope, report.seed), examples):
        verdict, now = candidate(problem), time.monotonic()
        report.add(verdict)
        fatal = verdict.findings[-1:] * verdict.fatal
        if any(finding.rank == 0 for finding in verdict.findings) or now - started > limit:
            break
        if now - shown > PROGRESS_SECONDS:
            shown, done = now, f"{report.examples} of {examples} problems"
            print(f"nbnorm fuzz: {done} in {now - started:.0f} s", file=sys.stderr)
    report.conclude()
    if not report.findings:
        return report
    found = fatal[0] if fatal else smallest(report.findings[0], candidate, scope)
    error = ParityError(with_script(found, candidate.script()))
    further = ", and showed no graver fault" * bool(found.rank)
    error.add_note(f"{report.examples} problems of seed={report.seed} were tried{further}.")
    raise error


def smallest(finding: Finding, judge: Judge, scope: Scope) -> Finding:
    """The same fault, on as plain a problem as shows it."""
    if finding.check in NOT_SHRUNK:
        return finding
    best, judging = finding, True

    def admits(problem: Problem) -> bool:
        return judging and scope.admits(problem, finding.problem.shape)

    def same_fault(problem: Problem) -> Finding | None:
        nonlocal judging
        verdict = judge(problem)
        judging = not verdict.fatal
        alike = (found for found in verdict.findings if found.kind == finding.kind)
        return next((found for found in alike if found.rank <= best.rank), None)

    def fails(problem: Problem) -> bool:
        nonlocal best
        found = same_fault(problem)
        if found is None or not says_no_less(found.causes, best.causes):
            return False
        best = found
        return True

    problem = shrink(finding.problem, admits, fails, scope.listed_shapes)
    causes = best.causes
    # So few values can match a cause by chance, so it must hold for other values too.
    reseeded = [replace(problem, seed=problem.seed + 1 + step) for step in range(SECOND_OPINIONS)]
    for other in [replace(problem, constant=False), *reseeded]:
        if causes and admits(other) and (again := same_fault(other)):
            causes = tuple(cause for cause in causes if cause in again.causes)
    return replace(best, causes=causes, first_seen=finding.problem, occurrences=finding.occurrences)


def with_script(finding: Finding, script: Script) -> Finding:
    return replace(finding, script=script.of(finding.problem))
