"""cuDNN's batch norm calls, on addresses.

The caller sees to what cuDNN does not check: that per-channel arrays are of the arithmetic's type,
and that every address is 16-byte aligned. A misaligned one can kill the CUDA context.
"""

from ctypes import addressof, byref, c_double, c_float, c_int, c_size_t
from functools import cached_property, lru_cache
from math import isqrt

from ...kernels.dtypes import BYTE, FLOAT32, FLOAT64
from ...kernels.errors import BackendError
from ...kernels.tensor.array import Array
from ...kernels.tensor.context import ExecutionContext
from ...kernels.tensor.layout import ReductionView, row_major
from ..descriptors import NCHW, NHWC, relu_descriptor, tensor_descriptor
from ..library import MOST_ELEMENTS, load

PER_ACTIVATION, SPATIAL, PERSISTENT = 0, 1, 2
PLAIN, RELU, ADD_RELU = 0, 1, 2  # what persistent mode fuses
GRAPH = SILU = -1  # a mode and a fusion that these calls lack, and `graph` has
MODES = {
    "per-activation": PER_ACTIVATION,
    "spatial": SPATIAL,
    "persistent": PERSISTENT,
    "graph": GRAPH,
}
WAIT_FOR_THE_DEVICE = 2
TALLEST_BATCH = {  # by mode and direction, where cuDNN refuses without saying why
    ("per-activation", "training"): 131070,
    ("per-activation", "inference"): 262136,
    ("spatial", "inference"): 65535,
}

# y = alpha * result + beta * y, with factors that lie on the host.
_FACTORS = {FLOAT32: (c_float(1), c_float(0)), FLOAT64: (c_double(1), c_double(0))}


def admit(view: ReductionView, mode: int, training: bool) -> None:
    """Raise BackendError past a limit of size. It needs neither the library nor a device."""
    _check_size(view)
    if mode != GRAPH and view.working.size and view.outer > min(TALLEST_BATCH.values()):
        (batch, *_), _ = four_axes(view, mode)
        _check_batch(batch, mode, training)


