"""Clears a mailbox. Unlike a memset, it lets the kernel that will use it start meanwhile."""

from ...dtypes import INT64
from ...formulas.intrinsics import store_scalar
from ..block.intrinsics import await_previous, cuda, let_next_start, strided
from ..kernel import kernel

I64 = INT64.code


@kernel()
def clear(mailbox: int, words: int) -> None:
    """`words` counts 64 bits each."""
    let_next_start()
    await_previous()
    first = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    for word in strided(first, words, cuda.gridDim.x * cuda.blockDim.x):
        store_scalar(mailbox, word, I64, -1)
