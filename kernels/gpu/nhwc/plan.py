"""Launch plans for the kernels that see the tensor as a matrix."""

from __future__ import annotations

from math import gcd, isqrt

from ...formulas.structs import Coefficients, Moments
from ..block.geometry import COLUMN_THREADS, SLAB_CHANNELS, SLAB_THREADS, VECTOR_BYTES, Rows, Slabs
from ..block.intrinsics import WARP
from ..kernel import Access, GpuKernel, Variant
from ..policy import (
    GRID_Y_LIMIT,
    INDEX_LIMIT,
    LONGEST_RUN,
    Card,
    Policy,
    Shape,
    Sweep,
    ceil_div,
    even_share,
    resident_blocks,
    takes_vectors,
    within_limit,
)

LINE = 8  # vectors in a 128-byte cache line


def _takes_vector_rows(shape: Shape, policy: Policy) -> bool:
    """A row of whole vectors can be several samples long, and so too long where one is not."""
    _, vectors = _matrix(shape, shape.width)
    return takes_vectors(shape, policy) and vectors * shape.width < INDEX_LIMIT


def _matrix(shape: Shape, width: int) -> tuple[int, int]:
    """The rows, and the vectors of `width` lanes in each."""
    within_limit(shape.channels, "channels")
    within_limit(shape.channels * shape.inner, "elements in a sample of small planes")
    sample = shape.channels * shape.inner
    vectors = sample // gcd(sample, width)
    return ceil_div(shape.size, vectors * width), vectors


def _rows(shape: Shape, variant: Variant, steps: int) -> Rows:
    bands = ceil_div(steps, variant.vectors)
    within_limit(bands, "bands of rows")
    _, vectors = _matrix(shape, variant.width)
    return Rows(
        shape.channels, shape.inner, vectors, *divmod(shape.size, variant.width), steps, bands
    )


def plan_interleaved(kernel: GpuKernel, shape: Shape, card: Card, policy: Policy) -> Sweep:
    reduces = kernel.reduces is not None
    access: Access = "ragged" if shape.size % shape.width else "vector"
    rows, vectors = _matrix(shape, shape.width)
    # A row of several samples leaves partials for each, which a few long rows do not repay.
    folded = vectors * shape.width > shape.channels * shape.inner
    wasteful = reduces and folded and rows < 16 and vectors > COLUMN_THREADS
    access = access if _takes_vector_rows(shape, policy) and not wasteful else "scalar"
    variant = kernel.variant(shape.dtype, access, shape.fused)
    (rows, vectors), depth = _matrix(shape, variant.width), variant.vectors

    # A narrow block leaves few partials, but it should read whole cache lines.
    narrow = reduces and access != "scalar" and vectors % LINE == 0
    lanes = policy.lanes or (
        LINE if narrow else even_share(vectors, WARP) if vectors < 4 * WARP else WARP
    )
    threads = policy.threads or COLUMN_THREADS
    stack = max(min(threads // lanes, ceil_div(rows, depth)), 1)
    lanes = min(max(lanes, threads // stack // lanes * lanes), vectors)
    slabs, bands = ceil_div(vectors, lanes), ceil_div(rows, stack * depth)

    splits = bands  # with nothing to reduce, a band for each block is 2% faster on an H100
    if reduces or policy.blocks:
        splits = resident_blocks(variant, lanes * stack, card, policy) // slabs
        splits = max(splits, ceil_div(bands, LONGEST_RUN))
    splits = min(splits, bands, GRID_Y_LIMIT)
    geometry = _rows(shape, variant, ceil_div(rows, stack * splits))
    return Sweep(
        variant, (slabs, splits), (lanes, stack), geometry, splits * vectors * variant.width
    )


def plan_slabs(kernel: GpuKernel, shape: Shape, card: Card, policy: Policy) -> Sweep | None:
    if not _takes_vector_rows(shape, policy) or shape.size % shape.width:
        return None
    rows, vectors = _matrix(shape, shape.width)
    repeats = vectors * shape.width // shape.channels
    blocks = min(card.multiprocessors, policy.blocks or card.multiprocessors)
    lanes = _slab_lanes(shape, vectors, repeats, blocks, card, policy)
    if not lanes:
        return None
    slabs, channels = ceil_div(vectors, lanes), lanes * shape.width // repeats

    variant = kernel.variant(shape.dtype, "vector", shape.fused)
    cell, depth = VECTOR_BYTES * (1 if kernel.reduces is Moments else 2), variant.vectors
    room = _room_for_rows(kernel, shape, card)
    # As many slabs at once as the chip holds, counting the share of the L2 cache that was best on
    # an H100. Each further round would cost a reduction, and each further slab a second read.
    capacity = blocks * (room + depth * SLAB_THREADS * cell) + card.l2_bytes * 2 // 5
    teams = even_share(
        slabs, min(policy.teams or max(capacity // (rows * lanes * cell), 1), blocks)
    )

    tallest = 2 * max((policy.threads or SLAB_THREADS) // 2 // lanes, 1)
    # Each member reads its share of the slab and a record from every other: balance the two.
    record = len(kernel.reduces._fields) * shape.dtype.real.itemsize
    balanced = isqrt(4 * rows * lanes * cell // (channels * record)) + 1
    members = min(blocks // teams, ceil_div(rows, 2 * tallest), balanced)
    stack = max(min(tallest, ceil_div(rows, members)), ceil_div(channels, lanes))
    steps, step_bytes = ceil_div(rows, members * stack), lanes * stack * cell
    if steps > LONGEST_RUN * depth:
        return None
    held = min(max(steps - depth, 0), room // step_bytes)
    held = held if policy.held is None else min(held, policy.held)
    geometry = Slabs(_rows(shape, variant, steps), slabs, channels, repeats, held)
    records = slabs * members * channels if members > 1 else 0
    return Sweep(variant, (teams, members), (lanes, stack), geometry, records, held * step_bytes)


def _slab_lanes(
    shape: Shape, vectors: int, repeats: int, blocks: int, card: Card, policy: Policy
) -> int:
    """The vectors across a slab of whole channels, or 0 if a block is too narrow for any."""
    # A row of several samples has every channel in each of them.
    least = vectors if repeats > shape.inner else shape.inner // gcd(shape.inner, shape.width)
    widest = min(COLUMN_THREADS, SLAB_CHANNELS * repeats // shape.width, vectors) // least * least
    # Narrow slabs fit on the chip. But half a cache line across was 45% slower on an H100.
    # Where lines straddle slabs, those must be read together, which is sure only if all fit.
    large = shape.size * shape.dtype.itemsize > card.l2_bytes // 2
    whole_row = vectors % LINE and vectors <= (4 * LINE if large else 3 * LINE // 2)
    wanted = vectors if whole_row else max(LINE, ceil_div(vectors, blocks))
    return min(ceil_div(policy.lanes or wanted, least) * least, widest)


def _room_for_rows(kernel: GpuKernel, shape: Shape, card: Card) -> int:
    """The bytes of shared memory that the kernel's board and table of coefficients leave."""
    board = COLUMN_THREADS * shape.width * len(kernel.reduces._fields)
    table = SLAB_CHANNELS * len(Coefficients._fields)
    return card.shared_per_block - (board + table) * shape.dtype.real.itemsize
