"""What the forward and the backward return, besides y."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from .backends import Choice
from .kernels import checks
from .kernels.activations import IDENTITY, NO_ACTIVATION, Activation
from .kernels.arrays import Array
from .kernels.forms import Form, contiguous_form
from .kernels.places import place_of
from .kernels.problem import Statistics
from .kernels.records import BIAS, INVSTD, MEAN, MEAN_LOW, WEIGHT
from .kernels.staging import Stage


class Settings(NamedTuple):
    """What a backward needs to know of its forward, apart from arrays."""

    weight: Form | None
    bias: Form | None
    training: bool
    ddof: int
    eps: float = 0.0
    choice: Choice = "auto"
    activation: Activation = NO_ACTIVATION
    had_residual: bool = False
    x_overwritten: bool = False

    @property
    def needs_x(self) -> bool:
        recomputes = self.activation.kind != IDENTITY and not self.had_residual
        return self.training or self.weight is not None or recomputes


def form_or_none(array: Array | None) -> Form | None:
    return None if array is None else array.form


class Saved:
    """Pass it to `batch_norm_backward`. It refers to x, and owns all else that it needs."""

    __slots__ = ("_reserve", "_settings", "_statistics", "_x", "backend")

    def __init__(
        self,
        x: Array,
        statistics: Statistics,
        settings: Settings,
        reserve: Any,
        backend: str | None,
    ) -> None:
        self._x, self._statistics, self._settings, self._reserve = x, statistics, settings, reserve
        self.backend = backend
        """The name of the back end that ran the forward; None from `from_statistics`."""

    @property
    def mean(self) -> Any:
        """The mean that x was normalized with, in the shape of x's channel axes."""
        return self._statistic(MEAN)

    @property
    def invstd(self) -> Any:
        """1 / sqrt(variance + eps), in the shape of x's channel axes."""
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
        tensor, layout = checks.tensor(x, channel_axis)
        scales = checks.optional_per_channel(weight, "weight", tensor, layout)
        biases = checks.optional_per_channel(bias, "bias", tensor, layout) or scales
        means = checks.per_channel(mean, "mean", tensor, layout)
        invstds = checks.per_channel(invstd, "invstd", tensor, layout)
        training, ddof = checks.flag(training, "training"), checks.degrees_of_freedom(ddof, "ddof")
        if training:
            checks.enough_values(tensor, layout, ddof, "ddof")

        with place_of(tensor, (scales, means, invstds)) as place, place.computing() as xp:
            stage, statistics = Stage(place, layout), Statistics.empty(place, layout)

            def flat(array: Array) -> Any:
                form = contiguous_form((layout.channels,), array.form.dtype)
                return place.view(stage.per_channel(array).seen_as(form))

            table, given = place.view(statistics.array)[:, : layout.channels], flat(means)
            table[MEAN], table[INVSTD] = given, flat(invstds)
            table[MEAN_LOW] = 0
            if given.itemsize > table.itemsize:
                xp.subtract(given, table[MEAN], out=table[MEAN_LOW])
            table[BIAS] = 0
            table[WEIGHT] = 1 if scales is None else flat(scales)
        settings = Settings(form_or_none(scales), form_or_none(biases), training, ddof)
        return cls(tensor, statistics, settings, None, None)

    def __repr__(self) -> str:
        shape, training = self._x.form.shape, self._settings.training
        return f"Saved(shape={shape}, training={training}, backend={self.backend!r})"

    def __reduce__(self) -> Any:
        raise TypeError(
            "a Saved refers to x by address, so it cannot be copied or pickled; "
            "keep its mean and invstd, and use Saved.from_statistics, with a float64 mean "
            "if x lies far from zero"
        )

    def _statistic(self, row: int) -> Any:
        statistics = self._statistics
        return place_of(statistics.array).native_view(statistics.row(row))


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Gradients:
    """A parameter's gradient has its shape and dtype. That of an absent input is None."""

    dx: Any
    dweight: Any
    dbias: Any
    dresidual: Any
