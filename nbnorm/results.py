"""What the forward and the backward return, besides y."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from .backends import Choice
from .kernels import checks
from .kernels.convolution import Convolution
from .kernels.formulas.activations import IDENTITY, NO_ACTIVATION, Activation
from .kernels.formulas.structs import BIAS, INVSTD, MEAN, MEAN_LOW, WEIGHT
from .kernels.jobs import Statistics, statistics_layout
from .kernels.pipeline import runner
from .kernels.pipeline.plan import PlanBuilder
from .kernels.pipeline.staging import Staging
from .kernels.tensor.array import Array, as_array
from .kernels.tensor.context import ExecutionContext, context_of
from .kernels.tensor.layout import ReductionView, TensorLayout, row_major


class Settings(NamedTuple):
    """What a backward needs to know of its forward, apart from arrays."""

    view: ReductionView
    weight: TensorLayout | None
    bias: TensorLayout | None
    training: bool
    ddof: int
    eps: float = 0.0
    activation: Activation = NO_ACTIVATION
    had_residual: bool = False
    x_overwritten: bool = False
    convolution: Convolution | None = None

    @property
    def working_y(self) -> TensorLayout:
        """The layout in which the kernels write y and read dy."""
        return self.convolution.y if self.convolution else self.view.working

    @property
    def needs_x(self) -> bool:
        recomputes = self.activation.kind != IDENTITY and not self.had_residual
        return self.training or self.weight is not None or recomputes


def layout_or_none(array: Array | None) -> TensorLayout | None:
    return None if array is None else array.layout


class Saved:
    """Pass it to the norm's backward. It refers to x, and owns all else that it needs."""

    __slots__ = ("_choice", "_reserve", "_settings", "_statistics", "_x", "backend")

    def __init__(
        self,
        x: Array,
        statistics: Array,
        settings: Settings,
        reserve: dict[str, Array],
        backend: str | None,
        choice: Choice = "auto",
    ) -> None:
        self._x, self._statistics, self._settings, self._reserve = x, statistics, settings, reserve
        self._choice = tuple(choice) if isinstance(choice, list) else choice
        self.backend = backend
        """The name of the back end that ran the forward; None from `from_statistics`."""

    @property
    def mean(self) -> Any:
        """The mean that x was normalized with.

        It has the shape of x's channel axes, or (samples, groups) if each sample has its own.
        """
        return self._statistic(MEAN)

    @property
    def invstd(self) -> Any:
        """1 / sqrt(variance + eps), in the shape of `mean`."""
        return self._statistic(INVSTD)

    @classmethod
    def from_statistics(
        cls,
        x: Any,
        weight: Any,
        mean: Any,
        invstd: Any,
        *,
        training: bool = True,
        ddof: int = 0,
        channel_axis: int | tuple[int, ...] = 1,
        bias: Any = None,
    ) -> Saved:
        """For the backward of a forward that ran elsewhere.

        `bias` only lends dbias its shape and dtype; without it, dbias follows `weight`.
        """
        given = {"x": x, "mean": mean, "invstd": invstd}
        given |= {name: a for name, a in (("weight", weight), ("bias", bias)) if a is not None}
        arrays = {name: as_array(value, name) for name, value in given.items()}
        axes = tuple(checks.axes_of(channel_axis))
        results, executable = runner.run(_plan_statistics, arrays, (training, ddof, axes))
        return cls(arrays["x"], results["statistics"], executable.plan.metadata, {}, None)

    def __repr__(self) -> str:
        shape, training = self._x.layout.shape, self._settings.training
        return f"Saved(shape={shape}, training={training}, backend={self.backend!r})"

    def __reduce__(self) -> Any:
        raise TypeError(
            "a Saved refers to x by address, so it cannot be copied or pickled; "
            "keep its mean and invstd, and use Saved.from_statistics, with a float64 mean "
            "if x lies far from zero"
        )

    def _statistic(self, row: int) -> Any:
        statistics = Statistics(self._statistics, self._settings.view)
        return context_of(statistics.array).native_view(statistics.row(row))


def _plan_statistics(
    plan: PlanBuilder, arrays: dict[str, Array], training: Any, ddof: Any, channel_axis: Any
) -> Settings:
    x, view = checks.tensor(arrays["x"], channel_axis)
    weight, bias, mean, invstd = (
        checks.optional_per_channel(arrays.get(name), name, x, view)
        for name in ("weight", "bias", "mean", "invstd")
    )
    training, ddof = checks.flag(training, "training"), checks.degrees_of_freedom(ddof, "ddof")
    if training:
        checks.enough_values(x, view, ddof, "ddof")
    staging, statistics = Staging(plan, view), plan.temporary(statistics_layout(view), "statistics")
    plan.call(_fill_statistics, statistics, *map(staging.per_channel, (weight, mean, invstd)))
    return Settings(view, layout_or_none(weight), layout_or_none(bias or weight), training, ddof)


def _fill_statistics(
    ctx: ExecutionContext, statistics: Array, weight: Array | None, mean: Array, invstd: Array
) -> None:
    def flat(array: Array) -> Any:
        return ctx.wrap(array.seen_as(row_major((array.layout.size,), array.layout.dtype)))

    with ctx.computing() as xp:
        table, given = ctx.wrap(statistics)[:, : mean.layout.size], flat(mean)
        table[MEAN], table[INVSTD] = given, flat(invstd)
        table[MEAN_LOW] = 0
        if given.itemsize > table.itemsize:
            xp.subtract(given, table[MEAN], out=table[MEAN_LOW])
        table[BIAS] = 0
        table[WEIGHT] = 1 if weight is None else flat(weight)


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Gradients:
    """A parameter's gradient has its shape and dtype. That of an absent input is None."""

    dx: Any
    dweight: Any
    dbias: Any
    dresidual: Any
    dfilters: Any = None
