"""Our kernels, on a GPU."""

from __future__ import annotations

from ..kernels.arrays import import_cupy
from ..kernels.gpu import limits, passes
from ..kernels.gpu.launch import gpu
from ..kernels.gpu.policy import AUTOMATIC, Policy
from ..kernels.problem import Backward, Forward, Outline
from .protocol import Backend


class CudaBackend(Backend):
    name = "cuda"
    replayable = True

    def __init__(self, policy: Policy = AUTOMATIC) -> None:
        self.policy = policy

    def versions(self) -> dict[str, str]:
        driver = import_cupy().cuda.runtime.driverGetVersion()
        return {"CUDA driver": f"{driver // 1000}.{driver % 1000 // 10}"}

    def admit(self, outline: Outline) -> None:
        limits.admit(outline, self.policy)

    def forward(self, job: Forward) -> None:
        passes.forward(job, gpu(job.place.device), self.policy)

    def backward(self, job: Backward) -> None:
        passes.backward(job, gpu(job.place.device), self.policy)
