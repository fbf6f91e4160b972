"""How the kernels see a tensor: the arguments that they index it with."""

from typing import NamedTuple

VECTOR_BYTES = 16
OVERLAPPING_ARCH = 90  # from here on, a launch can start before the one before it has ended
COLUMN_THREADS = 256  # the most threads in a block that reduces columns through shared memory
SLAB_THREADS = 2 * COLUMN_THREADS
SLAB_CHANNELS = 256  # the most channels in a slab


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

    A row is one sample, or as many as make it a whole number of vectors; the last may be short.
    """

    channels: int
    inner: int
    vectors: int  # in a row
    whole_vectors: int  # in the tensor
    last_lanes: int  # the elements after those
    steps: int  # the most rows that a thread has
    bands: int


class Slabs(NamedTuple):
    """`Rows`, cut into slabs of whole channels."""

    rows: Rows
    total: int
    channels: int  # in a slab
    repeats: int  # columns for each channel
    held: int  # how many of a thread's steps, the last, shared memory has room for
