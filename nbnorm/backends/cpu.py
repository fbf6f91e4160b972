"""Our kernels, on the host."""

from ..kernels.dispatch import cpu_passes
from ..kernels.jobs import Backward, Forward
from ..kernels.passes import MASK
from ..kernels.pipeline.plan import PlanBuilder
from ..protocol import Backend


class CpuBackend(Backend):
    name = "cpu"
    on_host = True
    takes_groups = True
    reserve = (MASK,)

    def forward(self, plan: PlanBuilder, job: Forward) -> None:
        cpu_passes()(plan, job.view).forward(job)

    def backward(self, plan: PlanBuilder, job: Backward) -> None:
        cpu_passes()(plan, job.view).backward(job)
