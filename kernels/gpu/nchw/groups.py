"""How a persistent kernel's blocks share a group: the values that have one mean.

In batch norm that is a channel, which tiling.py cuts up. In group and instance norm it is some
neighbouring planes of a sample, each with its own weight. Each plane gets `lanes` neighbouring
threads, counted through the blocks, so that all of a thread's tile is still of one channel.
"""

from typing import NamedTuple

from ...formulas.group_norm import keep_terms, weighted
from ...formulas.intrinsics import GROUPED
from ...formulas.moments import add_sums
from ...formulas.structs import BackwardParams, ChannelStats, Sums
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
from ..block.reduce import warp_reduce
from .tiling import locate_in_plane, locate_tile


class Seat(NamedTuple):
    """A thread's place in a group."""

    plane: int  # counted from the start of the tensor
    lane: int  # among the plane's threads; -1 for a thread past the group's last plane


def seat_in(group: int, planes: Planes) -> Seat:
    thread = i32(cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x)
    member, lane = divmod_u32(thread, planes.lanes)
    size = i32(planes.group_size)
    plane = i32(group * size + min(member, i32(size - 1)))
    return Seat(plane, i32(lane) if member < size else i32(-1))


def locate_share(refs: Registers, planes: Planes, group: int) -> None:
    """This thread's tile of the group."""
    if not GROUPED:
        locate_tile(refs, planes, group, cuda.blockIdx.x)
        return
    plane, lane = seat_in(group, planes)
    for k in unrolled(VECS_PER_THREAD):
        slot = i32(max(lane, i32(0)) + k * i32(planes.lanes))
        exists = (lane >= 0) & (slot < i32(planes.slots))
        refs[k] = locate_in_plane(planes, vector_index(plane), slot, exists)


def first_plane(group: int, planes: Planes) -> int:
    return i32(group * planes.group_size) if GROUPED else group


def own_channel(group: int, planes: Planes) -> int:
    if GROUPED:
        return i32(divmod_u32(seat_in(group, planes).plane, planes.channels)[1])
    return group


def leads_group() -> bool:
    return cuda.blockIdx.x == 0 and cuda.threadIdx.x == 0


def leads_channel(group: int, planes: Planes) -> bool:
    """True of one thread for each channel, in the first sample."""
    if GROUPED:
        plane, lane = seat_in(group, planes)
        return (lane == 0) & (plane < i32(planes.channels))
    return leads_group()


def weigh_sums(
    own: Sums, statistics: ChannelStats, group: int, planes: Planes, params: BackwardParams
) -> Sums:
    """What this thread adds to its group's total. All call.

    Its plane's threads in each warp also leave their terms of dweight and dbias, in an array of
    (samples, warps to a plane, channels).
    """
    plane, lane = seat_in(group, planes)
    in_warp = warp_reduce(own, add_sums, min(i32(planes.lanes), i32(WARP)))
    if lane >= 0 and lane % WARP == 0:
        sample, channel = divmod_u32(plane, planes.channels)
        part = sample * ((planes.lanes + WARP - 1) // WARP) + lane // WARP
        keep_terms(part * planes.channels + channel, in_warp, statistics, params)
    return weighted(own, statistics)
