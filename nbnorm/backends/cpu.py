"""Our kernels, on the host."""

from __future__ import annotations

from ..kernels.operands import cpu_passes
from ..kernels.passes import (
    Passes,
    backward_fusion,
    forward_fusion,
    queue_backward,
    queue_count,
    queue_forward,
)
from ..kernels.problem import Backward, Forward
from .protocol import Backend


class CpuBackend(Backend):
    name = "cpu"
    on_host = True

    def forward(self, job: Forward) -> None:
        passes = _passes(job)
        queue_forward(passes, job, forward_fusion(job))
        queue_count(passes, job.counter, job.momentum)
        passes.run()

    def backward(self, job: Backward) -> None:
        passes = _passes(job)
        queue_backward(passes, job, backward_fusion(job))
        passes.run()


def _passes(job: Forward | Backward) -> Passes:
    return cpu_passes()(job.place, job.layout)
