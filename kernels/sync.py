"""Training on a batch that is spread over several ranks, made of the four passes.

Each way, a rank reduces its own values and the ranks gather one another's totals. These are then
merged as the parts of any reduction are, so every rank gets the same bits. A rank with no values
runs the same steps on no parts, and so takes part in the same gathers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from . import checks, sync_channels
from .arrays import HOST, Array
from .forms import Form, Layout, contiguous_form, layout_of
from .gpu.limits import admit
from .operands import device_passes
from .passes import Passes, parameter_of, queue_count, running_of
from .places import Place, place_of
from .problem import Outline, Statistics
from .records import Gradients, Moments, Partials, Sums, Training
from .staging import Stage
from .sync_channels import JointGradients, JointTraining

Engine = Callable[[Place, Layout, tuple[Array, ...]], Passes]


class Ranks(Protocol):
    @property
    def size(self) -> int: ...

    def gather(self, everyone: Any, own: Any) -> None:
        """Fill `everyone` with each rank's `own` in rank order, on the current stream.

        Both are flat arrays of x's library.
        """


class JointSaved(NamedTuple):
    """What the backward needs besides x."""

    statistics: Statistics
    counts: Array
    weight: Form | None
    bias: Form | None


def forward(
    ranks: Ranks,
    x: Any,
    weight: Any,
    bias: Any,
    *,
    running_mean: Any = None,
    running_var: Any = None,
    num_batches_tracked: Any = None,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    engine: Engine = device_passes,
) -> tuple[Any, JointSaved]:
    """This rank's y. The arguments are `batch_norm`'s, with one or more channels on axis 1."""
    x, layout = checks.tensor(x, 1)
    weight = checks.optional_per_channel(weight, "weight", x, layout)
    bias = checks.optional_per_channel(bias, "bias", x, layout)
    mean = checks.optional_per_channel(running_mean, "running_mean", x, layout)
    variance = checks.optional_per_channel(running_var, "running_var", x, layout)
    counter = None
    if num_batches_tracked is not None:
        counter = checks.counter(num_batches_tracked, "num_batches_tracked", x)
        checks.beside(counter, "num_batches_tracked", x, "x")
    eps = checks.finite(eps, "eps", 0)
    momentum = None if momentum is None else checks.finite(momentum, "momentum")
    checks.together(mean, variance)
    state = {"running_mean": mean, "running_var": variance, "num_batches_tracked": counter}
    checks.outputs(state, {"x": x, "weight": weight, "bias": bias})
    if x.device != HOST:
        admit(Outline(layout, (x,), training=True, reduces=True))

    uses = x, weight, bias, *state.values()
    with place_of(x, uses, {"num_batches_tracked": counter}) as place:
        y, statistics = place.empty(layout.result), Statistics.empty(place, layout)
        counts = place.empty(contiguous_form((layout.channels,), x.form.dtype.real))
        stage = Stage(place, layout)
        tensors: tuple[Array, ...] = ()
        if x.form.size:
            tensors = stage.tensor(x), stage.tensor(y, read=False, write=True)
        mean, variance = (stage.per_channel(array, write=True) for array in (mean, variance))
        running = running_of(mean, variance, 0.0, momentum, counter)
        scales, shifts = (parameter_of(stage.per_channel(array)) for array in (weight, bias))
        job = JointTraining(
            Training(scales, shifts, statistics.table, running, 0.0, eps), counts.address
        )

        passes = engine(place, _occupied(layout), tensors)
        own = _outgoing(place, passes, layout, Moments)
        partials = passes.moments(tensors[0].address) if tensors else _no_parts(layout)
        passes.finish(sync_channels.share_moments, partials, parameter_of(own))
        passes.run()
        partials = _gather(ranks, place, own, layout)

        passes = engine(place, _occupied(layout), tensors)
        coefficients = passes.finish(sync_channels.train_jointly, partials, job)
        if tensors:
            passes.normalize(tensors[0].address, tensors[1].address, coefficients)
        queue_count(passes, counter, momentum)
        passes.run()
        stage.commit()
    return y.native, JointSaved(statistics, counts, weight and weight.form, bias and bias.form)


def backward(
    ranks: Ranks, dy: Any, x: Any, saved: JointSaved, engine: Engine = device_passes
) -> tuple[Any, Any, Any]:
    """This rank's dx, and its shares of dweight and dbias, which add up to the whole batch's."""
    x, layout = checks.floats(x, "x"), saved.statistics.layout
    dy, table = checks.like(dy, "dy", x), saved.statistics.table
    with place_of(x, (x, dy)) as place:
        dx = place.empty(layout.result)
        dweight, dbias = (
            None if form is None else place.empty(contiguous_form(form.shape, form.dtype))
            for form in (saved.weight, saved.bias)
        )
        stage = Stage(place, layout)
        tensors: tuple[Array, ...] = ()
        if x.form.size:
            tensors = stage.tensor(x), stage.tensor(dy), stage.tensor(dx, read=False, write=True)
        addresses = [tensor.address for tensor in tensors]

        passes = engine(place, _occupied(layout), tensors)
        own = _outgoing(place, passes, layout, Sums)
        gradients = Gradients(parameter_of(dweight), parameter_of(dbias), table, 0.0, 0.0)
        job = JointGradients(gradients, saved.counts.address, parameter_of(own))
        partials = _no_parts(layout)
        if tensors:
            partials = passes.gradient_sums(addresses[0], addresses[1], table.address)
        passes.finish(sync_channels.share_sums, partials, job)
        passes.run()
        partials = _gather(ranks, place, own, layout)

        if tensors:
            passes = engine(place, layout, tensors)
            coefficients = passes.finish(sync_channels.differentiate_jointly, partials, job)
            passes.input_gradient(addresses[0], addresses[1], addresses[2], coefficients)
            passes.run()
            stage.commit()
    return dx.native, dweight and dweight.native, dbias and dbias.native


def _occupied(layout: Layout) -> Layout:
    """Passes take no empty layout; for the per-channel steps, any with these channels will do."""
    if layout.count:
        return layout
    return layout_of(contiguous_form((1, layout.channels), layout.working.dtype), (1,))


def _no_parts(layout: Layout) -> Partials:
    return Partials(0, 0, layout.channels)


def _outgoing(place: Place, passes: Passes, layout: Layout, record: Any) -> Array:
    size = layout.channels * len(record._fields)
    return place.empty(contiguous_form((size,), passes.partials_dtype))


def _gather(ranks: Ranks, place: Place, own: Array, layout: Layout) -> Partials:
    """A part for each rank."""
    everyone = place.empty(contiguous_form((ranks.size * own.form.size,), own.form.dtype))
    place.temporaries.append(everyone)  # only its address is kept
    ranks.gather(everyone.native, own.native)
    return Partials(everyone.address, ranks.size, layout.channels)
