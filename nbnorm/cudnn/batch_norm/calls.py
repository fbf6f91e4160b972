"""Adapts a job that cuDNN's back end has taken to what its batch norm calls need."""

from functools import cache
from typing import Any, NamedTuple

from ...kernels.dtypes import FLOAT64
from ...kernels.errors import BackendError
from ...kernels.formulas.structs import BIAS, INVSTD, MEAN, MEAN_LOW, WEIGHT
from ...kernels.jobs import Backward, Forward
from ...kernels.tensor.array import Array, import_cupy
from ...kernels.tensor.context import ExecutionContext
from ...kernels.tensor.layout import TensorLayout, row_major
from ..buffers import ALIGNMENT, readable, usable
from .binding import GRAPH, PLAIN, Normalization
from .graph import GraphNormalization
from .instances import batches_of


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
    x, dy = call.tensor(job.x), call.tensor(job.dy)
    dx = call.output(job.dx, in_place=job.dx.address == job.dy.address).address
    dresidual = call.output(job.dresidual, in_place=False).address if job.dresidual else 0
    affine, saved = (call.weights(), call.saved(BIAS)), (call.saved(MEAN), call.saved(INVSTD))
    totals = call.gradient(job.dweight), call.gradient(job.dbias)
    terms = call.terms_of(totals[0]), call.terms_of(totals[1])
    for start, column in call.batches.offsets():
        call.cudnn.backward(
            x + start,
            dy + start,
            dx + start,
            _past(affine, column),
            _past((terms[0].address, terms[1].address), column),
            job.eps,
            _past(saved, column),
            job.reserve.get(call.reserve_name),
            y.address if y else 0,
            dresidual,
        )
    call.check()
    for wanted, total, each in zip((job.dweight, job.dbias), totals, terms, strict=True):
        if wanted is not None:
            call.sum_over_samples(each, total, 1.0)
    call.commit()


class _Call:
    """Gives cuDNN a staging copy of each array that is misaligned, mistyped or absent.

    If overflow is checked, it writes to such copies only, so that a refusal leaves all as it was.
    To cuDNN, each channel of each sample of an instance norm is a channel of its own.
    """

    def __init__(self, ctx: ExecutionContext, job: Forward | Backward, setting: Setting) -> None:
        self._job, self.ctx = job, ctx
        self.reserve: dict[str, Array] = {}
        view, self.batches = job.view, batches_of(job.view)
        self._channels = self._instances = row_major((view.channels,), view.working.dtype.acc)
        if view.samples > 1:
            self._instances = row_major((view.samples, view.channels), view.working.dtype.acc)
        self._write_backs: list[tuple[Array, Array]] = []
        by_graph, self.checked = setting.mode == GRAPH, setting.checked
        self.keeps_y = setting.fusion != PLAIN and not by_graph
        self.reserve_name = "cudnn_mask" if by_graph else "cudnn_reserve"
        self.cudnn = (
            GraphNormalization(ctx, view, setting.fusion)
            if by_graph
            else Normalization(ctx, self.batches.view, setting.mode, setting.fusion)
        )
        if self.checked and ctx.capturing():
            raise BackendError("check_overflow waits for the device, so it cannot be captured")
        self._overflow()  # an earlier, unchecked call may have left the flag set

    def tensor(self, array: Array) -> int:
        return readable(self.ctx, *self._with_its_layout(array)).address

    def output(self, array: Array, in_place: bool) -> Array:
        array, layout = self._with_its_layout(array)
        if usable(array, layout) and not (in_place or self.checked):
            return array
        self._write_backs.append((array, self.ctx.temporary(layout)))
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

    def gradient(self, array: Array | None) -> Array:
        if array is not None and self.takes(array):
            return array
        staged = self.ctx.temporary(self._channels)
        if array is not None:
            self._write_backs.append((self._flat(array), staged))
        return staged

    def terms_of(self, total: Array) -> Array:
        """Room for each sample's share of a per-channel array. One sample's is the whole."""
        return total if self._job.view.samples == 1 else self.ctx.temporary(self._instances)

    def zeroed_terms(self) -> Array:
        terms = self.ctx.temporary(self._instances)
        self.ctx.wrap(terms)[...] = 0
        return terms

    def sum_over_samples(self, terms: Array, total: Array, factor: float) -> None:
        """Not by CuPy's sum, which may allocate."""
        if terms is not total:
            view = self._job.view
            elementwise(
                "raw T terms, int64 instances, int64 channels, float64 factor",
                "T total",
                "double sum = 0;"
                "for (ptrdiff_t at = i; at < instances; at += channels) sum += terms[at];"
                "total = sum * factor",
            )(self.ctx.wrap(terms), view.instances, view.channels, factor, self.wrap(total))

    def weights(self) -> int:
        """For each instance. Another back end's forward saves only one for each channel."""
        saved = self._job.statistics.row(WEIGHT)
        repeated = self.terms_of(saved)
        if repeated is not saved:
            self.ctx.wrap(repeated)[...] = self.wrap(saved)
        return repeated.address

    def saved(self, row: int) -> int:
        return self._job.statistics.row(row).address

    def saved_view(self, row: int) -> Any:
        return self.ctx.wrap(self._job.statistics.row(row).seen_as(self._instances))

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

    def _with_its_layout(self, tensor: Array) -> tuple[Array, TensorLayout]:
        """The layout is the one that cuDNN needs it in."""
        if (planar := self.batches.planar) is None:
            return tensor, tensor.layout
        return tensor.seen_as(row_major(planar.shape, planar.dtype)), planar

    def _flat(self, per_channel: Array) -> Array:
        return per_channel.seen_as(row_major(self._channels.shape, per_channel.layout.dtype))


