"""Makes a failing problem smaller and plainer.

Hypothesis shrinks only inside the run that drew a problem, and only a fault that fails every time.
A run of `nbnorm fuzz` goes on after a fault, and the fault may be a race.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import MISSING, fields, replace
from math import prod

from ..problem import Plan, Problem

TRIALS = 250
ELEMENTS = 2**25  # in all trials together, so that a large layer's fault is reported in seconds


def shrink(
    problem: Problem,
    admits: Callable[[Problem], bool],
    fails: Callable[[Problem], bool],
    shapes: Sequence[tuple[int, ...]] = (),
) -> Problem:
    """The last problem for which `fails` was true. It also tries the smaller of `shapes`."""
    tried, elements = {problem}, 0
    while True:
        for simpler in _simpler(problem, shapes):
            if len(tried) >= TRIALS or elements >= ELEMENTS:
                return problem
            if simpler not in tried and admits(simpler):
                tried.add(simpler)
                elements += prod(simpler.shape)
                if fails(simpler):
                    problem = simpler
                    break
        else:
            return problem


def _simpler(problem: Problem, shapes: Sequence[tuple[int, ...]]) -> Iterator[Problem]:
    """The boldest steps come first."""
    yield replace(problem, scale=1.0, offset=0.0, constant=False, outlier=None, pattern=None)
    smaller = (shape for shape in shapes if prod(shape) < prod(problem.shape))
    yield from (replace(problem, shape=shape) for shape in sorted(smaller, key=prod))
    if (groups := problem.num_groups) > 1:
        samples, channels, *plane = problem.shape
        for kept, size in (
            (groups, 1),
            (groups, 2),
            (1, channels // groups),
            (2, channels // groups),
        ):
            if kept * size < channels:
                yield replace(problem, shape=(samples, kept * size, *plane), num_groups=kept)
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
