"""Adapts a job that cuDNN's back end has taken to what its batch norm calls need."""

from functools import cache
from typing import Any, NamedTuple

from ...kernels.dtypes import FLOAT64
from ...kernels.errors import BackendError
from ...kernels.formulas.structs import BIAS, INVSTD, MEAN, MEAN_LOW, WEIGHT
from ...kernels.jobs import Backward, Forward
from ...kernels.tensor.array import Array, import_cupy
from ...kernels.tensor.context import ExecutionContext
from ...kernels.tensor.layout import row_major
from ..buffers import ALIGNMENT, readable
from .binding import GRAPH, PLAIN, Normalization
from .graph import GraphNormalization


class Setting(NamedTuple):
    """`mode` and `fusion` are the binding's codes."""

    mode: int
    fusion: int
    checked: bool  # for overflow


def forward(ctx: ExecutionContext, job: Forward, setting: Setting) -> dict[str, Array]:
    """Returns the reserve."""
    call = _Call(ctx, job, setting)
    (_train if job.training else _infer)(call, job)
    call.commit()
    return call.reserve


def backward(ctx: ExecutionContext, job: Backward, setting: Setting) -> None:
    call, y = _Call(ctx, job, setting), job.reserve.get("fused_y")
    if call.keeps_y and y is None:
        raise BackendError("cuDNN's fused backward needs cuDNN's own forward")
    call.cudnn.backward(
        call.tensor(job.x),
        call.tensor(job.dy),
        call.output(job.dx, in_place=job.dx.address == job.dy.address).address,
        (call.saved(WEIGHT), call.saved(BIAS)),
        (call.gradient(job.dweight), call.gradient(job.dbias)),
        job.eps,
        (call.saved(MEAN), call.saved(INVSTD)),
        job.reserve.get(call.reserve_name),
        y.address if y else 0,
        call.output(job.dresidual, in_place=False).address if job.dresidual else 0,
    )
    call.check()
    call.commit()


class _Call:
    """Gives cuDNN a staging copy of each array that is misaligned, mistyped or absent.

    If overflow is checked, it writes to such copies only, so that a refusal leaves all as it was.
    """

    def __init__(self, ctx: ExecutionContext, job: Forward | Backward, setting: Setting) -> None:
        self._job, self.ctx = job, ctx
        self.reserve: dict[str, Array] = {}
        self._channels = row_major((job.view.channels,), job.view.working.dtype.acc)
        self._write_backs: list[tuple[Array, Array]] = []
        by_graph, self.checked = setting.mode == GRAPH, setting.checked
        self.keeps_y = setting.fusion != PLAIN and not by_graph
        self.reserve_name = "cudnn_mask" if by_graph else "cudnn_reserve"
        self.cudnn = (
            GraphNormalization(ctx, job.view, setting.fusion)
            if by_graph
            else Normalization(ctx, job.view, setting.mode, setting.fusion)
        )
        if self.checked and ctx.capturing():
            raise BackendError("check_overflow waits for the device, so it cannot be captured")
        self._overflow()  # an earlier, unchecked call may have left the flag set

    def tensor(self, array: Array) -> int:
        return readable(self.ctx, array, array.layout).address

    def output(self, array: Array, in_place: bool) -> Array:
        if array.address % ALIGNMENT == 0 and not (in_place or self.checked):
            return array
        self._write_backs.append((array, self.ctx.temporary(array.layout)))
        return self._write_backs[-1][1]

    def takes(self, array: Array) -> bool:
        return array.address % ALIGNMENT == 0 and array.layout.dtype is self._channels.dtype

    def per_channel(self, array: Array | None) -> Array:
        """Zeros, if absent."""
        if array is not None and self.takes(array):
            return array
        staged = self.ctx.temporary(self._channels)
        self.wrap(staged)[...] = 0 if array is None else self.wrap(array)
        return staged

    def gradient(self, array: Array | None) -> int:
        if array is not None and self.takes(array):
            return array.address
        staged = self.ctx.temporary(self._channels)
        if array is not None:
            self._write_backs.append((self._flat(array), staged))
        return staged.address

    def saved(self, row: int) -> int:
        return self._job.statistics.row(row).address

    def saved_view(self, row: int) -> Any:
        return self.wrap(self._job.statistics.row(row))

    def wrap(self, per_channel: Array) -> Any:
        return self.ctx.wrap(self._flat(per_channel))

    def check(self) -> None:
        if flag := self._overflow():
            raise BackendError(f"persistent mode overflowed ({flag}); use mode='spatial' or 'cuda'")

    def commit(self) -> None:
        for target, staged in self._write_backs:
            self.ctx.copy(target, staged)

    def _overflow(self) -> str | None:
        if self.checked and isinstance(self.cudnn, Normalization):
            return self.cudnn.runtime_error()
        return None

    def _flat(self, per_channel: Array) -> Array:
        return per_channel.seen_as(row_major(self._channels.shape, per_channel.layout.dtype))


