"""Draws launches and data for a plain kernel, and makes a failing one smaller.

Chance alone would miss the sizes at which kernels go wrong, so each edge is visited on purpose.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import MISSING, fields, replace
from itertools import chain, count, islice, repeat
from math import prod
from random import Random
from typing import Any, NamedTuple

from .problem import DTYPES, KernelProblem

SMALL = (1, 1, 2, 2, 3, 4, 5, 7)
# On both sides of an unrolled loop, a warp, the usual blocks, and a 16-bit index.
EDGES = (*(2**power + step for power in range(3, 11) for step in (-1, 0, 1)), 2049, 4097, 66000)
THREADS = (1, 2, 3, 4, 5, 6, 7, 8, 16, 31, 32, 33, 48, 64, 96, 100, 128, 192, 256, 257, 512)
LARGEST_BLOCKS = (1000, 1024)
VALUES: dict[str, Sequence[Any]] = {
    "scale": (1.0, 1.0, 1.0, 0.03, 1e-3, 1e3, 1e-6, 1e6),
    "offset": (0.0, 0.0, 0.0, 0.0, 10.0, 1e3, 1e6),
    "weight_scale": (1.0, 1.0, 1.0, 1e-6, 1e6),
    "zeros": (False, False, False, True),
    "eps": (1e-5, 1e-5, 1e-3, 0.1),
    "ddof": (0, 1),
    "seed": range(100),
}
CHEAPEST = 30
ATTEMPTS = 50  # to draw the rest of a problem cheaply enough, round one edge


class Scope(NamedTuple):
    """What may be drawn for one kernel."""

    kernel: str
    launched: Callable[[KernelProblem], KernelProblem]  # puts in the launch that the user fixed
    simulated: bool
    dtypes: Sequence[str] = DTYPES
    max_size: int | None = None
    shapes: Sequence[tuple[int, int, int]] = ()


def steps_of(problem: KernelProblem) -> int:
    """About the simulator's work. A thread and a barrier cost more than an element does."""
    blocks, threads = problem.launch_size
    barriers = problem.shape[1] * (threads.bit_length() + 2) * problem.signature.reduces
    return prod(problem.shape) + threads * (8 * blocks + barriers)


def draw(scope: Scope, seed: int, examples: int) -> list[KernelProblem]:
    """A few of the cheapest come first, since a hang costs more on a larger problem.

    The rest are in no order, so that a run which is cut short has still met sizes of all kinds.
    """
    random = Random(f"{seed} {scope.kernel}")
    edges = list(_edges(scope, random))
    random.shuffle(edges)
    drawn = chain(edges, (_small(scope, random) for _ in count()))
    problems = list(islice(filter(None, islice(drawn, ATTEMPTS * examples)), examples))
    return list(dict.fromkeys([*sorted(problems, key=steps_of)[:CHEAPEST], *problems]))