class Normalization:
    """One problem in one mode, ready to be called on the call's stream.

    Repeated calls share a workspace and a reserve, so only the first allocates.
    """

    def __init__(
        self, ctx: ExecutionContext, view: ReductionView, mode: int, fused: int = PLAIN
    ) -> None:
        _check_size(view)
        dtype = view.working.dtype
        shape, order = four_axes(view, mode)
        self._ctx, self._mode, self._batch = ctx, mode, shape[0]
        self._library = load()
        self._handle = self._library.handle(ctx)
        self._descriptors = (
            tensor_descriptor(shape, dtype, order),
            tensor_descriptor((1, view.channels, 1, 1), dtype.acc, NCHW),
        )
        self._tensor, self._per_channel = (descriptor.pointer for descriptor in self._descriptors)
        self._overwrite = tuple(map(addressof, _FACTORS[dtype.acc]))
        self._fusable = (self._handle, mode, fused)
        self._relu = None if fused == PLAIN else relu_descriptor().pointer
        self._residual = self._tensor if fused == ADD_RELU else None
        self._output = self._tensor if self._relu else None  # y, which a fused backward reads

    def infer(
        self, x: int, y: int, affine: tuple[int, int], running: tuple[int, int], eps: float
    ) -> None:
        self._launch(
            "cudnnBatchNormalizationForwardInference",
            *(self._handle, min(self._mode, SPATIAL), *self._overwrite),
            *(self._tensor, x, self._tensor, y),
            *(self._per_channel, *affine, *running, eps),
        )

    def train(
        self,
        x: int,
        y: int,
        affine: tuple[int, int],
        momentum: float,
        running: tuple[int, int],
        eps: float,
        saved: tuple[int, int],
        residual: int = 0,
    ) -> Array | None:
        """Persistent mode takes the Ex call, and returns the reserve that `backward` must get."""
        tensor, relu = self._tensor, self._relu
        statistics = (self._per_channel, *affine, momentum, *running, eps, *saved)
        if self._mode != PERSISTENT:
            self._launch(
                "cudnnBatchNormalizationForwardTraining",
                *(self._handle, self._mode, *self._overwrite, tensor, x, tensor, y, *statistics),
            )
            return None
        workspace, reserve = self._forward_buffers
        self._launch(
            "cudnnBatchNormalizationForwardTrainingEx",
            *(*self._fusable, *self._overwrite, tensor, x, self._residual, residual, tensor, y),
            *(*statistics, relu),
            *(workspace.address, workspace.layout.size, reserve.address, reserve.layout.size),
        )
        return reserve

    def backward(
        self,
        x: int,
        dy: int,
        dx: int,
        affine: tuple[int, int],
        gradients: tuple[int, int],
        eps: float,
        saved: tuple[int, int],
        reserve: Array | None,
        y: int = 0,
        dresidual: int = 0,
    ) -> None:
        """A fused backward needs the reserve and y."""
        tensor, overwrite = self._tensor, 2 * self._overwrite
        if self._mode != PERSISTENT or reserve is None:
            # In persistent mode this call sums in fixed point, and loses small gradients.
            mode = min(self._mode, SPATIAL)
            self._launch(
                "cudnnBatchNormalizationBackward",
                *(self._handle, mode, *overwrite, tensor, x, tensor, dy, tensor, dx),
                *(self._per_channel, affine[0], *gradients, eps, *saved),
            )
            return
        output, workspace = self._output, self._backward_workspace
        self._launch(
            "cudnnBatchNormalizationBackwardEx",
            *(*self._fusable, *overwrite, tensor, x, output, y),
            *(tensor, dy, self._residual, dresidual, tensor, dx),
            *(self._per_channel, *affine, *gradients, eps, *saved, self._relu),
            *(workspace.address, workspace.layout.size, reserve.address, reserve.layout.size),
        )

    def runtime_error(self) -> str | None:
        """Wait for the device; name and clear what persistent kernels have flagged."""
        status = c_int()
        arguments = self._handle, byref(status), WAIT_FOR_THE_DEVICE, None
        self._library.call("cudnnQueryRuntimeError", *arguments)
        return self._library.status_name(status.value) if status.value else None

    @cached_property
    def _forward_buffers(self) -> tuple[Array, Array]:
        tensor, relu = self._tensor, self._relu
        workspace = self._buffer(
            "cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize",
            *(tensor, self._residual, tensor, self._per_channel, relu),
        )
        reserve = self._buffer("cudnnGetBatchNormalizationTrainingExReserveSpaceSize", relu, tensor)
        return workspace, reserve

    @cached_property
    def _backward_workspace(self) -> Array:
        tensor = self._tensor
        return self._buffer(
            "cudnnGetBatchNormalizationBackwardExWorkspaceSize",
            *(tensor, self._output, tensor, self._residual, tensor, self._per_channel, self._relu),
        )

    def _buffer(self, query: str, *descriptors: int | None) -> Array:
        nbytes = self._library.fetch(query, c_size_t, *self._fusable, *descriptors)
        return self._ctx.temporary(row_major((nbytes,), BYTE))

    def _launch(self, name: str, *arguments: object) -> None:
        _check_batch(self._batch, self._mode, training=not name.endswith("Inference"))
        self._library.call(name, *arguments)


def _check_size(view: ReductionView) -> None:
    if (size := view.working.size) > MOST_ELEMENTS:
        raise BackendError(f"cuDNN takes at most {MOST_ELEMENTS} elements, got {size}")


def _check_batch(batch: int, mode: int, training: bool) -> None:
    kind = "per-activation" if mode == PER_ACTIVATION else "spatial"
    direction = "training" if training else "inference"
    if batch > (limit := TALLEST_BATCH.get((kind, direction), batch)):
        raise BackendError(
            f"cuDNN's {kind} {direction} takes a batch of at most {limit}, got {batch}; use 'cuda'"
        )


@lru_cache(maxsize=512)
def four_axes(view: ReductionView, mode: int) -> tuple[tuple[int, int, int, int], int]:
    """The problem as (N, C, H, W), and its memory order."""
    if view.inner > 1:
        return (view.outer, view.channels, *two_factors(view.inner)), NCHW
    if mode == PER_ACTIVATION:
        return (view.outer, view.channels, 1, 1), NCHW
    layout = view.working
    batch = layout.shape[layout.order[0]] if layout.order else 1
    batch = batch if view.outer % batch == 0 else 1
    return (batch, view.channels, *two_factors(view.outer // batch)), NHWC


def two_factors(area: int) -> tuple[int, int]:
    """As near to a square as can be: the shape that cuDNN is tuned for."""
    height = next(side for side in range(isqrt(area), 0, -1) if area % side == 0)
    return height, area // height
