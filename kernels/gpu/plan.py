"""Launch policy: pure functions from a shape and a card's properties to kernels and grids."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from math import gcd
from typing import Literal, NamedTuple

from ..dtypes import Dtype
from ..errors import BackendError
from .geometry import COLUMN_THREADS, VECTOR_BYTES, Planes, Rows
from .holes import WARP
from .variants import PER_CHANNEL_BUDGET, Access, Budget, Variant, budget_of, vector_width

Family = Literal["on_chip", "planar", "interleaved"]

GRID_Y_LIMIT = 65535
INDEX_LIMIT = 2**31 - 2**24  # leaves a 32-bit loop counter room for one step past its end
LONGEST_RUN = 1024  # float32 additions in a row; more would cost the sums their accuracy
SMALL_PLANE = 64  # bytes: shorter runs waste most of each DRAM burst
SMALL_RAGGED_PLANE = 128  # bytes: the narrow stores at the ends of planes would set the pace
PLANAR_THREADS = 256


class Card(NamedTuple):
    arch: int
    multiprocessors: int
    threads_per_sm: int
    blocks_per_sm: int
    registers_per_sm: int
    cooperative: bool  # blocks may wait for one another


class Shape(NamedTuple):
    outer: int
    channels: int
    inner: int
    dtype: Dtype
    aligned: bool  # every tensor starts on a 16-byte boundary

    @property
    def size(self) -> int:
        return self.outer * self.channels * self.inner


@dataclass(frozen=True, eq=False)
class Policy:
    """Overrides, with which tests and tuning reach any path with any input. None leaves it open."""

    family: Family | None = None
    scalar: bool = False  # as if the tensors were unaligned
    threads: int | None = None  # in a block
    blocks: int | None = None  # that the card holds at once
    lanes: int | None = None  # threads side by side in an interleaved block
    budget: Budget | None = None


AUTOMATIC = Policy()


class Sweep(NamedTuple):
    """One launch over the tensor."""

    variant: Variant
    grid: tuple[int, int]
    block: tuple[int, int]
    geometry: Planes | Rows
    parts: int  # records that it leaves for each channel, if it reduces


@lru_cache(maxsize=4096)
def plan_on_chip(kernel: str, shape: Shape, card: Card, policy: Policy) -> Sweep | None:
    """The one launch that is all of "forward" or "backward", if a channel fits on the chip."""
    access = _planar_access(shape, policy)
    if _family(shape, policy) != "on_chip" or access == "scalar":
        return None
    variant = _variant(f"on_chip.{kernel}", shape, access, policy)
    threads, planes = _cut_planes(shape, variant, policy)
    resident = _resident_blocks(variant, threads, card, policy)
    if planes.pieces > resident or (planes.pieces > 1 and not card.cooperative):
        return None
    teams = _even_share(shape.channels, min(resident // planes.pieces, GRID_Y_LIMIT))
    return Sweep(variant, (planes.pieces, teams), (threads, 1), planes, planes.pieces)


@lru_cache(maxsize=4096)
def plan_pass(kernel: str, shape: Shape, card: Card, policy: Policy) -> Sweep:
    """One of the four passes, which take every shape."""
    reduces = kernel in ("moments", "gradient_sums")
    if _family(shape, policy) == "interleaved":
        return _plan_interleaved(kernel, reduces, shape, card, policy)
    return _plan_planar(kernel, reduces, shape, card, policy)


def plan_finish(parts: int, channels: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The grid and block that merge `parts` records for each channel."""
    stack = min(_ceil(parts, PER_CHANNEL_BUDGET.depth), COLUMN_THREADS)
    side_by_side = min(COLUMN_THREADS // stack, channels)
    return (_ceil(channels, side_by_side), 1), (side_by_side, stack)


def _family(shape: Shape, policy: Policy) -> Family:
    if policy.family is not None:
        return policy.family
    plane = shape.inner * shape.dtype.itemsize
    small = plane <= (SMALL_RAGGED_PLANE if plane % 8 else SMALL_PLANE) and shape.outer >= 64
    return "interleaved" if shape.inner == 1 or small else "on_chip"


def _planar_access(shape: Shape, policy: Policy) -> Access:
    width = VECTOR_BYTES // shape.dtype.itemsize
    # Vector kernels index with 32 bits, and scalar ones with 64.
    if policy.scalar or not shape.aligned or shape.size // width >= 2 * INDEX_LIMIT:
        return "scalar"
    if shape.inner % width == 0:
        return "vector"
    return "ragged" if max(shape.inner, shape.outer * shape.channels) < INDEX_LIMIT else "scalar"


def _plan_planar(kernel: str, reduces: bool, shape: Shape, card: Card, policy: Policy) -> Sweep:
    variant = _variant(f"planar.{kernel}", shape, _planar_access(shape, policy), policy)
    threads, planes = _cut_planes(shape, variant, policy)
    blocks = _resident_blocks(variant, threads, card, policy)
    parts, rows = planes.pieces, min(shape.channels, policy.blocks or GRID_Y_LIMIT)
    if reduces or policy.blocks:
        # Several waves of blocks, so that a last wave that is half empty costs little.
        wanted = _ceil(blocks if policy.blocks else 4 * blocks, shape.channels)
        parts = _even_share(planes.pieces, max(wanted, _ceil(planes.pieces, LONGEST_RUN)))
    return Sweep(variant, (parts, rows), (threads, 1), planes, parts)


def _cut_planes(shape: Shape, variant: Variant, policy: Policy) -> tuple[int, Planes]:
    """The threads in a block, and the planes cut into pieces for such blocks."""
    width, depth = variant.width, variant.budget.depth
    latest_start = width - gcd(shape.inner, width)  # of a plane, within its first vector
    slots = _ceil(latest_start + shape.inner, width)
    channel_slots = shape.outer * slots
    _within_limit(channel_slots, "vectors in a channel")
    _within_limit(shape.channels, "channels")
    pieces = _ceil(channel_slots, depth * (policy.threads or PLANAR_THREADS))
    threads = WARP * _ceil(channel_slots, depth * pieces * WARP)
    shift = 31 + (slots - 1).bit_length()
    return threads, Planes(
        channels=shape.channels,
        inner=shape.inner,
        whole_vectors=shape.size // width,
        slots=slots,
        channel_slots=channel_slots,
        pieces=pieces,
        multiplier=_ceil(1 << shift, slots),
        shift=shift,
    )


def _plan_interleaved(
    kernel: str, reduces: bool, shape: Shape, card: Card, policy: Policy
) -> Sweep:
    access: Access = "vector" if shape.aligned and not policy.scalar else "scalar"
    variant = _variant(f"interleaved.{kernel}", shape, access, policy)
    lanes_in_vector, depth = vector_width(shape.dtype, access), variant.budget.depth
    sample = shape.channels * shape.inner
    width = sample * lanes_in_vector // gcd(sample, lanes_in_vector)
    _within_limit(width, "elements in a row")
    rows, tail = divmod(shape.size, width)
    vectors = width // lanes_in_vector

    threads = policy.threads or COLUMN_THREADS
    lanes = policy.lanes or _lanes(vectors, variant, reduces)
    stack = max(min(threads // lanes, _ceil(rows, depth)), 1)
    lanes = min(max(lanes, threads // stack // lanes * lanes), vectors)
    tiles, bands = _ceil(vectors, lanes), _ceil(rows, stack * depth)
    _within_limit(bands, "bands of rows")

    splits = max(_resident_blocks(variant, lanes * stack, card, policy) // tiles, 1)
    if reduces:
        splits = max(splits, _ceil(bands, LONGEST_RUN))
    splits = _even_share(max(bands, 1), min(splits, GRID_Y_LIMIT))
    geometry = Rows(shape.channels, shape.inner, width, rows, tail, bands)
    return Sweep(
        variant, (tiles, splits), (lanes, stack), geometry, splits * width // shape.channels
    )


def _lanes(vectors: int, variant: Variant, reduces: bool) -> int:
    """A narrow block leaves few partials, but it should read whole 128-byte lines."""
    if reduces and variant.access == "vector" and vectors % 8 == 0:
        return 8
    return _even_share(vectors, WARP) if vectors < 4 * WARP else WARP


def _variant(kernel: str, shape: Shape, access: Access, policy: Policy) -> Variant:
    return Variant(
        kernel, shape.dtype.name, access, policy.budget or budget_of(kernel, shape.dtype)
    )


def _resident_blocks(variant: Variant, threads: int, card: Card, policy: Policy) -> int:
    """Never more than the card holds at once, so that a cooperative launch of them succeeds."""
    # Each of an SM's four schedulers has a quarter of the registers, and a warp lives in one.
    by_registers = 4 * (card.registers_per_sm // 4 // (WARP * variant.budget.registers))
    warps = min(by_registers, card.threads_per_sm // WARP)
    blocks = card.multiprocessors * min(warps // _ceil(threads, WARP), card.blocks_per_sm)
    return min(blocks, policy.blocks or blocks)


def _even_share(items: int, workers: int) -> int:
    """The fewest workers that get through `items` in as few rounds as `workers` would."""
    return _ceil(items, _ceil(items, workers))


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _within_limit(count: int, what: str) -> None:
    if count >= INDEX_LIMIT:
        raise BackendError(f"the cuda back end takes fewer than {INDEX_LIMIT} {what}, got {count}")
