"""A kernel's Numba signature, read from its annotations."""

from typing import Any, get_type_hints

from numba import types


def argument_types(kernel: Any, finalizer: Any = None) -> tuple[Any, ...]:
    """A per-channel kernel's `params` has the type that its `finalizer` asks for."""
    hints = get_type_hints(kernel)
    del hints["return"]
    if finalizer is not None:
        hints["params"] = get_type_hints(finalizer)["params"]
    return tuple(_numba_type(hint) for hint in hints.values())


def _numba_type(hint: Any) -> Any:
    if hint in (int, Any):  # an Address is an Any
        return types.int64
    if hint is float:
        return types.float64
    fields = [_numba_type(field) for field in get_type_hints(hint).values()]
    return types.BaseTuple.from_types(fields, hint)
