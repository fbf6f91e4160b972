"""The compile-time constants and intrinsics of CPU kernels. `codegen/llvm.py` implements them."""

from typing import Any

from ..formulas.structs import Address
from ..jit.specialize import constant, intrinsic

CODE = constant("CODE")  # the tensor's Dtype.code
KIND = constant("KIND")  # of the activation
BY_COLUMN = constant("BY_COLUMN")  # the kernel is an NHWC one


@intrinsic
def load_input(address: Address, index: int, code: int) -> Any:
    """`load_scalar`, which the compiler may move past a `store_output`."""


@intrinsic
def load_stacked(array: Any, index: int) -> Any:
    """The same for a `stack_array`. One plain load in a loop undoes what `store_output` gains."""


@intrinsic
def store_output(address: Address, index: int, code: int, value: Any) -> None:
    """`store_scalar` that keeps a loop vectorised when it works in place.

    It may overwrite only an input that `value` was computed from, since that orders the two.
    """


@intrinsic
def store_bits(address: Address, value: int, which: int) -> None:
    """Store some bits of a byte, while other threads may store the rest."""


@intrinsic
def stack_array(length: int, like: Any) -> Any:
    """An uninitialised array of constant length that lives as long as the calling function."""


@intrinsic
def add_in_any_order(total: Any, term: Any) -> Any:
    """An addition that the compiler may regroup, so that a sum can use vector registers."""


@intrinsic
def atomic_read(address: Address) -> int:
    """An int64 that other threads write. All threads see the atomic operations in one order."""


@intrinsic
def atomic_swap(address: Address, value: int) -> int:
    """Returns what was there."""


@intrinsic
def atomic_add(address: Address, value: int) -> int:
    """Returns what was there."""


@intrinsic
def call(function: int, arguments: tuple[int, ...]) -> None:
    """Call the C function at an address, with integers or pointers."""
