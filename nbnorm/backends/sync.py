"""Training on a batch that is spread over several ranks, as a back end made of the four passes.

Each way, a rank reduces its own values and the ranks gather one another's totals. These are then
merged as the partials of any reduction are, so every rank gets the same bits. A rank with no values
runs the same finalizers on no partials, and so takes part in the same gathers.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from ..kernels import dispatch
from ..kernels.formulas import sync
from ..kernels.formulas.structs import Gradients, Moments, Partials, Sums, Training
from ..kernels.formulas.sync import JointGradients, JointTraining
from ..kernels.jobs import Backward, Forward
from ..kernels.passes import Passes, parameter_of, running_of
from ..kernels.pipeline.plan import PlanBuilder
from ..kernels.tensor.array import Array
from ..kernels.tensor.context import Place
from ..kernels.tensor.layout import Layout, contiguous_form, layout_of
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
        layout, x = job.layout, job.x.address
        passes = _passes(plan, layout, (job.x, job.y))
        counts = plan.temporary(
            contiguous_form((layout.channels,), job.x.form.dtype.real), "counts"
        )
        own = _outgoing(passes, Moments)
        partials = passes.moments(x) if layout.count else Partials(0, 0, layout.channels)
        passes.finish(sync.share_moments, partials, parameter_of(own))

        weight, bias = parameter_of(job.weight), parameter_of(job.bias)
        training = Training(weight, bias, job.statistics.table, running_of(job, 0.0), 0.0, job.eps)
        params, partials = JointTraining(training, counts.address), self._gather(passes, own)
        coefficients = passes.finish(sync.train_jointly, partials, params)
        if layout.count:
            passes.normalize(x, job.y.address, coefficients)
        passes.count_batch(job)

    def backward(self, plan: PlanBuilder, job: Backward) -> None:
        layout, x, dy, table = job.layout, job.x.address, job.dy.address, job.statistics.table
        passes = _passes(plan, layout, (job.x, job.dy, job.dx))
        own = _outgoing(passes, Sums)
        gradients = Gradients(parameter_of(job.dweight), parameter_of(job.dbias), table, 0.0, 0.0)
        params = JointGradients(gradients, job.reserve["counts"].address, parameter_of(own))
        partials = Partials(0, 0, layout.channels)
        if layout.count:
            partials = passes.gradient_sums(x, dy, table.address)
        passes.finish(sync.share_sums, partials, params)

        partials = self._gather(passes, own)
        if layout.count:
            coefficients = passes.finish(sync.differentiate_jointly, partials, params)
            passes.input_gradient(x, dy, job.dx.address, coefficients)

    def _gather(self, passes: Passes, own: Array) -> Partials:
        """A part for each rank."""
        form = contiguous_form((self.ranks.size * own.form.size,), own.form.dtype)
        everyone = passes.plan.output("everyone", form)
        passes.plan.call(self._exchange, everyone, own)
        return Partials(everyone.address, self.ranks.size, passes.layout.channels)

    def _exchange(self, place: Place, everyone: Array, own: Array) -> None:
        self.ranks.gather(everyone.native, own.native)


def _passes(plan: PlanBuilder, layout: Layout, tensors: tuple[Array, ...]) -> Passes:
    if not layout.count:  # passes take no empty layout; for finalizers, only the channels matter
        layout = layout_of(contiguous_form((1, layout.channels), layout.working.dtype), (1,))
    return dispatch.native_passes(plan, layout, tensors)


def _outgoing(passes: Passes, record: Any) -> Array:
    size = passes.layout.channels * len(record._fields)
    return passes.plan.output("own", contiguous_form((size,), passes.partials_dtype))