def _train(call: _Call, job: Forward) -> None:
    means, variances = job.running_mean, job.running_var
    running, momentum, batch, wide = (0, 0), 0.0, None, None
    if means is not None and variances is not None:
        as_cudnn_does = (
            job.running_ddof == 1 and job.momentum is not None and 0 <= job.momentum <= 1
        )
        if as_cudnn_does and call.takes(means) and call.takes(variances) and not call.checked:
            running, momentum = (means.address, variances.address), job.momentum or 0.0
        else:  # with momentum 1, cuDNN hands over the batch's own statistics
            batch = call.per_channel(None), call.per_channel(None)
            running, momentum = (batch[0].address, batch[1].address), 1.0
            # Allocated before anything is written, and not by CuPy, whose own intermediates would
            # go back to its pool while a captured graph still uses them.
            wide = call.wrap(call.ctx.temporary(row_major((job.view.channels,), FLOAT64)))

    _save_parameters(call, job)
    y = call.output(job.y, in_place=job.y.address == job.x.address)
    buffer = call.cudnn.train(
        call.tensor(job.x),
        y.address,
        (call.saved(WEIGHT), call.saved(BIAS)),
        momentum,
        running,
        job.eps,
        (call.saved(MEAN), call.saved(INVSTD)),
        call.tensor(job.residual) if job.residual else 0,
    )
    call.check()
    kept = {call.reserve_name: buffer, "fused_y": y if call.keeps_y else None}
    call.reserve = {name: array for name, array in kept.items() if array}

    counter = None if job.counter is None else call.ctx.wrap(job.counter).reshape(())
    if batch is not None and means is not None and variances is not None:
        seen = counter if job.momentum is None else -1
        count = job.view.count
        for tracked, values, factor in zip(
            (means, variances), batch, (1.0, (count - 1) / (count - job.running_ddof)), strict=True
        ):
            _blend(call, job, tracked, values, factor, seen, wide)
    if counter is not None:
        counter += 1


def _infer(call: _Call, job: Forward) -> None:
    assert isinstance(call.cudnn, Normalization)  # graph mode has refused inference
    means, variances = call.per_channel(job.running_mean), call.per_channel(job.running_var)
    _save_parameters(call, job)
    saved = call.saved_view(MEAN), call.saved_view(INVSTD)
    _kernel(
        "T m, T variance, T eps", "T mean, T invstd", "mean = m; invstd = rsqrt(variance + eps)"
    )(call.wrap(means), call.wrap(variances), job.eps, *saved)
    call.cudnn.infer(
        call.tensor(job.x),
        call.output(job.y, in_place=job.y.address == job.x.address).address,
        (call.saved(WEIGHT), call.saved(BIAS)),
        (means.address, variances.address),
        job.eps,
    )


def _save_parameters(call: _Call, job: Forward) -> None:
    """Fill the rows of the saved statistics that cuDNN knows nothing of, in one launch."""
    weight = 1.0 if job.weight is None else call.wrap(call.per_channel(job.weight))
    bias = 0.0 if job.bias is None else call.wrap(call.per_channel(job.bias))
    rows = [call.saved_view(row) for row in (WEIGHT, BIAS, MEAN_LOW)]
    _kernel("T w, T b", "T weight, T bias, T low", "weight = w; bias = b; low = 0")(
        weight, bias, *rows
    )


def _blend(
    call: _Call, job: Forward, running: Array, batch: Array, factor: float, seen: Any, wide: Any
) -> None:
    """`wide` is room for a float64 for each channel."""
    wide[...] = call.wrap(running)
    _kernel(
        "T batch, float64 factor, float64 momentum, int64 seen",
        "float64 running",
        "double share = seen < 0 ? momentum : 1.0 / (seen + 1);"
        "running = (1 - share) * running + share * factor * batch",
    )(call.wrap(batch), factor, job.momentum or 0.0, seen, wide)
    call.wrap(running)[...] = wide


@cache
def _kernel(inputs: str, outputs: str, operation: str) -> Any:
    return import_cupy().ElementwiseKernel(inputs, outputs, operation, "nbnorm_cudnn")
