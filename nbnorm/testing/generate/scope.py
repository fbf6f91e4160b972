"""Which problems a run may draw, and may shrink to."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np

from ...kernels import checks
from ...kernels.dtypes import FLOATS
from ...kernels.formulas import activations
from ..problem import LAYOUTS, Norm, Problem

RANKS = (2, 3, 4, 5)
LARGEST = 2**19  # elements, but for a few real layers: the float64 reference sets the pace
NORMS = get_args(Norm)
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Scope:
    dtypes: Sequence[str] = tuple(FLOATS)
    layouts: Sequence[str] = tuple(LAYOUTS)
    ranks: Sequence[int] = RANKS
    max_size: int | None = None
    plain: bool = False
    shapes: Any = None  # a tuple of them or a strategy, in place of ranks and max_size
    # Fields of a problem, each with the only values that it may have.
    choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        some_of(self.dtypes, "dtypes", FLOATS)
        some_of(self.layouts, "layouts", LAYOUTS)
        some_of(self.ranks, "ranks", range(2, 9))
        if self.max_size is not None:
            checks.integer(self.max_size, "max_size", 2)

    @property
    def norm(self) -> Norm:
        return self.choices.get("norm", ("batch",))[0]

    @property
    def listed_shapes(self) -> tuple[Shape, ...]:
        return self.shapes if isinstance(self.shapes, tuple) else ()

    def admits(self, problem: Problem, drawn: Shape) -> bool:
        """A strategy cannot say which shapes it might draw, so its shape stays as `drawn`."""
        if self.shapes is None:
            has_shape = len(problem.shape) in self.ranks
        else:
            has_shape = problem.shape in (drawn, *self.listed_shapes)
        return (
            has_shape
            and problem.is_valid
            and problem.dtype in self.dtypes
            and problem.layout in self.layouts
            and all(getattr(problem, name) in values for name, values in self.choices.items())
        )


def scope_of_a_candidate(
    modes: Sequence[bool],
    *,
    dtypes: Sequence[str] = ("float32",),
    layouts: Sequence[str] = ("channels_first",),
    ranks: Sequence[int] = RANKS,
    max_size: int | None = None,
    shapes: Any = None,
    norm: str = "batch",
    num_groups: int | Sequence[int] | None = None,
    activation: str | None = None,
    negative_slope: float = 0.1,
    eps: float | Sequence[float] | None = None,
    momentum: float | Sequence[float | None] | None = None,
    ddof: int = 0,
    running_ddof: int = 1,
    backward_ddof: int | None = None,
    non_finite: bool = True,
) -> Scope:
    """From `fuzz`'s options. `modes` has the values of `training` that there are functions for."""
    choices = choices_of_a_norm(norm, num_groups)
    if activation is not None:
        checks.one_of(activation, "activation", activations.NAMES)
    if backward_ddof is not None:
        checks.integer(backward_ddof, "backward_ddof", 0, 1)
    fixed = {
        "activation": activation,
        "negative_slope": checks.finite(negative_slope, "negative_slope"),
        "ddof": checks.integer(ddof, "ddof", 0, 1),
        "running_ddof": checks.integer(running_ddof, "running_ddof", 0, 1),
        "backward_ddof": backward_ddof,
    }
    choices |= {name: (value,) for name, value in fixed.items()}
    choices |= _narrowed("eps", eps, lambda value: checks.finite(value, "eps", 0))
    choices |= _narrowed("momentum", momentum, _momentum)
    if None in choices.get("momentum", ()) and norm != "batch":
        raise ValueError(f"momentum must be a number for {norm} norm, got None")
    if len(modes) == 1:
        choices["training"] = modes[:1]
    if not checks.flag(non_finite, "non_finite"):
        choices["non_finite"] = (None,)
    ranks = ranks_of_a_norm(norm, ranks)
    return Scope(dtypes, layouts, ranks, max_size, True, _shapes(shapes, choices), choices)


def choices_of_a_norm(norm: str, num_groups: Any = None) -> dict[str, Sequence[Any]]:
    choices: dict[str, Sequence[Any]] = {"norm": (checks.one_of(norm, "norm", NORMS),)}
    if norm == "group":
        choices["training"] = (True,)
    elif num_groups is not None:
        raise ValueError(f"num_groups must go with norm='group', got norm={norm!r}")
    return choices | _narrowed(
        "num_groups", num_groups, lambda n: checks.integer(n, "num_groups", 1)
    )


def ranks_of_a_norm(norm: str, ranks: Sequence[int]) -> Sequence[int]:
    some_of(ranks, "ranks", range(2, 9))
    if norm == "instance" and not (ranks := [rank for rank in ranks if rank > 2]):
        raise ValueError("ranks must hold one above 2 for instance norm, got none")
    return ranks


def some_of(values: Any, name: str, known: Collection[Any]) -> None:
    choices = ", ".join(map(repr, known))
    if not isinstance(values, tuple | list | range):
        raise TypeError(f"{name} must be a tuple of some of {choices}, got {values!r}")
    if not values or any(value not in list(known) for value in values):
        raise ValueError(f"{name} must hold one or more of {choices}, got {values!r}")


def _checked_shape(shape: Any) -> Shape:
    if not isinstance(shape, tuple | list) or len(shape) < 2:
        raise ValueError(f"shapes must each have two or more lengths, got {shape!r}")
    return tuple(checks.integer(length, "shapes", 1) for length in shape)


def _lacks(shape: Shape, choices: Mapping[str, Sequence[Any]]) -> str | None:
    """A shape must serve for some of the group counts, and in every mode."""
    norm, training = choices["norm"][0], choices.get("training", (True,))[0]
    lacking = [
        Problem(shape, norm=norm, num_groups=groups, training=training).lacks
        for groups in choices.get("num_groups", (1,))
    ]
    return lacking[0] if all(lacking) else None


def _shapes(shapes: Any, choices: Mapping[str, Sequence[Any]]) -> Any:
    if shapes is None:
        return None
    if hasattr(shapes, "flatmap"):  # a strategy, which `nbnorm check` must not import
        return shapes.map(_checked_shape).filter(lambda shape: not _lacks(shape, choices))
    if not isinstance(shapes, tuple | list) or not shapes:
        raise TypeError(f"shapes must be a list of shapes or a strategy, got {shapes!r}")
    listed = tuple(map(_checked_shape, shapes if isinstance(shapes[0], tuple | list) else [shapes]))
    for shape in listed:
        if lacking := _lacks(shape, choices):
            raise ValueError(f"shapes must each have {lacking}, got {shape}")
    return listed


def _narrowed(name: str, given: Any, check: Callable[[Any], Any]) -> dict[str, Sequence[Any]]:
    """An option that takes one value or several; None leaves the choice to the fuzzer."""
    if given is None:
        return {}
    values = tuple(map(check, given if np.ndim(given) else [given]))
    if not values:
        raise ValueError(f"{name} must hold one value or more, got {given!r}")
    return {name: values}


def _momentum(value: Any) -> float | None:
    return None if value is None else checks.finite(value, "momentum")
