"""Makes a failing problem smaller and plainer.

Hypothesis shrinks only inside the run that drew a problem, and only a fault that fails every time.
A run of `nbnorm fuzz` goes on after a fault, and the fault may be a race.
"""

from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields, replace

from .problem import Plan, Problem

TRIALS = 250


def shrink(problem: Problem, fails: Callable[[Problem], bool]) -> Problem:
    """The last problem for which `fails` was true."""
    tried = {problem}
    while len(tried) < TRIALS:
        for simpler in _simpler(problem):
            if simpler not in tried:
                tried.add(simpler)
                if fails(simpler):
                    problem = simpler
                    break
        else:
            break
    return problem


def _simpler(problem: Problem) -> Iterator[Problem]:
    """The boldest steps come first."""
    yield replace(problem, scale=1.0, offset=0.0, constant=False, outlier=None)
    yield from _shorter(problem, lambda _: 1)
    yield from _shorter(problem, lambda _: 2)
    for field in fields(problem):
        if field.default is not MISSING:
            yield replace(problem, **{field.name: field.default})
    if problem.plan:
        for name, default in Plan._field_defaults.items():
            yield replace(problem, plan=problem.plan._replace(**{name: default}))
    if problem.channel_axis == 1:
        for axis in range(2, len(problem.shape)):
            others = problem.shape[1:axis] + problem.shape[axis + 1 :]
            yield replace(problem, shape=(problem.shape[0] * problem.shape[axis], *others))
    yield from _shorter(problem, lambda length: length // 2)
    yield from _shorter(problem, lambda length: 1 + 2 ** (max(length - 2, 1).bit_length() - 1))
    yield from _shorter(problem, lambda length: length - length // 8 - 1)


def _shorter(problem: Problem, shorten: Callable[[int], int]) -> Iterator[Problem]:
    shape = problem.shape
    for axis, length in enumerate(shape):
        if 0 < shorten(length) < length:
            yield replace(problem, shape=(*shape[:axis], shorten(length), *shape[axis + 1 :]))
