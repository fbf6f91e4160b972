"""On the GPU a slice of channels needs no copy, and another layout only a fast one."""

from ..pipeline.plan import PlanBuilder
from ..pipeline.staging import Staging
from ..tensor.array import Array
from ..tensor.layout import ReductionView, TensorLayout, gap_in
from . import transpose
from .block.geometry import VECTOR_BYTES
from .policy import INDEX_LIMIT, ceil_div
from .runtime.launch import Launch
from .runtime.launcher import GpuLauncher


class GpuStaging(Staging):
    def __init__(self, plan: PlanBuilder, view: ReductionView, launcher: GpuLauncher) -> None:
        super().__init__(plan, view)
        self._launcher = launcher

    def tensor(self, array: Array, *, read: bool = True, write: bool = False) -> Array:
        layout = array.layout if is_usable_slice(array, self._view) else self._view.working
        return self.in_layout(array, layout, read, write)

    def _copy(self, target: Array, source: Array) -> None:
        squares = squares_of(source, target.layout) if target.aligned_to(VECTOR_BYTES) else None
        if squares is None:
            super()._copy(target, source)
            return
        variant = transpose.copy.variant(source.layout.dtype, "vector", "plain")
        grid = ceil_div(squares.threads, transpose.THREADS), 1
        arguments = source.address, target.address, squares
        self._plan.launch(self._launcher, Launch(variant, grid, (transpose.THREADS, 1), arguments))


def is_usable_slice(array: Array, view: ReductionView) -> bool:
    """Its rows must be whole vectors. For others a copy is faster than the scalar kernels."""
    gap, row = gap_in(array.layout, view), view.channels * view.inner * array.layout.dtype.itemsize
    if not gap or gap % VECTOR_BYTES or row % VECTOR_BYTES or not array.aligned_to(VECTOR_BYTES):
        return False
    return array.layout.span[1] // VECTOR_BYTES < 2 * INDEX_LIMIT


def squares_of(source: Array, target: TensorLayout) -> transpose.Squares | None:
    """If our own kernel can make this copy."""
    aligned = source.aligned_to(VECTOR_BYTES)
    return transpose.plan_squares(source.layout, target) if aligned else None
