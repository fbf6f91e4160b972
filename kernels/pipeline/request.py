"""A request: all that a call's checks and plan depend on, and no address."""

import os
import sys
from collections.abc import Callable, Collection
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

from ..tensor.array import Array
from ..tensor.layout import TensorLayout
from .plan import AMONG_RANKS, LaunchPlan, Operand, PlanBuilder, Pointer

# Every call asks, and `os.environ.get` raises and catches an error for a name that is unset.
_ENVIRONMENT = vars(os.environ)["_data"]
_COOPERATIVE, _NO = os.environ.encodekey("NBNORM_COOPERATIVE"), os.environ.encodevalue("0")
_MARGIN = os.environ.encodekey("NBNORM_MARGIN")
cooperative_setting = partial(_ENVIRONMENT.get, _COOPERATIVE)

# planner(builder, operands by name, *options) raises for bad arguments, and returns any metadata.
Planner = Callable[..., Any]
Overlap = tuple[int, int, bool]  # two slots that share memory, and whether they start together


class Request(NamedTuple):
    planner: Planner
    options: tuple[Any, ...]
    option_types: tuple[type, ...]  # 1, 1.0 and True are equal, but the checks tell them apart
    arrays: tuple[tuple[str, str, TensorLayout, int, bool, int], ...]  # see `describe`
    overlaps: tuple[Overlap, ...]
    cooperative: bool  # blocks may wait for one another
    margin: str  # see `margin_setting`

    def plan(self) -> LaunchPlan:
        operands = {}
        for slot, (name, library, layout, device, writable, misalignment) in enumerate(self.arrays):
            aliases = {a + b - slot: same for a, b, same in self.overlaps if slot in (a, b)}
            operand = operands[name] = Operand(
                None, library, Pointer(slot), layout, device, writable
            )
            operand.misalignment, operand.aliases = misalignment, aliases
        arguments = tuple(operands.values())
        builder = PlanBuilder(arguments[0].device, arguments, self.cooperative, self.margin)
        metadata = self.planner(builder, operands, *self.options)
        return builder.build(metadata)


def describe(
    planner: Planner, arrays: dict[str, Array], options: tuple[Any, ...]
) -> tuple[tuple[Any, ...], list[int]]:
    """A `Request`'s fields, as a plain tuple because every call makes one, and the addresses."""
    described, addresses = [], []
    for name, array in arrays.items():
        addresses.append(address := array.address)
        described.append(
            (name, array.library, array.layout, array.device, array.writable, address & 15)
        )
    overlaps = _overlaps(arrays.values()) if len(arrays) > 1 else ()
    types = tuple(map(type, options))
    sharing = may_cooperate(), margin_setting()
    return (planner, options, types, tuple(described), overlaps, *sharing), addresses


def _overlaps(arrays: Collection[Array]) -> tuple[Overlap, ...]:
    spans, reached = [], 0
    for array in arrays:
        low, high = array.layout.span
        spans.append((array.address + low, array.address + high))
    spans.sort()
    for start, stop in spans:
        if start < reached:  # seldom, so only now is each pair looked at
            pairs = combinations(enumerate(arrays), 2)
            return tuple((i, j, a.starts_at(b)) for (i, a), (j, b) in pairs if a.overlaps(b))
        reached = stop
    return ()


def may_cooperate() -> bool:
    return cooperative_setting() != _NO


def margin_setting() -> str:
    """The multiprocessors to leave to other kernels: the user's text, or `AMONG_RANKS`, or "0".

    A cooperative launch starts only once all its blocks fit. With no margin it would wait for the
    end of any collective that runs beside it.
    """
    if chosen := _ENVIRONMENT.get(_MARGIN):
        return os.fsdecode(chosen)
    distributed: Any = sys.modules.get("torch.distributed")
    has_a_group = hasattr(distributed, "get_world_size") and distributed.is_initialized()
    return AMONG_RANKS if has_a_group and distributed.get_world_size() > 1 else "0"
