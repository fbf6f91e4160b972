"""Training on a batch that is spread over several ranks, as a back end made of the four passes.

Each direction is two calls. In the first, a rank reduces its own values to its totals. The caller
gathers every rank's totals and gives them to the second, which merges them as the partials of any
reduction are. So every rank gets the same bits. A rank with no values runs the same finalizers on
no partials.
"""

from dataclasses import dataclass
from typing import Any

from ..kernels import dispatch
from ..kernels.formulas import sync
from ..kernels.formulas.structs import COUNT, BackwardParams, Moments, Partials, Sums, TrainParams
from ..kernels.formulas.sync import SyncBackwardParams, SyncTrainParams
from ..kernels.jobs import Backward, Forward
from ..kernels.passes import MASK, NOT_GIVEN, Passes, backward_fusion, parameter_of, running_params
from ..kernels.pipeline.plan import PlanBuilder
from ..kernels.pipeline.staging import Staging
from ..kernels.tensor.array import Array
from ..kernels.tensor.layout import ReductionView, reduction_view, row_major
from ..protocol import Backend

TOTALS = "totals"


@dataclass(frozen=True)
class SyncBackend(Backend):
    """For training. A rank's dweight and dbias, from the first call, are its share of the batch's.

    A first call's `TOTALS` are flat, with room for `parts` ranks. It fills the one numbered `part`.
    """

    parts: int = 1
    part: int = 0

    name = "sync"
    reserve = (MASK,)
    spans_ranks = True

    def accept(self, device: int) -> None:
        """It runs wherever x is."""

    def staging(self, plan: PlanBuilder, view: ReductionView) -> Staging:
        return dispatch.native_staging(plan, view)

    def share_moments(self, plan: PlanBuilder, view: ReductionView, x: Array) -> None:
        passes = _passes(plan, view, (x,))
        partials = passes.moments(x.address) if view.count else Partials(0, 0, view.channels)
        passes.finalize(sync.share_moments, partials, parameter_of(self._own(passes, Moments)))

    def forward(self, plan: PlanBuilder, job: Forward) -> None:
        passes = _passes(plan, job.view, (job.x, job.y, job.residual))
        weight, bias = parameter_of(job.weight), parameter_of(job.bias)
        training = TrainParams(
            weight, bias, job.statistics.table, running_params(job, 0.0), 0.0, job.eps
        )
        params = SyncTrainParams(training, job.statistics.row(COUNT).address)
        coefficients = passes.finalize(sync.train_jointly, _gathered(job, Moments), params)
        if job.view.count:
            passes.normalize(job.x.address, job.y.address, coefficients, passes.forward_fusion(job))
        passes.count_batch(job)

    def backward(self, plan: PlanBuilder, job: Backward) -> None:
        """The first call if the job has no totals. That writes neither dx nor dresidual."""
        passes = _passes(plan, job.view, (job.x, job.dy, job.dx, job.dresidual))
        x, dy, table = job.x.address, job.dy.address, job.statistics.table
        gradients = BackwardParams(
            parameter_of(job.dweight), parameter_of(job.dbias), table, 0.0, 0.0
        )
        params = SyncBackwardParams(gradients, job.statistics.row(COUNT).address, NOT_GIVEN)
        if job.totals is None:
            partials = Partials(0, 0, job.view.channels)
            if job.view.count:
                partials = passes.gradient_sums(x, dy, table.address, backward_fusion(job))
            outgoing = parameter_of(self._own(passes, Sums))
            passes.finalize(sync.share_sums, partials, params._replace(outgoing=outgoing))
        elif job.view.count:
            coefficients = passes.finalize(sync.differentiate_jointly, _gathered(job, Sums), params)
            passes.input_gradient(x, dy, job.dx.address, coefficients, backward_fusion(job))

    def _own(self, passes: Passes, record: Any) -> Array:
        dtype, size = passes.partials_dtype, passes.view.channels * len(record._fields)
        totals = passes.plan.output(TOTALS, row_major((self.parts * size,), dtype))
        return totals.seen_as(row_major((size,), dtype), self.part * size * dtype.itemsize)


def _gathered(job: Forward | Backward, record: Any) -> Partials:
    assert job.totals is not None
    channels = job.view.channels
    parts = job.totals.layout.size // (channels * len(record._fields))
    return Partials(job.totals.address, parts, channels)


def _passes(plan: PlanBuilder, view: ReductionView, tensors: tuple[Array | None, ...]) -> Passes:
    if not view.count:  # passes take no empty layout; for finalizers, only the channels matter
        view = reduction_view(row_major((1, view.channels), view.working.dtype), (1,))
    return dispatch.native_passes(plan, view, tensors)