def _train(call: _Call, job: Forward) -> None:
    means, variances = job.running_mean, job.running_var
    running, momentum, terms, batch, wide = (0, 0), 0.0, None, None, None
    if means is not None and variances is not None:
        blends = job.momentum is not None and 0 <= job.momentum <= 1
        as_cudnn_does = blends and job.running_ddof == 1 and job.view.samples == 1
        if as_cudnn_does and call.takes(means) and call.takes(variances) and not call.checked:
            running, momentum = (means.address, variances.address), job.momentum or 0.0
        else:  # with momentum 1, cuDNN hands over the batch's own statistics
            batch = terms = call.zeroed_terms(), call.zeroed_terms()
            if job.view.samples > 1:
                batch = call.per_channel(None), call.per_channel(None)
            running, momentum = (terms[0].address, terms[1].address), 1.0
            # Allocated before anything is written, and not by CuPy, whose own intermediates would
            # go back to its pool while a captured graph still uses them.
            wide = call.wrap(call.ctx.temporary(row_major((job.view.channels,), FLOAT64)))

    _save_parameters(call, job)
    y = call.output(job.y, in_place=job.y.address == job.x.address)
    x, residual = call.tensor(job.x), call.tensor(job.residual) if job.residual else 0
    for start, column in call.batches.offsets():
        buffer = call.cudnn.train(
            x + start,
            y.address + start,
            _past((call.saved(WEIGHT), call.saved(BIAS)), column),
            momentum,
            _past(running, column),
            job.eps,
            _past((call.saved(MEAN), call.saved(INVSTD)), column),
            residual,
        )
    call.check()
    if call.batches.calls > 1 and buffer and buffer.layout.size:
        buffer = None  # it is only the last sample's, and a plain backward can do without
    kept = {call.reserve_name: buffer, "fused_y": y if call.keeps_y else None}
    call.reserve = {name: array for name, array in kept.items() if array}

    counter = None if job.counter is None else call.ctx.wrap(job.counter).reshape(())
    if terms and batch and means is not None and variances is not None:
        for each, average in zip(terms, batch, strict=True):
            call.sum_over_samples(each, average, 1 / job.view.samples)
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
    elementwise(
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
    """Fill the rows of the saved statistics that cuDNN knows nothing of, in one launch.

    An instance norm's rows have room for each sample, and get the weight and bias for each.
    """
    weight = 1.0 if job.weight is None else call.wrap(call.per_channel(job.weight))
    bias = 0.0 if job.bias is None else call.wrap(call.per_channel(job.bias))
    rows = [call.saved_view(row) for row in (WEIGHT, BIAS, MEAN_LOW)]
    elementwise("T w, T b", "T weight, T bias, T low", "weight = w; bias = b; low = 0")(
        weight, bias, *rows
    )


def _blend(
    call: _Call, job: Forward, running: Array, batch: Array, factor: float, seen: Any, wide: Any
) -> None:
    """`wide` is room for a float64 for each channel."""
    wide[...] = call.wrap(running)
    elementwise(
        "T batch, float64 factor, float64 momentum, int64 seen",
        "float64 running",
        "double share = seen < 0 ? momentum : 1.0 / (seen + 1);"
        "running = (1 - share) * running + share * factor * batch",
    )(call.wrap(batch), factor, job.momentum or 0.0, seen, wide)
    call.wrap(running)[...] = wide


def _past(addresses: tuple[int, int], nbytes: int) -> tuple[int, int]:
    """A pair that is absent stays so."""
    return (addresses[0] + nbytes, addresses[1] + nbytes) if all(addresses) else addresses


@cache
def elementwise(inputs: str, outputs: str, operation: str) -> Any:
    return import_cupy().ElementwiseKernel(inputs, outputs, operation, "nbnorm_cudnn")
