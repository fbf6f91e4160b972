"""cuDNN as a back end: adapts a job to what its batch norm calls take."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from ..kernels import checks
from ..kernels.activations import IDENTITY, KINKED
from ..kernels.arrays import Array, import_cupy
from ..kernels.dtypes import FLOAT64
from ..kernels.errors import BackendError
from ..kernels.forms import Layout, contiguous_form
from ..kernels.problem import Backward, Forward, Outline
from ..kernels.records import BIAS, INVSTD, MEAN, MEAN_LOW, WEIGHT
from .protocol import Backend

if TYPE_CHECKING:
    from ..cudnn.normalization import Normalization

Mode = Literal["auto", "spatial", "persistent", "per-activation"]
MODES = get_args(Mode)
ALIGNMENT = 16


class CudnnBackend(Backend):
    """Stands for "cudnn" in `backend=`, with options.

    Args:
        mode: one of cuDNN's, or "auto": per-activation where only the outermost axis is reduced,
            persistent for other channels-last data, and spatial for the rest.
        check_overflow: persistent mode can overflow on large finite input. If this is set, each
            call waits for the device, and raises BackendError if that happened.
    """

    name = "cudnn"
    peer = True

    def __init__(self, mode: Mode = "auto", check_overflow: bool = False) -> None:
        checks.one_of(mode, "mode", MODES)
        self.mode, self.check_overflow = mode, checks.flag(check_overflow, "check_overflow")

    def __repr__(self) -> str:
        return f"nbnorm.cudnn.Backend(mode={self.mode!r}, check_overflow={self.check_overflow})"

    def require(self) -> None:
        from ..cudnn.library import INSTALL, load

        try:
            super().require()
        except BackendError as error:
            raise BackendError(
                f"it needs all that the cuda back end does, and cuDNN 9: {INSTALL}"
            ) from error
        load()

    def versions(self) -> dict[str, str]:
        from ..cudnn.library import load

        version = load().version
        return {"cuDNN": f"{version // 10000}.{version % 10000 // 100}.{version % 100}"}

    def admit(self, outline: Outline) -> None:
        from ..cudnn import library, normalization

        layout, size = outline.layout, outline.layout.working.size
        if size > library.MOST_ELEMENTS:
            raise BackendError(f"cuDNN takes at most {library.MOST_ELEMENTS} elements, got {size}")
        if size == 0 or layout.outer <= min(normalization.TALLEST_BATCH.values()):
            return
        mode = _mode(self, layout, outline.fused)
        (batch, *_), _ = normalization._four_axes(layout, _mode_code(mode))
        mode = "spatial" if mode == "persistent" else mode
        direction = "training" if outline.training else "inference"
        if batch > (limit := normalization.TALLEST_BATCH.get((mode, direction), batch)):
            raise BackendError(
                f"cuDNN's {mode} {direction} takes a batch of at most {limit}, got {batch}; "
                "use 'cuda'"
            )

    def forward(self, job: Forward) -> None:
        with job.place.computing():
            call = _Call(self, job)
            (_train if job.training else _infer)(call, job)
            call.commit()

    def backward(self, job: Backward) -> None:
        if not job.training:
            raise BackendError(
                "cuDNN has no backward for inference; pass backend='cuda' or ('cudnn', 'cuda')"
            )
        reserve = job.reserve if isinstance(job.reserve, _Reserve) else _Reserve(None, None)
        with job.place.computing():
            call = _Call(self, job)
            if call.fused and reserve.y is None:
                raise BackendError("cuDNN's fused backward needs cuDNN's own forward")
            call.cudnn.backward(
                call.tensor(job.x),
                call.tensor(job.dy),
                call.output(job.dx, in_place=job.dx.address == job.dy.address).address,
                (call.saved(WEIGHT), call.saved(BIAS)),
                (call.gradient(job.dweight), call.gradient(job.dbias)),
                job.eps,
                (call.saved(MEAN), call.saved(INVSTD)),
                reserve.buffer,
                reserve.y.address if reserve.y else 0,
                call.output(job.dresidual, in_place=False).address if job.dresidual else 0,
            )
            call.check()
            call.commit()


class _Reserve(NamedTuple):
    buffer: Array | None
    y: Array | None  # after a fused forward


class _Call:
    """Gives cuDNN a stand-in for each array that is misaligned, mistyped or absent.

    If overflow is checked, it writes to stand-ins only, so that a refusal leaves all as it was.
    """

    def __init__(self, backend: CudnnBackend, job: Forward | Backward) -> None:
        from ..cudnn import normalization

        if job.training and job.ddof:
            raise BackendError(f"cuDNN normalizes with ddof=0 only, got {job.ddof}; use 'cuda'")
        self._job, self._place = job, job.place
        self._channels = contiguous_form((job.layout.channels,), job.layout.working.dtype.real)
        self._write_backs: list[tuple[Array, Array]] = []
        residual = job.residual if isinstance(job, Forward) else job.dresidual
        self.fused = residual is not None or job.activation.kind != IDENTITY
        mode = _mode(backend, job.layout, self.fused)
        if mode == "per-activation" and job.layout.inner > 1:
            raise BackendError("per-activation mode needs the channel axes innermost in memory")
        fusion = normalization.PLAIN
        if self.fused:
            _check_fusable(job, mode)
            fusion = normalization.RELU if residual is None else normalization.ADD_RELU
        self.cudnn: Normalization = normalization.Normalization(
            job.place, job.layout, _mode_code(mode), fusion
        )
        self.checked = backend.check_overflow and mode == "persistent" and job.training
        if self.checked:
            if job.place.capturing():
                raise BackendError("check_overflow waits for the device, so it cannot be captured")
            self.cudnn.runtime_error()  # an earlier, unchecked call may have left the flag set

    def tensor(self, array: Array) -> int:
        if array.address % ALIGNMENT == 0:
            return array.address
        stand_in = self._place.temporary(array.form)
        self._place.copy(stand_in, array)
        return stand_in.address

    def output(self, array: Array, in_place: bool) -> Array:
        if array.address % ALIGNMENT == 0 and not (in_place or self.checked):
            return array
        self._write_backs.append((array, self._place.temporary(array.form)))
        return self._write_backs[-1][1]

    def takes(self, array: Array) -> bool:
        return array.address % ALIGNMENT == 0 and array.form.dtype is self._channels.dtype

    def per_channel(self, array: Array | None) -> Array:
        """Zeros, if absent."""
        if array is not None and self.takes(array):
            return array
        stand_in = self._place.temporary(self._channels)
        self.view(stand_in)[...] = 0 if array is None else self.view(array)
        return stand_in

    def gradient(self, array: Array | None) -> int:
        if array is not None and self.takes(array):
            return array.address
        stand_in = self._place.temporary(self._channels)
        if array is not None:
            self._write_backs.append((self._flat(array), stand_in))
        return stand_in.address

    def saved(self, row: int) -> int:
        return self._job.statistics.row(row).address

    def saved_view(self, row: int) -> Any:
        return self.view(self._job.statistics.row(row))

    def view(self, per_channel: Array) -> Any:
        return self._place.view(self._flat(per_channel))

    def check(self) -> None:
        if self.checked and (flag := self.cudnn.runtime_error()):
            raise BackendError(f"persistent mode overflowed ({flag}); use mode='spatial' or 'cuda'")

    def commit(self) -> None:
        for target, stand_in in self._write_backs:
            self._place.copy(target, stand_in)

    def _flat(self, per_channel: Array) -> Array:
        return per_channel.seen_as(contiguous_form(self._channels.shape, per_channel.form.dtype))


def _mode_code(mode: str) -> int:
    from ..cudnn.normalization import PER_ACTIVATION, PERSISTENT, SPATIAL

    return {"per-activation": PER_ACTIVATION, "spatial": SPATIAL, "persistent": PERSISTENT}[mode]


def _mode(backend: CudnnBackend, layout: Layout, fused: bool) -> str:
    if backend.mode != "auto":
        return backend.mode
    if fused:
        return "persistent"
    if layout.inner > 1:
        return "spatial"
    only_the_batch = len(layout.channel_shape) == len(layout.working.shape) - 1
    return "per-activation" if only_the_batch else "persistent"


def _check_fusable(job: Forward | Backward, mode: str) -> None:
    relu = job.activation == (KINKED, 0)
    if not (relu and job.training and mode == "persistent" and job.layout.inner == 1):
        raise BackendError(
            "cuDNN fuses only ReLU, with or without a residual, in training on channels-last data "
            "in persistent mode; use 'cuda'"
        )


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
            wide = call.view(job.place.temporary(contiguous_form((job.layout.channels,), FLOAT64)))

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
    job.reserve = _Reserve(buffer, y if call.fused else None)

    counter = None if job.counter is None else job.place.view(job.counter).reshape(())
    if batch is not None and means is not None and variances is not None:
        seen = counter if job.momentum is None else -1
        count = job.layout.count
        for tracked, values, factor in zip(
            (means, variances), batch, (1.0, (count - 1) / (count - job.running_ddof)), strict=True
        ):
            _blend(call, job, tracked, values, factor, seen, wide)
    if counter is not None:
        counter += 1


def _infer(call: _Call, job: Forward) -> None:
    means, variances = call.per_channel(job.running_mean), call.per_channel(job.running_var)
    _save_parameters(call, job)
    saved = call.saved_view(MEAN), call.saved_view(INVSTD)
    _kernel(
        "T m, T variance, T eps", "T mean, T invstd", "mean = m; invstd = rsqrt(variance + eps)"
    )(call.view(means), call.view(variances), job.eps, *saved)
    call.cudnn.infer(
        call.tensor(job.x),
        call.output(job.y, in_place=job.y.address == job.x.address).address,
        (call.saved(WEIGHT), call.saved(BIAS)),
        (means.address, variances.address),
        job.eps,
    )


def _save_parameters(call: _Call, job: Forward) -> None:
    """Fill the rows of the saved statistics that cuDNN knows nothing of, in one launch."""
    weight = 1.0 if job.weight is None else call.view(call.per_channel(job.weight))
    bias = 0.0 if job.bias is None else call.view(call.per_channel(job.bias))
    rows = [call.saved_view(row) for row in (WEIGHT, BIAS, MEAN_LOW)]
    _kernel("T w, T b", "T weight, T bias, T low", "weight = w; bias = b; low = 0")(
        weight, bias, *rows
    )


def _blend(
    call: _Call, job: Forward, running: Array, batch: Array, factor: float, seen: Any, wide: Any
) -> None:
    """`wide` is room for a float64 for each channel."""
    wide[...] = call.view(running)
    _kernel(
        "T batch, float64 factor, float64 momentum, int64 seen",
        "float64 running",
        "double share = seen < 0 ? momentum : 1.0 / (seen + 1);"
        "running = (1 - share) * running + share * factor * batch",
    )(call.view(batch), factor, job.momentum or 0.0, seen, wide)
    call.view(running)[...] = wide


@cache
def _kernel(inputs: str, outputs: str, operation: str) -> Any:
    return import_cupy().ElementwiseKernel(inputs, outputs, operation, "nbnorm_cudnn")
