"""A kernel's Numba signature, read from its annotations."""

from __future__ import annotations

from typing import Any, get_type_hints

from numba import types


def argument_types(kernel: Any, step: Any = None) -> tuple[Any, ...]:
    """A per-channel kernel's `job` has the type that its `step` asks for."""
    hints = get_type_hints(kernel)
    del hints["return"]
    if step is not None:
        hints["job"] = get_type_hints(step)["job"]
    return tuple(_numba_type(hint) for hint in hints.values())


def _numba_type(hint: Any) -> Any:
    if hint in (int, Any):  # an Address is an Any
        return types.int64
    if hint is float:
        return types.float64
    fields = [_numba_type(field) for field in get_type_hints(hint).values()]
    return types.BaseTuple.from_types(fields, hint)
