"""How a persistent kernel's blocks share a group: the values that have one mean.

In batch norm that is a channel, which tiling.py cuts up. In group and instance norm it is some
neighbouring planes of a sample, each with its own weight. Each plane gets `lanes` neighbouring
threads, counted through the blocks, so that all of a thread's tile is still of one channel.
Groups that need half a warp or less are stacked: a block of one warp takes several at once.
"""

from typing import Any, NamedTuple

from ...formulas.group_norm import keep_terms, weighted
from ...formulas.intrinsics import GROUPED
from ...formulas.moments import add_sums
from ...formulas.structs import Address, BackwardParams, ChannelStats, Sums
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
from ..block.reduce import Combine, team_reduce, warp_reduce
from .tiling import locate_in_plane, locate_tile


class Seat(NamedTuple):
    """What a thread works on. Groups and planes are numbered through the samples."""

    group: int
    channel: int
    plane: int  # in batch norm, the channel's first
    lane: int  # among the plane's threads; -1 for a thread that is left over
    leads_group: bool


def seat_at(first_group: int, planes: Planes) -> Seat:
    """While its block works on `first_group`, and any that are stacked on it."""
    thread = i32(cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x)
    if not GROUPED:
        return Seat(first_group, first_group, first_group, thread, thread == 0)
    group, size = first_group, i32(planes.group_size)
    if planes.stack > 1:
        above, thread = divmod_u32(thread, team_size(planes))
        group = i32(first_group + above)
    member, lane = divmod_u32(thread, planes.lanes)
    works = (member < size) & (group < i32(planes.groups))
    group = min(group, i32(planes.groups - 1))
    plane = i32(group * size + min(member, i32(size - 1)))
    _, channel = divmod_u32(plane, planes.channels)
    return Seat(group, channel, plane, lane if works else i32(-1), works & (thread == 0))


def team_size(planes: Planes) -> int:
    """The threads for each of a stack of groups."""
    return divmod_u32(WARP, planes.stack)[0]


def stack_size(planes: Planes) -> int:
    return i32(planes.stack) if GROUPED else i32(1)


def leads_channel(seat: Seat) -> bool:
    """True of one thread for each channel, in the first sample."""
    return (seat.lane == 0) & (seat.plane == seat.channel)


def first_plane(group: int, planes: Planes) -> int:
    return i32(group * planes.group_size) if GROUPED else group


def locate_share(refs: Registers, planes: Planes, seat: Seat) -> None:
    """This thread's tile of its group."""
    if not GROUPED:
        locate_tile(refs, planes, seat.channel, cuda.blockIdx.x)
        return
    for k in unrolled(VECS_PER_THREAD):
        slot = i32(max(seat.lane, i32(0)) + k * i32(planes.lanes))
        exists = (seat.lane >= 0) & (slot < i32(planes.slots))
        refs[k] = locate_in_plane(planes, vector_index(seat.plane), slot, exists)


def publish_share(
    own: Any, combine: Combine, empty: Any, partials: Address, planes: Planes, seat: Seat
) -> Any:
    """`publish_total`. Each of a stack of groups gets its own, and needs no other block's."""
    if stack_size(planes) > 1:
        return team_reduce(own, combine, team_size(planes))
    return publish_total(own, combine, empty, partials, seat.group)


def weigh_sums(
    own: Sums, statistics: ChannelStats, seat: Seat, planes: Planes, params: BackwardParams
) -> Sums:
    """What this thread adds to its group's total. All call.

    Its plane's threads in each warp also leave their terms of dweight and dbias, in an array of
    (samples, warps to a plane, channels).
    """
    in_warp = warp_reduce(own, add_sums, min(i32(planes.lanes), i32(WARP)))
    if seat.lane >= 0 and seat.lane % WARP == 0:
        sample, channel = divmod_u32(seat.plane, planes.channels)
        part = sample * ((planes.lanes + WARP - 1) // WARP) + seat.lane // WARP
        keep_terms(part * planes.channels + channel, in_warp, statistics, params)
    return weighted(own, statistics)
