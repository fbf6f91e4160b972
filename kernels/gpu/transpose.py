"""Copies a tensor between NCHW and NHWC. Each sample is a matrix, and the copy transposes it."""

from math import prod
from typing import NamedTuple

from ..formulas.intrinsics import acc_t
from ..formulas.structs import Address
from ..tensor.layout import TensorLayout
from .block.geometry import VECTOR_BYTES
from .block.intrinsics import (
    VEC_BYTES,
    VEC_SIZE,
    WARP,
    cuda,
    divmod_u32,
    element,
    ld_cs,
    no_vector,
    pack,
    registers,
    st_cs,
    unrolled,
)
from .block.pdl import pdl_wait_then_release
from .kernel import kernel
from .policy import INDEX_LIMIT, ceil_div

# A warp takes ACROSS by DOWN squares, so it reads runs of 128 bytes and writes runs of 64.
ACROSS, DOWN = 8, 4
THREADS = 4 * WARP


class Strides(NamedTuple):
    """In bytes."""

    sample: int
    row: int


class Squares(NamedTuple):
    """The source's matrices, in squares of VEC_SIZE by VEC_SIZE elements."""

    samples: int
    across: int
    down: int
    warps_across: int
    warps_down: int
    source: Strides
    target: Strides

    @property
    def threads(self) -> int:
        return self.samples * self.warps_across * self.warps_down * WARP


@kernel(access=("vector",), fuses=False)
def copy(source: Address, target: Address, squares: Squares) -> None:
    """A thread owns one square, which it turns over in its registers.

    Reads `source`. Writes `target`.
    """
    warp, lane = divmod_u32(cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x, WARP)
    band, warp_across = divmod_u32(warp, squares.warps_across)
    sample, warp_down = divmod_u32(band, squares.warps_down)
    across, down = warp_across * ACROSS + lane % ACROSS, warp_down * DOWN + lane // ACROSS
    rows, column = registers(VEC_SIZE, no_vector()), registers(VEC_SIZE, acc_t(0))
    pdl_wait_then_release()
    if sample >= squares.samples or across >= squares.across or down >= squares.down:
        return
    for i in unrolled(VEC_SIZE):
        rows[i] = ld_cs(locate(source, squares.source, sample, down * VEC_SIZE + i, across))
    for j in unrolled(VEC_SIZE):
        for i in unrolled(VEC_SIZE):
            column[i] = element(rows[i], j)
        st_cs(locate(target, squares.target, sample, across * VEC_SIZE + j, down), pack(column))


def locate(tensor: Address, strides: Strides, sample: int, row: int, vector: int) -> Address:
    return tensor + sample * strides.sample + row * strides.row + vector * VEC_BYTES


def plan_squares(source: TensorLayout, target: TensorLayout) -> Squares | None:
    """None unless the copy transposes matrices whose rows are whole, aligned vectors."""
    order, itemsize = source.order, source.dtype.itemsize
    outer = order[:1] if order[:1] == target.order[:1] else ()  # the samples' axis, if any
    within = order[len(outer) :]
    cut = within.index(target.order[len(outer)]) if within else 0
    rows, columns = within[:cut], within[cut:]
    if not cut or target.order != (*outer, *columns, *rows):
        return None
    strides = _strides(source, outer, rows, columns), _strides(target, outer, columns, rows)
    down, across = (prod(source.shape[a] for a in axes) * itemsize for axes in (rows, columns))
    if not (strides[0] and strides[1]) or down % VECTOR_BYTES or across % VECTOR_BYTES:
        return None
    down, across = down // VECTOR_BYTES, across // VECTOR_BYTES
    samples = source.shape[outer[0]] if outer else 1
    warps = ceil_div(across, ACROSS), ceil_div(down, DOWN)
    squares = Squares(samples, across, down, *warps, strides[0], strides[1])
    return squares if squares.threads < INDEX_LIMIT else None


def _strides(
    layout: TensorLayout, outer: tuple[int, ...], rows: tuple[int, ...], columns: tuple[int, ...]
) -> Strides | None:
    """None unless each row is contiguous and aligned, and the rows are evenly spaced."""
    strides = Strides(layout.strides[outer[0]] if outer else 0, layout.strides[rows[-1]])
    for axes, step in (columns, layout.dtype.itemsize), (rows, strides.row):
        for place, axis in enumerate(axes):
            if layout.strides[axis] != step * prod(layout.shape[a] for a in axes[place + 1 :]):
                return None
    return None if any(stride % VECTOR_BYTES for stride in strides) else strides
