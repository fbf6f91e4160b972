"""Batch norm made of four passes over the tensor, which the GPU and the CPU both offer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from . import channels
from .activations import IDENTITY, NO_ACTIVATION
from .arrays import Array
from .dtypes import ABSENT, BYTE, Dtype
from .errors import BackendError
from .forms import contiguous_form
from .problem import Backward, Forward, Mask
from .records import (
    Coefficients,
    Fusion,
    Gradients,
    Inference,
    Moments,
    Parameter,
    Partials,
    Running,
    Sums,
    Table,
    Training,
)
from .target import Fused

Step = Callable[..., Coefficients]

NO_FUSION = Fusion(*NO_ACTIVATION, 0, 0, Table(0, 0))
NOT_GIVEN = Parameter(0, ABSENT)


class Passes(ABC):
    """Queues work on tensors of one layout. Tensors and per-channel arrays are addresses.

    Compiling and allocating happen while queueing, so a failure there leaves nothing half done.
    """

    partials_dtype: Dtype  # of the fields of the records in a `Partials`

    def moments(self, x: int) -> Partials:
        return self._reduce("moments", Moments, NO_FUSION, x)

    def gradient_sums(self, x: int, dy: int, means: int, fusion: Fusion = NO_FUSION) -> Partials:
        return self._reduce("gradient_sums", Sums, fusion, x, dy, means, fusion)

    def normalize(self, x: int, y: int, coefficients: int, fusion: Fusion = NO_FUSION) -> None:
        self._sweep("normalize", fusion, x, y, coefficients, fusion)

    def input_gradient(
        self, x: int, dy: int, dx: int, coefficients: int, fusion: Fusion = NO_FUSION
    ) -> None:
        self._sweep("input_gradient", fusion, x, dy, dx, coefficients, fusion)

    @abstractmethod
    def finish(self, step: Step, partials: Partials, job: Any) -> int:
        """Merge each channel's partials and run `step` on the total. Returns its coefficients."""

    @abstractmethod
    def each_channel(self, step: Step, count: int, job: Any) -> int:
        """Run a step that needs no reduction. Returns its coefficients."""

    @abstractmethod
    def run(self) -> None:
        """Do, or on a GPU start, all that was queued."""

    @abstractmethod
    def _reduce(self, kernel: str, record: Any, fusion: Fusion, *inputs: Any) -> Partials:
        """`_sweep`, with room for the partial `record`s that the kernel leaves."""

    @abstractmethod
    def _sweep(self, kernel: str, fusion: Fusion, *arguments: Any) -> None:
        """Queue the pass of that name."""


def queue_forward(passes: Passes, job: Forward, fusion: Fusion) -> None:
    if job.training:
        partials = passes.moments(job.x.address)
        coefficients = passes.finish(channels.train, partials, training_of(job))
    else:
        coefficients = passes.each_channel(channels.infer, job.layout.channels, inference_of(job))
    passes.normalize(job.x.address, job.y.address, coefficients, fusion)


def queue_count(passes: Passes, counter: Array | None, momentum: float | None) -> None:
    """Last of all, where the running statistics read the count. Otherwise `track` counts."""
    if counter is not None and momentum is None:
        passes.each_channel(channels.count_batch, 1, counter.address)


def queue_backward(passes: Passes, job: Backward, fusion: Fusion) -> None:
    x, dy, dx, saved = job.x.address, job.dy.address, job.dx.address, job.statistics.table
    if job.training or job.dweight is not None or job.dbias is not None:
        partials = passes.gradient_sums(x, dy, saved.address, fusion)
        coefficients = passes.finish(channels.differentiate, partials, gradients_of(job))
    if job.training:
        passes.input_gradient(x, dy, dx, coefficients, fusion)
    elif fusion is not NO_FUSION:
        scales = passes.each_channel(
            channels.differentiate_frozen_fused, job.layout.channels, saved
        )
        passes.input_gradient(x, dy, dx, scales, fusion)
    else:  # x is not even read
        scales = passes.each_channel(channels.differentiate_frozen, job.layout.channels, saved)
        passes.normalize(dy, dx, scales)


def fused_by(fusion: Fusion) -> Fused:
    return "residual" if fusion.residual else "plain" if fusion.kind == IDENTITY else "activation"


def forward_fusion(job: Forward) -> Fusion:
    """It leaves the mask, if the backward will need one, as the job's reserve."""
    if job.residual is not None and job.activation.kind != IDENTITY:
        # The GPU's mask has a byte for every 16 of the tensor, in whole words; the CPU's is denser.
        nbytes = 4 * -(-job.layout.working.span[1] // 64)
        job.reserve = Mask(job.place.temporary(contiguous_form((nbytes,), BYTE)))
    return _fusion(job, job.residual)


def backward_fusion(job: Backward) -> Fusion:
    masked = job.dresidual is not None and job.activation.kind != IDENTITY
    if masked and not isinstance(job.reserve, Mask):
        raise BackendError("after a residual and an activation it must have run the forward too")
    return _fusion(job, job.dresidual)


def _fusion(job: Forward | Backward, residual: Array | None) -> Fusion:
    if residual is None and job.activation.kind == IDENTITY:
        return NO_FUSION
    mask = job.reserve.bits.address if isinstance(job.reserve, Mask) else 0
    return Fusion(*job.activation, residual.address if residual else 0, mask, job.statistics.table)


def training_of(job: Forward) -> Training:
    count = job.layout.count
    per_m2 = 0.0 if job.running_var is None else 1 / (count - job.running_ddof)
    running = running_of(job.running_mean, job.running_var, per_m2, job.momentum, job.counter)
    weight, bias = parameter_of(job.weight), parameter_of(job.bias)
    return Training(weight, bias, job.statistics.table, running, 1 / (count - job.ddof), job.eps)


def running_of(
    mean: Array | None,
    variance: Array | None,
    per_m2: float,
    momentum: float | None,
    counter: Array | None,
) -> Running:
    address = counter.address if counter else 0
    return Running(
        parameter_of(mean),
        parameter_of(variance),
        per_m2,
        momentum or 0.0,
        counter=address if momentum is None else 0,
        tally=0 if momentum is None else address,
    )


def inference_of(job: Forward) -> Inference:
    weight, bias = parameter_of(job.weight), parameter_of(job.bias)
    mean, variance = parameter_of(job.running_mean), parameter_of(job.running_var)
    return Inference(weight, bias, job.statistics.table, mean, variance, job.eps)


def gradients_of(job: Backward) -> Gradients:
    count = job.layout.count
    per_m2 = 1 / (count - job.ddof) if job.training else 0.0
    dweight, dbias = parameter_of(job.dweight), parameter_of(job.dbias)
    return Gradients(dweight, dbias, job.statistics.table, 1 / count, per_m2)


def parameter_of(array: Array | None) -> Parameter:
    return NOT_GIVEN if array is None else Parameter(array.address, array.form.dtype.code)
