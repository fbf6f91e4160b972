"""Host code: the grid, block and tiling of the NHWC kernels. A block is `across` by `down`."""

from math import gcd, isqrt

from ...formulas.structs import Coefficients, Moments
from ..block.geometry import (
    COLUMN_THREADS,
    PERSISTENT_THREADS,
    TILE_CHANNELS,
    VECTOR_BYTES,
    ChannelTiles,
    Rows,
)
from ..block.intrinsics import WARP
from ..kernel import Access, GpuKernel, Variant
from ..policy import (
    GRID_Y_LIMIT,
    INDEX_LIMIT,
    LONGEST_RUN,
    DeviceProps,
    KernelPlan,
    Policy,
    ProblemShape,
    ceil_div,
    even_share,
    resident_blocks,
    takes_vectors,
    within_limit,
)

LINE = 8  # vectors in a 128-byte cache line


def _takes_vector_rows(shape: ProblemShape, policy: Policy) -> bool:
    """A row of whole vectors can be several samples long, and so too long where one is not."""
    _, vectors = _matrix(shape, shape.width)
    return takes_vectors(shape, policy) and vectors * shape.width < INDEX_LIMIT


def _matrix(shape: ProblemShape, width: int) -> tuple[int, int]:
    """The rows, and the vectors of `width` elements in each."""
    within_limit(shape.channels, "channels")
    within_limit(shape.channels * shape.inner, "elements in a sample of small planes")
    sample = shape.channels * shape.inner
    vectors = sample // gcd(sample, width)
    return ceil_div(shape.size, vectors * width), vectors


def _rows(shape: ProblemShape, variant: Variant, iterations: int) -> Rows:
    row_tiles = ceil_div(iterations, variant.vectors)
    within_limit(row_tiles, "row tiles")
    _, vectors = _matrix(shape, variant.width)
    whole_vectors, tail = divmod(shape.size, variant.width)
    return Rows(shape.channels, shape.inner, vectors, whole_vectors, tail, iterations, row_tiles)


