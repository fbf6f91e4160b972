"""Which problems a run may draw, and may shrink to."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ..kernels import checks
from ..kernels.dtypes import FLOATS
from .problem import LAYOUTS, Problem

RANKS = (2, 3, 4, 5)
LARGEST = 2**19  # elements: the float64 reference sets how long a problem takes


@dataclass(frozen=True)
class Scope:
    dtypes: Sequence[str] = tuple(FLOATS)
    layouts: Sequence[str] = tuple(LAYOUTS)
    ranks: Sequence[int] = RANKS
    max_size: int = LARGEST
    inference: bool = True
    plain: bool = False
    ddof: int = 0  # of plain problems; the others draw theirs
    running_ddof: int = 1

    def __post_init__(self) -> None:
        _some_of(self.dtypes, "dtypes", FLOATS)
        _some_of(self.layouts, "layouts", LAYOUTS)
        _some_of(self.ranks, "ranks", range(2, 9))
        checks.integer(self.max_size, "max_size", 2)
        for name in ("ddof", "running_ddof"):
            if getattr(self, name) not in (0, 1):
                raise ValueError(f"{name} must be 0 or 1, got {getattr(self, name)!r}")

    def admits(self, problem: Problem) -> bool:
        divisors = (problem.ddof, problem.running_ddof) == (self.ddof, self.running_ddof)
        return (
            problem.is_valid
            and problem.dtype in self.dtypes
            and problem.layout in self.layouts
            and len(problem.shape) in self.ranks
            and (divisors or not self.plain)
        )


def _some_of(values: Any, name: str, known: Collection[Any]) -> None:
    choices = ", ".join(map(repr, known))
    if not isinstance(values, tuple | list | range):
        raise TypeError(f"{name} must be a tuple of some of {choices}, got {values!r}")
    if not values or any(value not in list(known) for value in values):
        raise ValueError(f"{name} must hold one or more of {choices}, got {values!r}")