def _edges(scope: Scope, random: Random) -> Iterator[KernelProblem | None]:
    def shape_with(axis: int, length: int) -> list[int]:
        return [length if each == axis else random.choice(SMALL) for each in range(3)]

    for axis in range(3):
        for length in EDGES:
            if not (scope.simulated and length > 4097 and axis < 2):
                choices = ((shape_with(axis, length), random.choice(THREADS)) for _ in count())
                yield _affordable(scope, random, choices, 3 * length)
    # One thread takes a whole axis, and the largest block takes several filters.
    for shape, threads in (
        ([4097, 1, 1], 1),
        ([1, 1025, 1], 1),
        ([1, 1, 4097], 1),
        ([2, 3, 600], 1024),
    ):
        yield _affordable(scope, random, repeat((shape, threads)), 10**5, blocks=1)
    # Every thread has work, some have more than others, and some have none.
    for threads in (*THREADS, *LARGEST_BLOCKS):
        for axis, length in (0, 2 * threads + 1), (2, 2 * threads + 1), (2, threads // 2 + 1):
            choices = ((shape_with(axis, length), threads) for _ in count())
            yield _affordable(scope, random, choices, 40 * threads)
    for _ in range(0 if scope.simulated else 30):  # a GPU affords several long axes at once
        shapes = (
            ([random.choice(EDGES) for _ in range(3)], random.choice(THREADS)) for _ in count()
        )
        yield _affordable(scope, random, shapes, 0)


def _small(scope: Scope, random: Random) -> KernelProblem | None:
    lengths = *SMALL, 9, 13, 17, 25
    choices = (
        ([random.choice(lengths) for _ in range(3)], random.choice(THREADS)) for _ in count()
    )
    return _affordable(scope, random, choices, 0)


def _affordable(
    scope: Scope,
    random: Random,
    choices: Iterator[tuple[list[int], int]],
    steps: int,
    blocks: int = 0,
) -> KernelProblem | None:
    """The first within about that many steps, or else the cheapest if it is not far beyond."""
    seen = []
    for shape, threads in islice(choices, ATTEMPTS):
        problem = _problem(scope, random, shape, threads, blocks)
        size = prod(problem.shape)
        if (
            problem.is_valid
            and size <= (scope.max_size or size)
            and (size <= 2**20 or scope.shapes)
        ):
            if not scope.simulated or steps_of(problem) <= steps + 3000:
                return problem
            seen.append(problem)
    cheapest = min(seen, key=steps_of, default=None)
    return cheapest if cheapest and (scope.shapes or steps_of(cheapest) <= 10**5) else None


def _problem(
    scope: Scope, random: Random, lengths: list[int], threads: int, blocks: int
) -> KernelProblem:
    batch, filters, spatial = shape = random.choice(scope.shapes or [tuple(lengths)])
    covering = -(-prod(shape) // threads)
    blocks = blocks or random.choice(
        (1, 2, 3, 5, filters, filters, filters + 1, covering, covering + 1)
    )
    values = {name: random.choice(choices) for name, choices in VALUES.items()}
    values["dtype"] = random.choice(scope.dtypes)
    problem = KernelProblem(scope.kernel, (batch, filters, spatial), blocks, threads, **values)
    return scope.launched(problem)


def shrink(
    problem: KernelProblem, scope: Scope, fails: Callable[[KernelProblem], bool], seconds: float
) -> None:
    """Tries simpler problems. The last for which `fails` was true is the simplest."""
    tried, deadline = {problem}, time.monotonic() + seconds
    simpler = _simpler(problem)
    while (trial := next(simpler, None)) and time.monotonic() < deadline:
        trial = scope.launched(trial)
        allowed = trial.dtype in scope.dtypes and trial.shape in (scope.shapes or [trial.shape])
        if trial not in tried and trial.is_valid and allowed:
            tried.add(trial)
            if fails(trial):
                simpler = _simpler(trial)


def _simpler(problem: KernelProblem) -> Iterator[KernelProblem]:
    """The boldest steps come first."""
    sizes = [*problem.shape, *problem.launch_size]

    def resized(shorten: Callable[[int], int], *places: int) -> KernelProblem:
        batch, filters, spatial, blocks, threads = (
            min(max(shorten(size), 1), size) if place in places else size
            for place, size in enumerate(sizes)
        )
        return replace(problem, shape=(batch, filters, spatial), blocks=blocks, threads=threads)

    for least in 1, 2, 3:
        yield from (resized(lambda _, n=least: n, place) for place in range(5))  # type: ignore[misc]
    for field in fields(problem):
        if field.default is not MISSING:
            yield replace(problem, **{field.name: field.default})
    for shorten in _halved, _just_past_a_power, lambda size: size - size // 8 - 1:
        for places in (0, 4), (2, 4), (1, 3), *zip(range(5)):  # a length may need its threads
            yield resized(shorten, *places)
    yield from (resized(lambda size: size - 1, place) for place in range(5))


def _halved(size: int) -> int:
    return (size + 1) // 2


def _just_past_a_power(size: int) -> int:
    return 1 + 2 ** (max(size - 2, 1).bit_length() - 1)
