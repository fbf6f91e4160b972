"""Instance norm as batch norms: one whose channels are all the instances, or one for each sample.

An instance is one channel of one sample.
"""

from functools import lru_cache
from typing import NamedTuple

from ...kernels.tensor.layout import (
    ReductionView,
    TensorLayout,
    dense_layout,
    reduction_view,
    row_major,
)
from ..buffers import ALIGNMENT
from .binding import two_factors

SMALLEST_SAMPLE = 2**16  # elements that get a call of their own, so that calls stay few


class Batches(NamedTuple):
    """The batch norms that make up a job. They are alike, and lie one after another."""

    view: ReductionView  # of each
    calls: int = 1
    planar: TensorLayout | None = None  # (samples, outer, channels, inner), if it needs a copy

    def offsets(self) -> list[tuple[int, int]]:
        """For each call, the bytes into a tensor, and into an array with a value an instance."""
        layout = self.view.working
        row = self.view.channels * layout.dtype.acc.itemsize
        return [(call * layout.span[1], call * row) for call in range(self.calls)]


def batches_of(view: ReductionView) -> Batches:
    """`view` is a batch norm's, or has one channel in a group."""
    return Batches(view) if view.groups is None else _of_instances(view)


@lru_cache(maxsize=512)
def _of_instances(view: ReductionView) -> Batches:
    dtype, interleaved = view.working.dtype, view.outer > 1 and view.channels > 1
    aligned = view.channels * dtype.itemsize % ALIGNMENT == 0
    large = view.outer * view.channels >= SMALLEST_SAMPLE
    if interleaved and view.inner == 1 and (view.samples == 1 or (aligned and large)):
        sample = row_major((*two_factors(view.outer), view.channels), dtype)
        return Batches(reduction_view(sample, (2,)), view.samples)
    whole = reduction_view(row_major((1, view.instances, view.count), dtype), (1,))
    shape = view.samples, view.outer, view.channels, view.inner
    return Batches(whole, 1, dense_layout(shape, (0, 2, 1, 3), dtype) if interleaved else None)
