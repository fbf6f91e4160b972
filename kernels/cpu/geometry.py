"""How the CPU's passes see a tensor."""

from typing import NamedTuple

STRIP = 1024  # elements that a loop handles at a time: its working arrays stay in the L1 cache


class Parts(NamedTuple):
    """Each sample's elements in memory order, cut into parts that threads can share."""

    channels: int
    inner: int
    size: int  # of a sample, which for batch norm is the whole tensor
    part_size: int
    width: int  # the NHWC passes see a matrix with rows this long; a part starts at a row
    block_width: int  # and cut each part into blocks of this many columns, of whole channels


class Part(NamedTuple):
    start: int  # its elements
    end: int
    instance: int  # that channel 0 is in its sample
    place: int  # among its sample's parts


def part_at(parts: Parts, number: int) -> Part:
    sample, index = divmod(number, (parts.size + parts.part_size - 1) // parts.part_size)
    start = sample * parts.size + index * parts.part_size
    end = min(start + parts.part_size, (sample + 1) * parts.size)
    return Part(start, end, sample * parts.channels, index)
