"""How the CPU's passes see a tensor."""

from typing import NamedTuple

STRIP = 1024  # elements that a loop handles at a time: its working arrays stay in the L1 cache


class Parts(NamedTuple):
    """The tensor's elements in memory order, cut into parts that threads can share."""

    channels: int
    inner: int
    size: int
    part_size: int
    width: int  # the NHWC passes see a matrix with rows this long; a part starts at a row
    block_width: int  # and cut each part into blocks of this many columns, of whole channels
