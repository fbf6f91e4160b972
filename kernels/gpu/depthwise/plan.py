"""The variants and grids of the depthwise kernels: pure functions of a shape and a device."""

from itertools import product
from typing import NamedTuple

from ...convolution import DTYPES, Convolution
from ...dtypes import FLOAT16, FLOAT32, Dtype
from ..block.geometry import Stencil
from ..block.intrinsics import ANY_ACTIVATION
from ..kernel import GpuKernel, Variant
from ..policy import DeviceProps, Policy, ceil_div, resident_blocks, within_limit
from . import filters
from .activation import KINDS
from .backward import differentiate, gradient_sums
from .forward import convolve
from .geometry import Images, Walk

THREADS = 128
STRIP_OVERHEAD = 2  # what a strip's halo and addresses cost, in columns
FEWEST_STEPS = 4  # in a band, which also loads WINDOW - 1 rows of its neighbours'
MOST_STEPS = 64  # longer bands were up to 18% slower, and their float32 sums would be less exact
MOST_WORK = 1.5  # see `is_worth_fusing`
SECTOR = 8  # float32 values that memory delivers together
SAVE_FILTERS = filters.save.per_channel_variant(FLOAT32)
ADD_UP_FILTERS = filters.add_up.per_channel_variant(FLOAT32)


class Budget(NamedTuple):
    """For each thread."""

    columns: int  # of y
    registers: int


# By kernel, filter size and stride, narrowest first. Wide strips beat many threads.
BUDGETS = {
    (convolve, 3, 1): [Budget(4, 96), Budget(7, 128)],
    (convolve, 3, 2): [Budget(4, 168)],
    (convolve, 5, 1): [Budget(4, 168), Budget(7, 255)],
    (convolve, 5, 2): [Budget(4, 255)],
    (gradient_sums, 3, 1): [Budget(4, 128), Budget(7, 168)],
    (gradient_sums, 3, 2): [Budget(4, 168)],
    (gradient_sums, 5, 1): [Budget(4, 255)],
    (gradient_sums, 5, 2): [Budget(4, 255)],
    (differentiate, 3, 1): [Budget(4, 168), Budget(7, 255)],
    (differentiate, 3, 2): [Budget(2, 168)],
    (differentiate, 5, 1): [Budget(4, 255)],
    (differentiate, 5, 2): [Budget(2, 255)],
}
# For a thread that owns one channel. The second is by filter size.
SCALAR_X_COLUMNS, SCALAR_REGISTERS = 4, {3: 128, 5: 168}


class WalkPlan(NamedTuple):
    variant: Variant
    blocks: int
    threads: int
    walk: Walk


def candidates(
    kernel: GpuKernel, size: int, stride: int, dtype: Dtype, pairs: bool, kind: int
) -> list[Variant]:
    """Networks train on pairs of 16-bit channels, so only those have a choice of strips, and a
    variant for each activation.
    """
    budgets, pairs = BUDGETS[kernel, size, stride], pairs and dtype.itemsize == 2
    if not pairs:
        budgets = [Budget(SCALAR_X_COLUMNS // stride, SCALAR_REGISTERS[size])]
    return [
        Variant(
            kernel,
            dtype.name,
            access="vector" if pairs else "scalar",
            vectors=budget.columns,
            registers=budget.registers,
            fused="activation",
            activation=kind if pairs else ANY_ACTIVATION,
            stencil=Stencil(size, stride, budget.columns),
        )
        for budget in budgets
    ]


def variants(dtype: Dtype) -> list[Variant]:
    """Those that tensors of this type can need, some more than once."""
    if dtype.name not in DTYPES:
        return []
    found = [SAVE_FILTERS, ADD_UP_FILTERS]
    for key, pairs, kind in product(BUDGETS, (True, False), KINDS):
        found += candidates(*key, dtype, pairs, kind)
    return found


def plan_walk(
    kernel: GpuKernel,
    convolution: Convolution,
    kind: int,
    aligned: bool,
    props: DeviceProps,
    policy: Policy,
) -> WalkPlan:
    samples, channels = convolution.samples, convolution.channels
    pairs = aligned and channels % 2 == 0 and not policy.scalar
    variant = min(
        candidates(kernel, convolution.size, convolution.stride, convolution.y.dtype, pairs, kind),
        key=lambda each: _cost_of_a_row(convolution.y_width, each.vectors),
    )
    assert variant.stencil is not None
    x, y = _images(convolution, variant.stencil)
    within_limit((samples + 1) * x.padded_height, "rows in a batch of padded images")

    threads, lanes = policy.threads or THREADS, channels // variant.width
    strips = ceil_div(y.width, variant.stencil.columns)
    steps = samples * y.padded_height - variant.stencil.after
    resident = resident_blocks(variant, threads, props, policy) * threads
    band_steps = _steps_in_a_band(steps, max(resident // (strips * lanes), 1))
    parts = ceil_div(steps, band_steps) * strips
    within_limit(parts * lanes, "threads")
    walk = Walk(x, y, channels, lanes, strips, parts, steps, band_steps)
    return WalkPlan(variant, ceil_div(parts * lanes, threads), threads, walk)


def is_worth_fusing(
    size: int, stride: int, dtype: Dtype, channels: int, height: int, width: int
) -> bool:
    """Beside a norm and then cuDNN's convolution.

    Only 5x5 at stride 1 is so bound by arithmetic that the work on padding can outweigh the bytes
    that are saved, and only in float16 is cuDNN fast enough for that to matter. On a 7x7 plane it
    does 1.47 times the useful work, and gains 6%.
    """
    if (size, stride) != (5, 1) or dtype is not FLOAT16:
        return True
    columns = BUDGETS[differentiate, size, stride][0].columns
    work = (height + size // 2) * ceil_div(width, columns) * columns
    return channels % 2 == 0 and work <= MOST_WORK * height * width


def plan_add_up(parts: int, sums: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The grid and block that add up `parts` terms for each of the filters' sums."""
    height = min(ceil_div(parts, ADD_UP_FILTERS.vectors), filters.MOST_THREADS // SECTOR)
    width = SECTOR * max(THREADS // (SECTOR * height), 1)
    return (ceil_div(sums, width), 1), (width, height)


def _cost_of_a_row(width: int, columns: int) -> int:
    return ceil_div(width, columns) * (columns + STRIP_OVERHEAD)


def _steps_in_a_band(steps: int, resident_bands: int) -> int:
    """The bands fill the card a whole number of times, and few, since each leaves partial sums."""
    waves = ceil_div(steps, resident_bands * MOST_STEPS)
    return max(ceil_div(steps, resident_bands * waves), FEWEST_STEPS)


def _images(convolution: Convolution, stencil: Stencil) -> tuple[Images, Images]:
    """x and y."""
    pixel_bytes = convolution.channels * convolution.y.dtype.itemsize
    steps, width, y_width = (
        convolution.y_height + stencil.after,
        convolution.width,
        convolution.y_width,
    )
    x = Images(convolution.height, width, steps * stencil.stride, pixel_bytes, width * pixel_bytes)
    return x, Images(convolution.y_height, y_width, steps, pixel_bytes, y_width * pixel_bytes)
