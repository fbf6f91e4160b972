"""Training on a batch that is spread over several ranks, as a back end made of the four passes.

Each way, a rank reduces its own values and the ranks gather one another's totals. These are then
merged as the partials of any reduction are, so every rank gets the same bits. A rank with no values
runs the same finalizers on no partials, and so takes part in the same gathers.
"""

from dataclasses import dataclass
from typing import Any, Protocol

from ..kernels import dispatch
from ..kernels.formulas import sync
from ..kernels.formulas.structs import BackwardParams, Moments, Partials, Sums, TrainParams
from ..kernels.formulas.sync import SyncBackwardParams, SyncTrainParams
from ..kernels.jobs import Backward, Forward
from ..kernels.passes import Passes, parameter_of, running_params
from ..kernels.pipeline.plan import PlanBuilder
from ..kernels.tensor.array import Array
from ..kernels.tensor.context import ExecutionContext
from ..kernels.tensor.layout import ReductionView, reduction_view, row_major
from ..protocol import Backend


class Ranks(Protocol):
    """Cached plans refer to it, so it is hashable, and equal for the same ranks."""

    @property
    def size(self) -> int: ...

    def gather(self, everyone: Any, own: Any) -> None:
        """Fill `everyone` with each rank's `own` in rank order, on the current stream.

        Both are flat arrays of x's library.
        """


@dataclass(frozen=True)
class SyncBackend(Backend):
    """For training with no fusion. A rank's dweight and dbias are its share of the batch's."""

    ranks: Ranks

    name = "sync"
    reserve = ("counts",)
    spans_ranks = True

    def accept(self, device: int) -> None:
        """It runs wherever x is."""

    def forward(self, plan: PlanBuilder, job: Forward) -> None:
        view, x = job.view, job.x.address
        passes = _passes(plan, view, (job.x, job.y))
        counts = plan.temporary(row_major((view.channels,), job.x.layout.dtype.acc), "counts")
        own = _outgoing(passes, Moments)
        partials = passes.moments(x) if view.count else Partials(0, 0, view.channels)
        passes.finalize(sync.share_moments, partials, parameter_of(own))

        weight, bias = parameter_of(job.weight), parameter_of(job.bias)
        training = TrainParams(
            weight, bias, job.statistics.table, running_params(job, 0.0), 0.0, job.eps
        )
        params, partials = SyncTrainParams(training, counts.address), self._gather(passes, own)
        coefficients = passes.finalize(sync.train_jointly, partials, params)
        if view.count:
            passes.normalize(x, job.y.address, coefficients)
        passes.count_batch(job)

    def backward(self, plan: PlanBuilder, job: Backward) -> None:
        view, x, dy, table = job.view, job.x.address, job.dy.address, job.statistics.table
        passes = _passes(plan, view, (job.x, job.dy, job.dx))
        own = _outgoing(passes, Sums)
        gradients = BackwardParams(
            parameter_of(job.dweight), parameter_of(job.dbias), table, 0.0, 0.0
        )
        params = SyncBackwardParams(gradients, job.reserve["counts"].address, parameter_of(own))
        partials = Partials(0, 0, view.channels)
        if view.count:
            partials = passes.gradient_sums(x, dy, table.address)
        passes.finalize(sync.share_sums, partials, params)

        partials = self._gather(passes, own)
        if view.count:
            coefficients = passes.finalize(sync.differentiate_jointly, partials, params)
            passes.input_gradient(x, dy, job.dx.address, coefficients)

    def _gather(self, passes: Passes, own: Array) -> Partials:
        """A part for each rank."""
        layout = row_major((self.ranks.size * own.layout.size,), own.layout.dtype)
        everyone = passes.plan.output("everyone", layout)
        passes.plan.call(self._exchange, everyone, own)
        return Partials(everyone.address, self.ranks.size, passes.view.channels)

    def _exchange(self, ctx: ExecutionContext, everyone: Array, own: Array) -> None:
        self.ranks.gather(everyone.native, own.native)


def _passes(plan: PlanBuilder, view: ReductionView, tensors: tuple[Array, ...]) -> Passes:
    if not view.count:  # passes take no empty layout; for finalizers, only the channels matter
        view = reduction_view(row_major((1, view.channels), view.working.dtype), (1,))
    return dispatch.native_passes(plan, view, tensors)


def _outgoing(passes: Passes, record: Any) -> Array:
    size = passes.view.channels * len(record._fields)
    return passes.plan.output("own", row_major((size,), passes.partials_dtype))
