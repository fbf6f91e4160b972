"""How the two families of kernels see a tensor: the arguments that they index it with."""

from typing import NamedTuple

VECTOR_BYTES = 16
COLUMN_THREADS = 256  # the most threads in a block that reduces columns through shared memory


class Planes(NamedTuple):
    """A channel is `outer` runs of `inner` elements, its planes, each covered by `slots` vectors.

    A channel's slots are numbered through all of its planes, and cut into `pieces` of one tile
    (DEPTH vectors) for each thread of a block.
    """

    channels: int
    inner: int
    whole_vectors: int  # in the tensor
    slots: int
    channel_slots: int
    pieces: int
    multiplier: int  # (slot * multiplier) >> shift is slot // slots
    shift: int


class Rows(NamedTuple):
    """The tensor as a matrix, each of whose columns belongs to one channel.

    A row is one sample, or as many as make it a whole number of vectors. Then the samples left
    over form a short last row of `tail` elements.
    """

    channels: int
    inner: int
    width: int
    rows: int  # not counting the short one
    tail: int
    bands: int  # a band is DEPTH rows for each thread of a block
