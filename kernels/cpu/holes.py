"""The holes in CPU kernel source, beyond those of `target`."""

from typing import Any

from ..template import constant, primitive

CODE = constant("CODE")  # the tensor's Dtype.code


@primitive
def stack_array(length: int, like: Any) -> Any:
    """An uninitialised array of constant length that lives as long as the calling function."""


@primitive
def add_in_any_order(total: Any, term: Any) -> Any:
    """An addition that the compiler may regroup, so that a sum can use vector registers."""
