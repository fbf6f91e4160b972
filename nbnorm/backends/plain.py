"""The plain `@cuda.jit` kernels, launched one after another."""

from functools import cache
from typing import Any

from ..kernels.dispatch import cpu_passes
from ..kernels.gpu.codegen.cubins import load_compiler, simulating
from ..kernels.jit.fork_lock import uninterrupted
from ..kernels.tensor.context import ExecutionContext
from ..protocol import require_gpu
from .darknet import DarknetBackend

ELEMENTWISE = "normalize", "scale_bias", "add_bias", "normalize_delta"
# The best on an H100: more threads would spend their time on setting up.
SAMPLES_EACH, REDUCING_THREADS = 13, 2**17
FEWEST_BLOCKS = 128  # Numba warns of a smaller grid, and a block with no work ends at once


class PlainBackend(DarknetBackend):
    """Under NUMBA_ENABLE_CUDASIM=1 it takes host arrays instead."""

    name = "plain"

    def __init__(self) -> None:
        pass

    @property
    def on_host(self) -> bool:  # type: ignore[override]
        return simulating()

    def require(self) -> None:
        if self.on_host:
            cpu_passes()
        else:
            require_gpu()
            load_compiler()

    def admit(self, *_: Any) -> None:
        """The kernels take any size."""
        self.require()

    def run(self, ctx: ExecutionContext, name: str, *arrays: Any, **options: Any) -> None:
        cuda, kernels = _load()
        kernel = getattr(kernels, f"{name}_kernel")
        arrays, scalars = by_position(*arrays, **options)
        if self.on_host:  # more threads would only be slower
            kernel[1, 1](*arrays, *scalars)
            return
        # They are already in order on this stream, so Numba need not wait for it.
        arrays = tuple(cuda.as_cuda_array(array, sync=False) for array in arrays)
        grid = launch_shape(name, max((array.shape for array in arrays), key=len))
        kernel[*grid, cuda.external_stream(ctx.stream.ptr)](*arrays, *scalars)


def by_position(
    *arrays: Any, out: Any = None, **scalars: Any
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """A tuned function's arguments as its plain kernel takes them: arrays, then scalars."""
    return arrays if out is None else (*arrays, out), tuple(scalars.values())


def launch_shape(name: str, shape: tuple[int, ...]) -> tuple[int, int]:
    """Blocks and threads that suit a tensor of shape (batch, filters, spatial)."""
    batch, filters, spatial = shape
    if name in ELEMENTWISE:
        return max(-(-batch // SAMPLES_EACH) * -(-filters * spatial // 256), FEWEST_BLOCKS), 256
    warps = min(max(REDUCING_THREADS // filters // 32, 4), 32)
    return max(filters, FEWEST_BLOCKS), 32 * warps


@cache
def _load() -> tuple[Any, Any]:
    return uninterrupted(_import)


def _import() -> tuple[Any, Any]:
    from numba import cuda

    from ..kernels import plain

    return cuda, plain
