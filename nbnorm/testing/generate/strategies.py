"""Hypothesis strategies for whole problems.

The first entry of each table is its plainest, and a repeated one is drawn more often. No choice is
among more than 100: Hypothesis would mix in literals from whichever modules are imported, and a
seed would no longer fix the problems.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from math import prod
from typing import Any, NamedTuple, get_args

import hypothesis
from hypothesis import strategies as st

from ...kernels import convolution
from ...kernels.dtypes import FLOATS
from ...kernels.formulas import activations
from ..problem import LAYOUTS, Family, NonFinite, Pattern, Plan, Problem, non_finite_for
from ..reference import AFTER_A_RESIDUAL
from .scope import LARGEST, RANKS, Scope, Shape, choices_of_a_norm, ranks_of_a_norm, some_of

DTYPES = ("float32", *(name for name in FLOATS if name != "float32"))
SMALL = tuple(range(1, 10))
PRIMES = (11, 13, 37, 53, 97, 251, 509, 1021)
IMAGE_SIDES = (12, 14, 24, 28, 48, 56, 96, 112)


def _around(*powers: int) -> tuple[int, ...]:
    return tuple(2**power + step for power in powers for step in (-1, 0, 1))


# Vectors hold 2 to 8 elements, warps 32 threads, and blocks 128 to 1024.
EDGES = tuple(sorted(SMALL + PRIMES + IMAGE_SIDES + _around(4, 5, 6, 7, 8, 9, 10)))
# A channel takes several blocks from 2**13 values on, and two of a grid's axes end at 2**16.
LONG = tuple(sorted((5003, 20011, 50021, 100003, *_around(11, 12, 13, 14, 15, 16, 16, 17))))
MEDIUM_SIZE = 2**14
SIZE_CLASSES = ("small",) * 7 + ("medium",) * 10 + ("large", "long", "long")

VALUES: dict[str, Sequence[Any]] = {
    "scale": (1.0, 1.0, 1.0, 1.0, 0.03, 1e-3, 30.0, 1e3, 1e-6, 1e6),
    "offset": (0.0, 0.0, 0.0, 0.0, 0.0, 10.0, 1e2, 1e3, 1e4, 1e6),
    "constant": (False,) * 5 + (True,),
    "outlier": (None,) * 9 + ("first", "last", "anywhere"),
    "dy_scale": (1.0, 1.0, 1e-3, 1e2),
    "dy_offset": (0.0, 0.0, 1.0),
    "eps": (1e-5, 1e-5, 1e-3, 0.1, 1e-6),
    "momentum": (0.1, 0.1, 0.01, 0.5, 0.9, 0.0, 1.0),
    "seed": range(100),
    "pattern": (None, None, None, "samples", "samples", "ramp", "ramp", "relu"),
    "zero_weights": (False,) * 7 + (True,),
    "non_finite": (None,) * 24 + ("nan_in_x", *get_args(NonFinite)),
    "batches": (0, 1, 2, 9, 1000),
    "reused": (False,) * 5 + (True,),
    "zeros_in_dy": (False,) * 5 + (True,),
    "dead": (False,) * 3 + (True,),
    "weight_scale": (1.0,) * 8 + (1e-3, 1e-8, 30.0, 200.0),
}
# What `nbnorm.batch_norm` takes, and the functions given to `fuzz` need not.
FULL_INTERFACE: dict[str, Sequence[Any]] = {
    "eps": (*VALUES["eps"], 1e-12, 0.0),
    "momentum": (*VALUES["momentum"], None),
    "ddof": (0,) * 7 + (1,),
    "running_ddof": (1, 1, 1, 0),
    "activation": (None,) * 10 + ("relu", "relu", *activations.NAMES),
    "negative_slope": (0.1, 0.1, 0.01, 0.0, 1.0, -0.5, 2.0),
    "residual": (False,) * 4 + (True,),
    "weight": (True,) * 4 + (False,),
    "bias": (True,) * 4 + (False,),
    "running": (True,) * 4 + (False,),
    "parameter_dtype": (None,) * 12 + tuple(FLOATS),
    "view": ("dense",) * 6 + ("unaligned", "some_channels") * 2 + ("sliced", "reversed"),
    "dy_view": ("like_x",) * 5 + ("dense", "other_layout", "broadcast", "some_channels"),
    "residual_view": ("like_x",) * 5 + ("dense", "other_layout", "broadcast", "some_channels"),
    "out": ("new", "given", "given", "in_place"),
}
# Where group and instance norm take less.
OTHER_INTERFACES: dict[str, Sequence[Any]] = {
    "momentum": VALUES["momentum"],
    "ddof": (0,),
    "running_ddof": (1,),
    "channel_axis": (1,),
}
# Of batch norm inside a depthwise convolution.
DEPTHWISE: dict[str, Sequence[Any]] = {
    **OTHER_INTERFACES,
    "filter_size": convolution.SIZES,
    "stride": convolution.STRIDES,
    "activation": convolution.ACTIVATIONS,
    "training": (True,),
    "residual": (False,),
    "out": ("new",),
}
GROUPS = (1, 2, 2, 3, 4, 8, 32, None)  # None: one for each channel
BATCH = 25  # problems in one example, which Hypothesis limits in size


class Layer(NamedTuple):
    shape: Shape
    offset: float = 0.0
    pattern: Pattern | None = None  # None leaves it as drawn
    groups: int | None = None  # likewise


# What chance alone would miss: odd planes, a grid's limits, and layers of a real size. Those with
# many values in a channel have few channels, since the values in all set how long a problem takes.
BATCH_NORM_LAYERS = (
    Layer((8, 3, 35, 35)),
    Layer((32, 2, 56, 56), pattern="samples"),
    Layer((2, 66000, 2, 1)),
    Layer((66000, 2, 2, 1), pattern="ramp"),
    Layer((4, 2048, 7, 7)),
    Layer((32, 2, 112, 112), offset=100.0),
    Layer((128, 1, 112, 112), pattern="ramp"),
)
OTHER_LAYERS = (
    Layer((3, 6, 35, 35)),
    Layer((2, 64, 56, 56), pattern="samples"),
    Layer((66000, 2, 2, 1)),
    Layer((16, 512, 7, 7)),
    Layer((1, 32, 128, 128), offset=100.0),
    Layer((1, 2, 768, 768), pattern="ramp"),
    Layer((2, 320, 16, 16), groups=32),
)
LAYER_STEP, LAYER_PERIOD = 12, 1000  # they follow each other, and come round again, after so many


def shapes(
    *, ranks: Sequence[int] = RANKS, max_size: int = LARGEST
) -> st.SearchStrategy[tuple[int, ...]]:
    """Shapes of at most `max_size` elements, with lengths around the edges that kernels have.

    Example:
        >>> from hypothesis import given
        >>> @given(shapes(ranks=[2], max_size=100))
        ... def test(shape):
        ...     assert len(shape) == 2 and shape[0] * shape[1] <= 100
        >>> test()
    """
    scope = Scope(ranks=ranks, max_size=max_size)
    return st.sampled_from(sorted(scope.ranks)).flatmap(lambda rank: _lengths(rank, max_size))


@cache
def plans() -> st.SearchStrategy[Plan]:
    """Launch plans, with blocks so small and few that a small problem needs many rounds.

    Example:
        >>> from dataclasses import replace
        >>> from hypothesis import given
        >>> @given(problems(max_size=100), plans())
        ... def test(problem, plan):
        ...     assert replace(problem, plan=plan).plan.threads in (None, 32, 64, 128)
        >>> test()
    """
    return st.builds(
        Plan,
        family=st.sampled_from(get_args(Family)),
        scalar=st.sampled_from((False, False, False, True)),
        threads=st.sampled_from((None, 32, 32, 64, 128)),
        blocks=st.sampled_from((None, None, 1, 2, 3, 7, 16, 40)),
        lanes=st.sampled_from((None, None, 1, 2, 3, 8)),
        teams=st.sampled_from((None, None, 1, 2, 5)),
        held=st.sampled_from((None, None, 0, 1, 3)),
    )


def problems(
    *,
    dtypes: Sequence[str] = DTYPES,
    layouts: Sequence[str] = tuple(LAYOUTS),
    ranks: Sequence[int] = RANKS,
    max_size: int = LARGEST,
    inference: bool = True,
    plain: bool = False,
    non_finite: bool = False,
    norm: str = "batch",
) -> st.SearchStrategy[Problem]:
    """Whole problems; `Problem.case()` makes their arrays.

    Args:
        max_size: the most elements in x.
        inference: draw inference as well as training.
        plain: keep to what any batch norm takes: dense tensors, channels on axis 1, every
            parameter present, a positive eps, and no activation or residual.
        non_finite: now and then, put a NaN or an infinity in x or dy.
        norm: "batch", "group" or "instance".

    Example:
        >>> from hypothesis import given
        >>> @given(problems(dtypes=["float32"], max_size=100, plain=True))
        ... def test(problem):
        ...     assert problem.case().x.shape == problem.shape
        >>> test()
    """
    choices, ranks = choices_of_a_norm(norm), ranks_of_a_norm(norm, ranks)
    choices["momentum"] = VALUES["momentum"]  # None needs a counter
    choices |= {} if inference else {"training": (True,)}
    choices |= {} if non_finite else {"non_finite": (None,)}
    return _problems(Scope(dtypes, layouts, ranks, max_size, plain, None, choices))


def depthwise_scope(
    dtypes: Sequence[str] = convolution.DTYPES, max_size: int | None = None, **choices: Any
) -> Scope:
    some_of(dtypes, "dtypes", convolution.DTYPES)
    return Scope(dtypes, ["channels_last"], [4], max_size, choices=DEPTHWISE | choices)


def draw_problems(scope: Scope, seed: int) -> Iterator[Problem]:
    """Different problems without end, real layers among them. A seed gives the same ones."""
    seen: set[Problem] = set()
    strategy = _problems(scope)
    layers = BATCH_NORM_LAYERS if scope.norm == "batch" else OTHER_LAYERS
    due = {LAYER_STEP * place: layer for place, layer in enumerate(layers, start=1)}
    # One shape that a user's strategy rejects would cost the whole batch.
    size = BATCH if scope.shapes is None or scope.listed_shapes else 1
    for number in count():
        for problem in _batch(strategy, size, f"{seed} {number}"):
            if scope.shapes is None and (layer := due.get(len(seen) % LAYER_PERIOD)):
                problem = _as_layer(problem, layer, scope)
            if problem not in seen:
                seen.add(problem)
                yield problem


def _as_layer(problem: Problem, layer: Layer, scope: Scope) -> Problem:
    """The problem on a real layer, with values so tame that little goes unjudged."""
    samples, channels, height, width = layer.shape
    rank = min(scope.ranks, key=lambda rank: (abs(rank - 4), -rank))
    groups = problem.num_groups
    if scope.norm == "group" and "num_groups" not in scope.choices:
        groups = layer.groups or groups
    if channels % groups:
        more = channels + -channels % groups
        channels, height = more, max(height * channels // more, 1)
    area = height * width
    flat = (samples * area, channels) if scope.norm == "batch" else (samples, channels * area)
    padded = (samples, channels, *[1] * (rank - 4), height, width)
    shape = {2: flat, 3: (samples, channels, area)}.get(rank, padded)
    tame = ("scale", "constant", "outlier", "zero_weights", "non_finite", "reused", "channel_axis")
    plain = {name: getattr(Problem, name) for name in (*tame, "plan", "dead", "weight_scale")}
    training = True in scope.choices.get("training", (True,))
    plain |= {"offset": layer.offset, "pattern": layer.pattern or problem.pattern}
    placed = replace(problem, shape=shape, training=training, num_groups=groups, **plain)
    return placed if placed.is_valid and prod(shape) <= (scope.max_size or prod(shape)) else problem


def _batch(strategy: st.SearchStrategy[Problem], size: int, seed: str) -> list[Problem]:
    """Independent problems, all from the second example of a run.

    The first example is always the plainest, and most later ones are mutations of the one before:
    two problems in three would repeat a shape.
    """
    drawn: list[Problem] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=2,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(st.booleans(), st.data())
    def collect(past_the_plainest: bool, data: st.DataObject) -> None:
        if past_the_plainest:
            drawn.extend(data.draw(st.tuples(*[strategy] * size)))

    collect()
    if not drawn and size == 1:
        raise ValueError("shapes must be a strategy that gives shapes which this norm takes")
    return drawn


@st.composite
def _problems(draw: st.DrawFn, scope: Scope) -> Problem:
    max_size = scope.max_size or LARGEST
    if scope.shapes is None:
        shape = draw(_lengths(_pick(draw, sorted(scope.ranks)), max_size))
    else:
        shape = _pick(draw, scope.shapes) if scope.listed_shapes else draw(scope.shapes)
    tables: dict[str, Sequence[Any]] = {
        "dtype": scope.dtypes,
        "layout": [name for name in scope.layouts for _ in range(1 if name == "transposed" else 4)],
        "training": (True, True, True, False),
        **VALUES,
    }
    if not scope.plain:
        tables |= {**FULL_INTERFACE, "channel_axis": _channel_axes(len(shape))}
        tables |= {} if scope.norm == "batch" else OTHER_INTERFACES
    chosen = {name: _pick(draw, table) for name, table in {**tables, **scope.choices}.items()}
    if not scope.plain:
        chosen |= {"plan": draw(plans()), "running": chosen["running"] or not chosen["training"]}
        chosen["running"] |= chosen["momentum"] is None
        chosen["residual"] &= chosen["activation"] in AFTER_A_RESIDUAL
    chosen["dead"] &= bool(chosen["eps"]) and not chosen["training"]
    if chosen["momentum"] is not None:
        del chosen["batches"]
    if not chosen["eps"] or chosen["non_finite"] not in non_finite_for(chosen.get("activation")):
        del chosen["non_finite"]
    elif chosen.get("activation") and chosen["non_finite"].endswith("dy"):
        # Honest rounding must not be able to switch the unit that it reaches.
        chosen |= {"offset": 0.0, "constant": False, "dead": False}
    problem = Problem(shape, **chosen)
    if scope.norm == "group":
        problem = _grouped(draw, problem, scope)
    return problem if problem.is_valid else replace(problem, shape=_two_values(problem, max_size))


def _grouped(draw: st.DrawFn, problem: Problem, scope: Scope) -> Problem:
    """With groups that divide its channels. The user's shapes stay, and so do the user's groups."""
    samples, channels, *plane = problem.shape
    counts = scope.choices.get("num_groups") or [min(n or channels, channels) for n in GROUPS]
    if scope.shapes is not None:
        counts = [n for n in counts if replace(problem, num_groups=n).is_valid]
    groups = _pick(draw, counts)
    shape = [samples, max(channels - channels % groups, groups), *plane]
    others = [0, *range(2, len(shape))]
    while prod(shape) > (scope.max_size or LARGEST) and prod(shape) > shape[1] > channels:
        shape[max(others, key=shape.__getitem__)] //= 2
    return replace(problem, shape=tuple(shape), num_groups=groups)


@st.composite
def _lengths(draw: st.DrawFn, rank: int, max_size: int) -> tuple[int, ...]:
    size_class = _pick(draw, SIZE_CLASSES)
    room = max_size if size_class in ("large", "long") else min(max_size, MEDIUM_SIZE)
    lengths = []
    for axis in range(rank):
        table = SMALL if size_class == "small" else EDGES
        if size_class == "long" and axis == 0 and room >= LONG[0]:
            table = LONG
        # Leave the later axes some room, or most of them would have length 1.
        limit = room if table is LONG else max(room >> (rank - axis - 1), min(room, 2))
        lengths.append(_pick(draw, [length for length in table if length <= limit]))
        room //= lengths[-1]
    return tuple(draw(st.permutations(lengths)))


def _pick(draw: st.DrawFn, table: Sequence[Any]) -> Any:
    return table[draw(_index(len(table)))]


@cache
def _index(length: int) -> st.SearchStrategy[int]:
    return st.integers(0, length - 1)


def _channel_axes(rank: int) -> list[int | tuple[int, ...]]:
    per_activation = tuple(range(1, rank))
    several = [(1, 2), (0, 2)] if rank > 2 else []
    return [*[1] * 14, -1, -1, 0, per_activation, *several]


def _two_values(problem: Problem, max_size: int) -> tuple[int, ...]:
    """The shape with two values for each mean, which training needs."""
    shape = list(problem.shape)
    if problem.norm != "batch":
        shape[-1] *= 2
        shape[0] = -(-shape[0] // 2)
        return tuple(shape)
    shape[problem.reduced_axes[0]] = 2
    while prod(shape) > max_size:
        shape[max(problem.channel_axes, key=shape.__getitem__)] //= 2
    return tuple(shape)
