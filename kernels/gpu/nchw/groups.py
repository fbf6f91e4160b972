"""How a persistent kernel's blocks share a group: the values that have one mean.

In batch norm that is a channel, which tiling.py cuts up. In group and instance norm it is some
neighbouring planes of a sample, each with its own weight. Each plane gets `lanes` neighbouring
threads, counted through the blocks, so that all of a thread's tile is still of one channel.
If a group needs half a warp or less, a block of one warp takes several groups at once.
"""

from typing import Any, NamedTuple

from ...formulas.group_norm import keep_terms, weighted
from ...formulas.intrinsics import GROUPED, acc_t
from ...formulas.moments import add_sums
from ...formulas.structs import Address, BackwardParams, ChannelStats, Moments, Sums
from ..block.exchange import publish_total
from ..block.geometry import Planes
from ..block.intrinsics import (
    VECS_PER_THREAD,
    WARP,
    Registers,
    cuda,
    divmod_u32,
    i32,
    unrolled,
    vector_index,
)
from ..block.reduce import (
    Combine,
    add,
    block_reduce,
    corrected,
    gap_from,
    needs_correcting,
    segment_reduce,
    warp_reduce,
)
from .tiling import locate_in_plane, locate_tile, sample_of


class Position(NamedTuple):
    """What a thread works on. Groups and planes are numbered through the samples."""

    group: int
    channel: int
    plane: int  # in batch norm, the channel's first
    lane: int  # among the plane's threads; -1 for a thread that is left over
    leads_group: bool


def locate_thread(first_group: int, planes: Planes) -> Position:
    """While its block works on `first_group`, and on any others that share the block."""
    thread = i32(cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x)
    if not GROUPED:
        return Position(first_group, first_group, first_group, thread, thread == 0)
    group, size = first_group, i32(planes.group_size)
    if planes.groups_per_block > 1:
        offset, thread = divmod_u32(thread, threads_per_group(planes))
        group = i32(first_group + offset)
    plane_in_group, lane = divmod_u32(thread, planes.lanes)
    works = (plane_in_group < size) & (group < i32(planes.groups))
    group = min(group, i32(planes.groups - 1))
    plane = i32(group * size + min(plane_in_group, i32(size - 1)))
    _, channel = divmod_u32(plane, planes.channels)
    return Position(group, channel, plane, lane if works else i32(-1), works & (thread == 0))


def threads_per_group(planes: Planes) -> int:
    """Where several groups share a block."""
    return divmod_u32(WARP, planes.groups_per_block)[0]


def groups_in_block(planes: Planes) -> int:
    return i32(planes.groups_per_block) if GROUPED else i32(1)


def leads_channel(position: Position) -> bool:
    """True of one thread for each channel, in the first sample."""
    return (position.lane == 0) & (position.plane == position.channel)


def first_plane(group: int, planes: Planes) -> int:
    return i32(group * planes.group_size) if GROUPED else group


def locate_share(refs: Registers, planes: Planes, position: Position) -> None:
    """This thread's tile of its group."""
    if not GROUPED:
        locate_tile(refs, planes, position.channel, cuda.blockIdx.x)
        return
    sample, plane = sample_of(position.plane, planes), vector_index(position.plane)
    for k in unrolled(VECS_PER_THREAD):
        slot = i32(max(position.lane, i32(0)) + k * i32(planes.lanes))
        exists = (position.lane >= 0) & (slot < i32(planes.slots))
        refs[k] = locate_in_plane(planes, sample, plane, slot, exists)


def publish_share(
    own: Any, combine: Combine, empty: Any, partials: Address, planes: Planes, position: Position
) -> Any:
    """`publish_total`. Groups that share a block each get their own total, with no exchange."""
    if groups_in_block(planes) > 1:
        return segment_reduce(own, combine, threads_per_group(planes))
    return publish_total(own, combine, empty, partials, position.group)


def correct_if_few(share: Moments, own: Moments, planes: Planes) -> Moments:
    """A second pass over the threads' means, if the group is a few values in one block. All call.

    It comes after the reduction, because a branch in each merge would slow large groups too.
    """
    if cuda.gridDim.x > 1:
        return share
    # All must branch alike, but where groups share a block, the last shares may be empty.
    count = acc_t(i32(planes.inner * planes.group_size)) if GROUPED else share.size
    if not needs_correcting(count):
        return share
    gap = own.size * gap_from(own, share.mean)
    if groups_in_block(planes) > 1:
        return corrected(share, segment_reduce(gap, add, threads_per_group(planes)))
    return corrected(share, block_reduce(gap, add, acc_t(0), cuda.blockDim.x))


def weigh_sums(
    own: Sums, statistics: ChannelStats, position: Position, planes: Planes, params: BackwardParams
) -> Sums:
    """What this thread adds to its group's total. All call.

    Its plane's threads in each warp also leave their terms of dweight and dbias, in an array of
    (samples, warps to a plane, channels).
    """
    in_warp = warp_reduce(own, add_sums, min(i32(planes.lanes), i32(WARP)))
    if position.lane >= 0 and position.lane % WARP == 0:
        sample, channel = divmod_u32(position.plane, planes.channels)
        part = sample * ((planes.lanes + WARP - 1) // WARP) + position.lane // WARP
        keep_terms(part * planes.channels + channel, in_warp, statistics, params)
    return weighted(own, statistics)
