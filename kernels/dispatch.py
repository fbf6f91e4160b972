"""Chooses our kernels by device: the GPU's or the CPU's."""

from collections.abc import Callable
from functools import cache

from .errors import BackendError
from .gpu.passes import GpuPasses
from .gpu.policy import AUTOMATIC
from .gpu.runtime.launcher import gpu
from .gpu.staging import GpuStaging
from .jit.fork_lock import uninterrupted
from .passes import Passes
from .pipeline.plan import PlanBuilder
from .pipeline.staging import Staging
from .tensor.array import HOST, Array
from .tensor.layout import ReductionView


def native_passes(
    plan: PlanBuilder, view: ReductionView, tensors: tuple[Array | None, ...]
) -> Passes:
    if plan.device == HOST:
        return cpu_passes()(plan, view)
    return GpuPasses(plan, view, tensors, gpu(plan.device), AUTOMATIC)


def native_staging(plan: PlanBuilder, view: ReductionView) -> Staging:
    return Staging(plan, view) if plan.device == HOST else GpuStaging(plan, view, gpu(plan.device))


def check_size(device: int, view: ReductionView, reduces: bool) -> None:
    """Raise BackendError if a tensor is too large for the kernels: planning a pass finds out."""
    if view.working.size:
        passes = native_passes(PlanBuilder(device), view, ())
        if reduces:
            passes.moments(0)
        else:
            passes.normalize(0, 0, 0)


@cache
def cpu_passes() -> Callable[[PlanBuilder, ReductionView], Passes]:
    return uninterrupted(_import_cpu_passes)


def _import_cpu_passes() -> Callable[[PlanBuilder, ReductionView], Passes]:
    try:
        import numba

        from .cpu.passes import CpuPasses
    except Exception as error:  # packages that do not match fail in many ways
        raise BackendError(
            f"Numba cannot be imported ({type(error).__name__}: {error}); install nbnorm-cuda again"
        ) from error
    if numba.config.DISABLE_JIT:
        raise BackendError("the CPU kernels must be compiled; unset NUMBA_DISABLE_JIT")
    return CpuPasses
