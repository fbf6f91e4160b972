"""The CPU's sign mask after a residual: bit i says whether the activation's input i was positive.

The loops over a run use a byte for each, its flags, and these pack and unpack them.
"""

from typing import Any

import numpy as np

from ..formulas.intrinsics import load_record, store_record
from ..formulas.structs import Address
from .geometry import STRIP
from .intrinsics import store_bits

FLAGS = STRIP


def pack_flags(mask: Address, start: int, length: int, flags: Any) -> None:
    head = min(-start % 8, length)
    whole = (length - head) // 8
    for byte in range(whole):
        store_record(mask, (start + head) // 8 + byte, np.uint8(gather(flags, head + 8 * byte, 8)))
    # The bytes at the ends are shared with other runs, which other threads may be doing.
    if head:
        shift = start % 8
        store_bits(mask + start // 8, gather(flags, 0, head) << shift, ((1 << head) - 1) << shift)
    done = head + 8 * whole
    if done < length:
        rest = length - done
        store_bits(mask + (start + done) // 8, gather(flags, done, rest), (1 << rest) - 1)


def gather(flags: Any, first: int, count: int) -> int:
    bits = 0
    for bit in range(count):
        bits |= flags[first + bit] << bit
    return bits


def unpack_flags(mask: Address, start: int, length: int, flags: Any) -> None:
    head = min(-start % 8, length)
    whole = (length - head) // 8
    if head:
        scatter(flags, 0, head, byte_of(mask, start) >> start % 8)
    for byte in range(whole):
        scatter(flags, head + 8 * byte, 8, byte_of(mask, start + head + 8 * byte))
    done = head + 8 * whole
    if done < length:
        scatter(flags, done, length - done, byte_of(mask, start + done))


def byte_of(mask: Address, index: int) -> int:
    return load_record(mask, index >> 3, np.uint8(0))


def scatter(flags: Any, first: int, count: int, bits: int) -> None:
    for bit in range(count):
        flags[first + bit] = (bits >> bit) & 1
