"""The holes in GPU kernel source, and their contracts. `primitives` fills them with PTX.

A vector is WIDTH elements as they lie in memory, not yet widened: 16 bytes, or one element in the
variants for unaligned tensors. Its elements are its lanes, and a `live` mask has a bit for each.
"""

from collections.abc import Iterator
from typing import Any

from ...formulas.structs import Real
from ...jit.specialize import constant, primitive

Vector = Any
Registers = Any
Shared = Any

WARP = 32

cuda = constant("cuda")  # numba.cuda
CODE = constant("CODE")  # the tensor's Dtype.code
ITEMSIZE = constant("ITEMSIZE")
WIDTH = constant("WIDTH")  # lanes in a vector
VECTOR_SIZE = constant("VECTOR_SIZE")  # WIDTH * ITEMSIZE
BLOCK_LANES = constant("BLOCK_LANES")  # COLUMN_THREADS * WIDTH
DEPTH = constant("DEPTH")  # vectors that a thread loads from a tensor before it uses the first
POLLS = constant("POLLS")  # mailbox records that a thread asks for at once
RAGGED = constant("RAGGED")  # the data may start and end inside vectors


@primitive
def registers(length: int, value: Any) -> Registers:
    """A thread's own array, filled with `value`. Index it only in `unrolled` loops."""


@primitive
def shared(length: int, like: Any) -> Shared:
    """A block's array, uninitialised. A function gets the same array each time it is called."""


@primitive
def shuffle_down(record: Any, distance: int) -> Any:
    """The record of the thread `distance` further on in the warp. All 32 threads must call."""


@primitive
def narrow(index: int) -> int:
    """Tell the compiler that `index` fits in 32 signed bits."""


@primitive
def vector_index(index: int) -> int:
    """Tell the compiler that `index` fits in 32 unsigned bits, unless vectors have one lane."""


@primitive
def strided(start: int, stop: int, step: int) -> Iterator[int]:
    """`range` for 32-bit values and a step above 0. Numba's own opens with a 64-bit division."""


@primitive
def unrolled(count: int) -> Iterator[int]:
    """`range` of a constant, for a loop that is unrolled however long its body is."""


@primitive
def divide(a: int, b: int) -> tuple[int, int]:
    """`divmod` for 32-bit values that are not negative."""


@primitive
def multiply_shift(a: int, b: int, shift: int) -> int:
    """(a * b) >> shift, for unsigned 32-bit a and b and a result below 2**31."""


@primitive
def count_lanes(live: int) -> int:
    """The number of bits set."""


@primitive
def no_vector() -> Vector:
    """Zeros."""


@primitive
def lane(vector: Vector, index: int) -> Real:
    """One element, widened."""


@primitive
def pack(values: Registers) -> Vector:
    """WIDTH reals, rounded to the tensor's type."""


@primitive
def load_vector(address: int) -> Vector:
    """Load, and leave the data in the L2 cache for a later pass."""


@primitive
def load_vector_once(address: int) -> Vector:
    """Load data that will not be needed again."""


@primitive
def store_vector(address: int, vector: Vector) -> None:
    """Store all lanes in one access."""


@primitive
def load_lanes(address: int, live: int) -> Vector:
    """Load the live lanes one by one; the others are zero."""


@primitive
def store_lanes(address: int, vector: Vector, live: int) -> None:
    """Store the live lanes one by one."""


@primitive
def load_byte(address: int) -> int:
    """Unsigned."""


@primitive
def store_byte(address: int, value: int) -> None:
    """The low eight bits of `value`."""


@primitive
def store_bits(address: int, value: int, which: int) -> None:
    """Store some bits of a byte, while other threads may store the rest of its 32-bit word."""


@primitive
def stash(place: int, vector: Vector) -> None:
    """Keep a vector in the launch's dynamic shared memory, which is an array of them."""


@primitive
def unstash(place: int) -> Vector:
    """The vector that this thread kept there."""


@primitive
def prefetch(address: int) -> None:
    """Start bringing `address` into the L2 cache, and do not wait."""


@primitive
def prefetch_parameters(job: Any, channel: int) -> None:
    """`prefetch` the channel's value of each Parameter in a record, however deep."""


@primitive
def post(mailbox: int, index: int, record: Any) -> None:
    """Show a record to the other blocks. A mailbox starts as 0xFF bytes and is written once.

    No field of a posted record is all ones, so each shows its own arrival and no fence is needed.
    That pattern is a NaN, and is posted as another NaN.
    """


@primitive
def peek(mailbox: int, index: int, like: Any) -> tuple[Any, int]:
    """The record at `index`, and 1 if all of it has arrived, else 0."""


@primitive
def let_next_start() -> None:
    """Allow the stream's next launch to start early, on cards that can."""


@primitive
def await_previous() -> None:
    """Wait until the stream's earlier work is done. Every block of every launch must call it."""
