"""Launch policy: pure functions from a shape and a card's properties to kernels and grids."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from math import gcd
from typing import Literal, NamedTuple

from ..dtypes import Dtype
from ..errors import BackendError
from ..target import Fused
from .geometry import (
    COLUMN_THREADS,
    SLAB_CHANNELS,
    SLAB_THREADS,
    VECTOR_BYTES,
    Planes,
    Rows,
    Slabs,
)
from .holes import WARP
from .variants import PER_CHANNEL_BUDGET, Access, Budget, Variant, sweep_variant

Family = Literal["on_chip", "slabs", "planar", "interleaved"]

GRID_Y_LIMIT = 65535
INDEX_LIMIT = 2**31 - 2**24  # leaves a 32-bit loop counter room for one step past its end
LONGEST_RUN = 1024  # float32 additions in a row; more would cost the sums their accuracy
FINISH_THREADS = 64
LINE = 8  # vectors in a 128-byte cache line
SMALL_PLANE = 64  # bytes: shorter runs waste most of each DRAM burst
SMALL_RAGGED_PLANE = 512  # bytes: the narrow stores at the ends of planes would set the pace
PLANAR_THREADS, TEAM_THREADS = 128, 256  # the fastest of 128 to 512 on an H100


class Card(NamedTuple):
    arch: int
    multiprocessors: int
    threads_per_sm: int
    blocks_per_sm: int
    registers_per_sm: int
    shared_per_block: int
    l2_bytes: int
    cooperative: bool  # blocks may wait for one another


class Shape(NamedTuple):
    outer: int
    channels: int
    inner: int
    dtype: Dtype
    aligned: bool  # every tensor starts on a 16-byte boundary
    fused: Fused = "plain"

    @property
    def size(self) -> int:
        return self.outer * self.channels * self.inner

    @property
    def width(self) -> int:
        """Elements in a 16-byte vector."""
        return VECTOR_BYTES // self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Policy:
    """Overrides, with which tests and tuning reach any path with any input. None leaves it open.

    What a one-launch family cannot take goes to the passes that see the tensor as it does.
    """

    family: Family | None = None
    scalar: bool = False  # as if the tensors were unaligned
    threads: int | None = None  # in a block
    blocks: int | None = None  # that the card holds at once
    lanes: int | None = None  # vectors across a slab
    teams: int | None = None  # slabs in progress at once
    held: int | None = None  # the most steps of a slab that wait in shared memory
    budget: Budget | None = None


AUTOMATIC = Policy()


class Sweep(NamedTuple):
    """One launch over the tensor."""

    variant: Variant
    grid: tuple[int, int]
    block: tuple[int, int]
    geometry: Planes | Rows | Slabs
    records: int  # that a reducing pass leaves, or that the mailbox of a one-launch kernel holds
    shared_bytes: int = 0


@lru_cache(maxsize=4096)
def plan_one_launch(kernel: str, shape: Shape, card: Card, policy: Policy) -> Sweep | None:
    """The launch that is all of "forward" or "backward" in training, if there is one."""
    planner = {"on_chip": _plan_on_chip, "slabs": _plan_slabs}.get(_family(shape, policy))
    sweep = planner(kernel, shape, card, policy) if planner else None
    return sweep if sweep and (card.cooperative or not sweep.records) else None


@lru_cache(maxsize=4096)
def plan_pass(kernel: str, shape: Shape, card: Card, policy: Policy) -> Sweep:
    """One of the four passes, which take every shape."""
    reduces = kernel in ("moments", "gradient_sums")
    # With nothing to reduce, walking down columns is 5% faster on an H100, given enough rows.
    tall = policy.family is None and shape.outer >= 32 and shape.size // shape.outer < 2**27
    if _family(shape, policy) in ("slabs", "interleaved") or (tall and not reduces):
        return _plan_interleaved(kernel, reduces, shape, card, policy)
    return _plan_planar(kernel, reduces, shape, card, policy)


def plan_finish(parts: int, channels: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The grid and block that merge `parts` records for each channel."""
    stack = min(_ceil(parts, PER_CHANNEL_BUDGET.depth), COLUMN_THREADS)
    # A small block fits beside those of the pass before it, and is ready when they end.
    side_by_side = min(max(FINISH_THREADS // stack, 1), channels)
    return (_ceil(channels, side_by_side), 1), (side_by_side, stack)


def _family(shape: Shape, policy: Policy) -> Family:
    if policy.family is not None:
        return policy.family
    plane = shape.inner * shape.dtype.itemsize
    small = plane <= (SMALL_RAGGED_PLANE if plane % VECTOR_BYTES else SMALL_PLANE)
    return "slabs" if shape.inner == 1 or (small and shape.outer >= 16) else "on_chip"


def _takes_vectors(shape: Shape, policy: Policy) -> bool:
    # Vector kernels index with 32 bits, and scalar ones with 64.
    return shape.aligned and not policy.scalar and shape.size // shape.width < 2 * INDEX_LIMIT


# Channels-first


def _planar_access(shape: Shape, policy: Policy) -> Access:
    if not _takes_vectors(shape, policy):
        return "scalar"
    if shape.inner % shape.width == 0:
        return "vector"
    return "ragged" if max(shape.inner, shape.outer * shape.channels) < INDEX_LIMIT else "scalar"


def _plan_on_chip(kernel: str, shape: Shape, card: Card, policy: Policy) -> Sweep | None:
    access = _planar_access(shape, policy)
    if access == "scalar":
        return None
    variant = _variant(f"on_chip.{kernel}", shape, access, policy)
    threads, planes = _cut_planes(shape, variant, policy.threads or TEAM_THREADS)
    resident, members = _resident_blocks(variant, threads, card, policy), planes.pieces
    if members > resident:
        return None
    teams = _even_share(shape.channels, min(resident // members, GRID_Y_LIMIT))
    records = members * shape.channels if members > 1 else 0
    return Sweep(variant, (members, teams), (threads, 1), planes, records)


def _plan_planar(kernel: str, reduces: bool, shape: Shape, card: Card, policy: Policy) -> Sweep:
    variant = _variant(f"planar.{kernel}", shape, _planar_access(shape, policy), policy)
    threads, planes = _cut_planes(shape, variant, policy.threads or PLANAR_THREADS)
    blocks = _resident_blocks(variant, threads, card, policy)
    parts, rows = planes.pieces, min(shape.channels, policy.blocks or GRID_Y_LIMIT)
    if reduces or policy.blocks:
        # Several waves of blocks, so that a last wave that is half empty costs little.
        wanted = _ceil(blocks if policy.blocks else 4 * blocks, shape.channels)
        parts = _even_share(planes.pieces, max(wanted, _ceil(planes.pieces, LONGEST_RUN)))
    return Sweep(variant, (parts, rows), (threads, 1), planes, parts * shape.channels)


def _cut_planes(shape: Shape, variant: Variant, most_threads: int) -> tuple[int, Planes]:
    """The threads in a block, and the planes cut into pieces for such blocks."""
    width, depth = variant.width, variant.budget.depth
    latest_start = width - gcd(shape.inner, width)  # of a plane, within its first vector
    slots = _ceil(latest_start + shape.inner, width)
    channel_slots = shape.outer * slots
    _within_limit(channel_slots, "vectors in a channel")
    _within_limit(shape.channels, "channels")
    pieces = _ceil(channel_slots, depth * most_threads)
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


# Channels-last, and small planes


def _matrix(shape: Shape, width: int) -> tuple[int, int]:
    """The rows, and the vectors of `width` lanes in each."""
    sample = shape.channels * shape.inner
    vectors = sample // gcd(sample, width)
    _within_limit(vectors * width, "elements in a row")
    return _ceil(shape.size, vectors * width), vectors


def _rows(shape: Shape, variant: Variant, steps: int) -> Rows:
    bands = _ceil(steps, variant.budget.depth)
    _within_limit(bands, "bands of rows")
    _, vectors = _matrix(shape, variant.width)
    return Rows(
        shape.channels, shape.inner, vectors, *divmod(shape.size, variant.width), steps, bands
    )


def _plan_interleaved(
    kernel: str, reduces: bool, shape: Shape, card: Card, policy: Policy
) -> Sweep:
    access: Access = "ragged" if shape.size % shape.width else "vector"
    access = access if _takes_vectors(shape, policy) else "scalar"
    variant = _variant(f"interleaved.{kernel}", shape, access, policy)
    (rows, vectors), depth = _matrix(shape, variant.width), variant.budget.depth

    # A narrow block leaves few partials, but it should read whole cache lines.
    narrow = reduces and access != "scalar" and vectors % LINE == 0
    lanes = policy.lanes or (
        LINE if narrow else _even_share(vectors, WARP) if vectors < 4 * WARP else WARP
    )
    threads = policy.threads or COLUMN_THREADS
    stack = max(min(threads // lanes, _ceil(rows, depth)), 1)
    lanes = min(max(lanes, threads // stack // lanes * lanes), vectors)
    slabs, bands = _ceil(vectors, lanes), _ceil(rows, stack * depth)

    splits = max(_resident_blocks(variant, lanes * stack, card, policy) // slabs, 1)
    if reduces:
        splits = max(splits, _ceil(bands, LONGEST_RUN))
    splits = min(splits, bands, GRID_Y_LIMIT)
    geometry = _rows(shape, variant, _ceil(rows, stack * splits))
    return Sweep(
        variant, (slabs, splits), (lanes, stack), geometry, splits * vectors * variant.width
    )


def _plan_slabs(kernel: str, shape: Shape, card: Card, policy: Policy) -> Sweep | None:
    if not _takes_vectors(shape, policy) or shape.size % shape.width:
        return None
    variant = _variant(f"slabs.{kernel}", shape, "vector", policy)
    rows, vectors = _matrix(shape, shape.width)
    repeats = vectors * shape.width // shape.channels
    # The narrowest slab of whole channels: all of a row, if that is several samples.
    least = vectors if repeats > shape.inner else shape.inner // gcd(shape.inner, shape.width)
    widest = min(COLUMN_THREADS, SLAB_CHANNELS * repeats // shape.width, vectors) // least * least
    if not widest:
        return None
    blocks = min(card.multiprocessors, policy.blocks or card.multiprocessors)
    lanes = policy.lanes or (
        vectors if vectors % LINE and vectors <= 4 * LINE else max(LINE, _ceil(vectors, blocks))
    )
    lanes = min(_ceil(lanes, least) * least, widest)
    slabs, channels = _ceil(vectors, lanes), lanes * shape.width // repeats

    tensors, depth = (1 if kernel == "forward" else 2), variant.budget.depth
    record = (4 if kernel == "forward" else 2) * shape.dtype.real.itemsize
    table = SLAB_CHANNELS * 4 * shape.dtype.real.itemsize
    room = card.shared_per_block - COLUMN_THREADS * shape.width * record - table
    on_chip = blocks * (room + depth * tensors * SLAB_THREADS * VECTOR_BYTES)
    fitting = (on_chip + card.l2_bytes * 2 // 5) // (rows * lanes * VECTOR_BYTES * tensors)
    teams = _even_share(slabs, min(max(policy.teams or fitting, 1), blocks))

    tallest = 2 * max((policy.threads or SLAB_THREADS) // 2 // lanes, 1)
    members = min(blocks // teams, _ceil(rows, tallest * 2))
    stack = max(min(tallest, _ceil(rows, members)), _ceil(channels, lanes))
    steps, step_bytes = _ceil(rows, members * stack), lanes * stack * VECTOR_BYTES * tensors
    if steps > LONGEST_RUN * depth:
        return None
    held = max(
        min(steps - depth, room // step_bytes, steps if policy.held is None else policy.held), 0
    )
    geometry = Slabs(_rows(shape, variant, steps), slabs, channels, repeats, held)
    records = slabs * members * channels if members > 1 else 0
    return Sweep(variant, (teams, members), (lanes, stack), geometry, records, held * step_bytes)


def _variant(kernel: str, shape: Shape, access: Access, policy: Policy) -> Variant:
    variant = sweep_variant(kernel, shape.dtype, access, shape.fused)
    return variant._replace(budget=policy.budget or variant.budget)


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
