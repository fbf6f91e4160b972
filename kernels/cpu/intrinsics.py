"""The holes in CPU kernel source, beyond those of `target`."""

from typing import Any

from ..jit.specialize import constant, primitive

CODE = constant("CODE")  # the tensor's Dtype.code
KIND = constant("KIND")  # of the activation
BY_COLUMN = constant("BY_COLUMN")  # the kernel is an interleaved one


@primitive
def load_input(address: int, index: int, code: int) -> Any:
    """`load_scalar`, which the compiler may move past a `store_output`."""


@primitive
def load_stacked(array: Any, index: int) -> Any:
    """The same for a `stack_array`. One plain load in a loop undoes what `store_output` gains."""


@primitive
def store_output(address: int, index: int, code: int, value: Any) -> None:
    """`store_scalar` that keeps a loop vectorised when it works in place.

    It may overwrite only an input that `value` was computed from, since that orders the two.
    """


@primitive
def store_bits(address: int, value: int, which: int) -> None:
    """Store some bits of a byte, while other threads may store the rest."""


@primitive
def stack_array(length: int, like: Any) -> Any:
    """An uninitialised array of constant length that lives as long as the calling function."""


@primitive
def add_in_any_order(total: Any, term: Any) -> Any:
    """An addition that the compiler may regroup, so that a sum can use vector registers."""


@primitive
def atomic_read(address: int) -> int:
    """An int64 that other threads write. All threads see the atomic operations in one order."""


@primitive
def atomic_swap(address: int, value: int) -> int:
    """Returns what was there."""


@primitive
def atomic_add(address: int, value: int) -> int:
    """Returns what was there."""


@primitive
def call(function: int, arguments: tuple[int, ...]) -> None:
    """Call the C function at an address, with integers or pointers."""