def plan_nhwc_pass(
    kernel: GpuKernel, shape: ProblemShape, props: DeviceProps, policy: Policy
) -> KernelPlan:
    reduces = kernel.reduces is not None
    access: Access = "ragged" if shape.size % shape.width else "vector"
    rows, vectors = _matrix(shape, shape.width)
    # A row of several samples leaves partials for each, which a few long rows do not repay.
    folded = vectors * shape.width > shape.channels * shape.inner
    wasteful = reduces and folded and rows < 16 and vectors > COLUMN_THREADS
    access = access if _takes_vector_rows(shape, policy) and not wasteful else "scalar"
    variant = kernel.variant(shape.dtype, access, shape.fused)
    (rows, vectors), per_thread = _matrix(shape, variant.width), variant.vectors

    # A narrow block leaves few partials, but it should read whole cache lines.
    narrow = reduces and access != "scalar" and vectors % LINE == 0
    across = policy.tile_vectors or (
        LINE if narrow else even_share(vectors, WARP) if vectors < 4 * WARP else WARP
    )
    threads = policy.threads or COLUMN_THREADS
    down = max(min(threads // across, ceil_div(rows, per_thread)), 1)
    across = min(max(across, threads // down // across * across), vectors)
    tiles, row_tiles = ceil_div(vectors, across), ceil_div(rows, down * per_thread)

    splits = row_tiles  # with nothing to reduce, a row tile a block is 2% faster on an H100
    if reduces or policy.blocks:
        splits = resident_blocks(variant, across * down, props, policy) // tiles
        splits = max(splits, ceil_div(row_tiles, LONGEST_RUN))
    splits = min(splits, row_tiles, GRID_Y_LIMIT)
    geometry = _rows(shape, variant, ceil_div(rows, down * splits))
    return KernelPlan(
        variant, (tiles, splits), (across, down), geometry, splits * vectors * variant.width
    )


def plan_nhwc_persistent(
    kernel: GpuKernel, shape: ProblemShape, props: DeviceProps, policy: Policy
) -> KernelPlan | None:
    if not _takes_vector_rows(shape, policy) or shape.size % shape.width:
        return None
    rows, vectors = _matrix(shape, shape.width)
    repeats = vectors * shape.width // shape.channels
    blocks = min(props.multiprocessors, policy.blocks or props.multiprocessors)
    across = _tile_width(shape, vectors, repeats, blocks, props, policy)
    if not across:
        return None
    tiles, channels = ceil_div(vectors, across), across * shape.width // repeats

    variant = kernel.variant(shape.dtype, "vector", shape.fused)
    # The bytes to keep for each vector: x's, and in the backward dy's too.
    cell, per_thread = VECTOR_BYTES * (1 if kernel.reduces is Moments else 2), variant.vectors
    room = _room_for_rows(kernel, shape, props)
    # As many tiles at once as the chip holds, counting the share of the L2 cache that was best on
    # an H100. Each further round would cost a reduction, and each further tile a second read.
    capacity = blocks * (room + per_thread * PERSISTENT_THREADS * cell) + props.l2_bytes * 2 // 5
    groups = even_share(
        tiles, min(policy.groups or max(capacity // (rows * across * cell), 1), blocks)
    )

    tallest = 2 * max((policy.threads or PERSISTENT_THREADS) // 2 // across, 1)
    # Each block reads its share of the tile and a record from every other: balance the two.
    record = len(kernel.reduces._fields) * shape.dtype.acc.itemsize
    balanced = isqrt(4 * rows * across * cell // (channels * record)) + 1
    blocks_in_group = min(blocks // groups, ceil_div(rows, 2 * tallest), balanced)
    down = max(min(tallest, ceil_div(rows, blocks_in_group)), ceil_div(channels, across))
    iterations, iteration_bytes = ceil_div(rows, blocks_in_group * down), across * down * cell
    if iterations > LONGEST_RUN * per_thread:
        return None
    cached = min(max(iterations - per_thread, 0), room // iteration_bytes)
    cached = cached if policy.cached is None else min(cached, policy.cached)
    geometry = ChannelTiles(_rows(shape, variant, iterations), tiles, channels, repeats, cached)
    records = tiles * blocks_in_group * channels if blocks_in_group > 1 else 0
    grid, block = (groups, blocks_in_group), (across, down)
    return KernelPlan(variant, grid, block, geometry, records, cached * iteration_bytes)


def _tile_width(
    shape: ProblemShape, vectors: int, repeats: int, blocks: int, props: DeviceProps, policy: Policy
) -> int:
    """The vectors across a tile of whole channels, or 0 if a block is too narrow for any."""
    # A row of several samples has every channel in each of them.
    least = vectors if repeats > shape.inner else shape.inner // gcd(shape.inner, shape.width)
    widest = min(COLUMN_THREADS, TILE_CHANNELS * repeats // shape.width, vectors) // least * least
    # Narrow tiles fit on the chip. But half a cache line across was 45% slower on an H100.
    # Where lines straddle tiles, those must be read together, which is sure only if all fit.
    large = shape.size * shape.dtype.itemsize > props.l2_bytes // 2
    whole_row = vectors % LINE and vectors <= (4 * LINE if large else 3 * LINE // 2)
    wanted = vectors if whole_row else max(LINE, ceil_div(vectors, blocks))
    return min(ceil_div(policy.tile_vectors or wanted, least) * least, widest)


def _room_for_rows(kernel: GpuKernel, shape: ProblemShape, props: DeviceProps) -> int:
    """The bytes of shared memory that the kernel's reduction and its coefficients leave."""
    smem = COLUMN_THREADS * shape.width * len(kernel.reduces._fields)
    table = TILE_CHANNELS * len(Coefficients._fields)
    return props.shared_per_block - (smem + table) * shape.dtype.acc.itemsize
