"""Clears a persistent kernel's `partials`. Unlike a memset, it lets that kernel start meanwhile."""

from ...dtypes import INT64
from ...formulas.intrinsics import store_scalar
from ...formulas.structs import Address
from ..block.intrinsics import cuda, pdl_launch_dependents, pdl_wait, range32
from ..kernel import kernel

I64 = INT64.code


@kernel()
def clear(partials: Address, words: int) -> None:
    """Set `words` 64-bit words to all ones, which means "not yet published".

    A grid-stride loop, with a word for each thread. It reads nothing.
    """
    pdl_launch_dependents()
    pdl_wait()
    first = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    for word in range32(first, words, cuda.gridDim.x * cuda.blockDim.x):
        store_scalar(partials, word, I64, -1)
